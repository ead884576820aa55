"""Has Python report the lines of the functions that hold loops. Their code stays as it is.

From 3.12 `sys.monitoring` does it, at no cost to other code. Before, a trace function does, and
that slows all Python code down, so it pauses inside a model, a backward pass and a DataLoader.
"""

from __future__ import annotations

import atexit
import contextlib
import dis
import inspect
import sys
import threading
import traceback
from types import CodeType, FrameType
from typing import Any, Callable, Protocol

from torchleak.probe.internals import Tracer
from torchleak.probe.program import compiler

_SETTRACE = sys.settrace
_GETTRACE: Callable[[], Any] = sys.gettrace
_TOOL_NUMBERS = (4, 3)  # the others are for debuggers, coverage, profilers and optimizers
_CALLS_BETWEEN_QUESTIONS = 50_000
_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


class LineListener(Protocol):
    endings: tuple[str, ...]
    """No file whose name ends otherwise is of interest."""

    def has_loops(self, code: CodeType) -> bool: ...

    def at_line(self, frame: FrameType, line: int, offset: int | None) -> bool:
        """`offset` is given where it may have jumped back. False: no need to hear of this line."""

    def at_jump_back(self, code: CodeType, offset: int) -> bool:
        """Whether such a jump would be the only sign of a new iteration."""

    def at_exit(self, frame: FrameType, *, has_returned: bool) -> None: ...

    def can_afford(self, events: int) -> bool:
        """Asked after every so many events of a trace function. False ends it for good."""


_tracer: _Tracer | None = None
_undo = contextlib.ExitStack()


def start(listener: LineListener) -> bool:
    """Whether it takes a trace function."""
    global _tracer
    if sys.version_info >= (3, 12):
        _monitor(listener)
    elif _GETTRACE() is None:
        _tracer = _Tracer(listener)
        _tracer.start()
    return _tracer is not None


def stop() -> None:
    """For a process that goes on unobserved, as a notebook's does."""
    global _tracer
    _undo.close()
    _tracer = None


def pause() -> bool:
    """Whether there is anything to `resume`."""
    if _tracer is None or _GETTRACE() is not _tracer:
        return False
    _SETTRACE(None)
    return True


def resume() -> None:
    if _tracer and _GETTRACE() is None:
        _tracer.take_over()


def _monitor(listener: LineListener) -> None:
    monitoring: Any = getattr(sys, "monitoring")  # noqa: B009
    tool = next((n for n in _TOOL_NUMBERS if monitoring.get_tool(n) is None), None)
    if tool is None:
        return
    events, disable = monitoring.events, monitoring.DISABLE

    def on_start(code: CodeType, offset: int) -> object:
        if code.co_filename.endswith(listener.endings) and listener.has_loops(code):
            monitoring.set_local_events(tool, code, events.LINE | events.JUMP | events.PY_RETURN)
            _undo.callback(monitoring.set_local_events, tool, code, 0)
        return disable

    def on_line(code: CodeType, line: int) -> object:
        return None if listener.at_line(sys._getframe(1), line, None) else disable

    def on_jump(code: CodeType, offset: int, target: int) -> object:
        if target > offset or not listener.at_jump_back(code, target):
            return disable
        frame = sys._getframe(1)
        return None if listener.at_line(frame, 0, target) else disable

    def on_return(code: CodeType, offset: int, value: object) -> None:
        listener.at_exit(sys._getframe(1), has_returned=True)

    def on_unwind(code: CodeType, offset: int, error: object) -> None:
        if code.co_filename.endswith(listener.endings):
            listener.at_exit(sys._getframe(1), has_returned=False)

    monitoring.use_tool_id(tool, "torchleak")
    _undo.callback(monitoring.free_tool_id, tool)
    atexit.register(stop)
    callbacks: dict[int, Callable[..., object]] = {
        events.PY_START: on_start,
        events.LINE: on_line,
        events.JUMP: on_jump,
        events.PY_RETURN: on_return,
        events.PY_UNWIND: on_unwind,
    }
    for event, callback in callbacks.items():
        compiler.hide(callback)
        monitoring.register_callback(tool, event, callback)
        _undo.callback(monitoring.register_callback, tool, event, None)
    monitoring.set_events(tool, events.PY_START | events.PY_UNWIND)
    _undo.callback(monitoring.set_events, tool, 0)


class _Tracer(Tracer):
    """The program does not see it, and a trace function of its own runs beside it."""

    def __init__(self, listener: LineListener) -> None:
        self._listener, self._install = listener, self.installer()
        self._countdown, self._is_over = _CALLS_BETWEEN_QUESTIONS, False
        compiler.hide(*(vars(_Tracer)[name] for name in ("__lt__", "__eq__", "__ne__")))
        compiler.hide(Tracer.__le__, _Shared.__call__, pause, resume)
        for method in ("take_over", "leave", "_ask"):
            compiler.never_compile(self, method)

    def start(self) -> None:
        _undo.callback(vars(sys).update, settrace=sys.settrace, gettrace=sys.gettrace)
        _undo.callback(threading.settrace, getattr(threading, "_trace_hook", None))
        _undo.callback(self._end)
        sys.settrace, sys.gettrace = self._settrace, self._gettrace  # type: ignore[assignment]
        threading.settrace(self)  # type: ignore[arg-type]
        atexit.register(self._end)
        self._settrace(None)

    def take_over(self) -> None:
        if not self._is_over:
            self._install()

    def follows(self, frame: FrameType) -> bool:
        code, listener = frame.f_code, self._listener
        return code.co_filename.endswith(listener.endings) and listener.has_loops(code)

    def __lt__(self, frame: FrameType) -> bool:
        code, listener = frame.f_code, self._listener
        frame.f_trace_opcodes = False
        if not (code.co_filename.endswith(listener.endings) and listener.has_loops(code)):
            frame.f_trace_lines = False
        self._countdown -= 1
        if self._countdown < 0:
            self._ask()
        return False

    def __eq__(self, frame: Any) -> bool:
        self._listener.at_line(frame, frame.f_lineno, frame.f_lasti)
        self._countdown -= 1
        if self._countdown < 0:
            self._ask()
        return False

    def __ne__(self, frame: Any) -> bool:
        if frame.f_trace_lines:
            self.leave(frame)
        return False

    def leave(self, frame: FrameType) -> None:
        code = frame.f_code
        has_returned = dis.opname[code.co_code[frame.f_lasti]] == "RETURN_VALUE"
        if has_returned or not code.co_flags & _RESUMABLE:
            self._listener.at_exit(frame, has_returned=has_returned)

    def _ask(self) -> None:
        if self._is_over or not self._listener.can_afford(_CALLS_BETWEEN_QUESTIONS):
            self._end()
        else:
            self._countdown = _CALLS_BETWEEN_QUESTIONS

    def _end(self) -> None:
        """Each other thread ends its own at its next event."""
        self._is_over, self._countdown = True, -1
        pause()

    def _gettrace(self) -> object:
        found = _GETTRACE()
        return None if found is self else found.guest if type(found) is _Shared else found

    def _settrace(self, guest: Any) -> None:
        is_alone = guest is None or guest is self
        _SETTRACE(None)
        for frame, _ in traceback.walk_stack(sys._getframe(0)):
            is_followed = self.follows(frame)
            frame.f_trace_lines = is_followed or not is_alone
            if is_alone:
                frame.f_trace_opcodes = False
            elif is_followed:
                mark_of(frame)
        if is_alone:
            self.take_over()
        else:
            _SETTRACE(guest if self._is_over else _Shared(self, guest))


class _Shared:
    """A thread's trace function, while the program or `explain` has one too."""

    def __init__(self, tracer: _Tracer, guest: Any) -> None:
        self._tracer, self.guest = tracer, guest

    def __call__(self, frame: FrameType, event: str, argument: object) -> Any:
        frame.f_trace_lines = True
        local = self.guest(frame, event, argument)
        return Mark(local) if self._tracer.follows(frame) else local


class Mark:
    """Wraps a frame's `f_trace`. Stored there, it dies with the frame and keeps no locals alive."""

    def __init__(self, guest: Any) -> None:
        self.guest = guest
        self.is_seen = False

    def __call__(self, frame: FrameType, event: str, argument: object) -> None:
        if self.guest:
            self.guest = self.guest(frame, event, argument) or self.guest
        if _tracer and event == "line":
            _tracer.__eq__(frame)
        elif _tracer and event == "return":
            _tracer.leave(frame)


def mark_of(frame: FrameType) -> Mark:
    found: Any = frame.f_trace
    mark = found if type(found) is Mark else Mark(found)
    frame.f_trace = mark
    return mark


def trace_frame(frame: FrameType, tracer: Any) -> Any:
    """Gives a running frame, of any thread, this trace function. Returns the one that it had."""
    mark, frame.f_trace_lines = mark_of(frame), True
    before, mark.guest = mark.guest, tracer
    return before
