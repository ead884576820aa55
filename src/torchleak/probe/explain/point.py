"""Lets a program run to a line, or to its end, and takes stock there."""

from __future__ import annotations

import atexit
import dis
import gc
import os
import sys
import threading
import traceback
from functools import lru_cache
from types import FrameType
from typing import Any, NoReturn

from torchleak.probe.channel import Channel
from torchleak.probe.explain.stock import InventoryTaker
from torchleak.probe.leaving import tidy_up
from torchleak.probe.observers import Observer, Release, Setting
from torchleak.probe.origin import origin_of
from torchleak.probe.program import compiler
from torchleak.probe.program.events import trace_frame
from torchleak.probe.sampler import StepCounter
from torchleak.protocol.inspections import LookAt
from torchleak.protocol.jobs import FOLDER_VARIABLE
from torchleak.protocol.messages import Stopped
from torchleak.verdict.thresholds import MIN_STEPS

_real_path = lru_cache(maxsize=None)(os.path.realpath)
_waiting: list[_PointTracer] = []


def wait_for_point(task: LookAt) -> None:
    if FOLDER_VARIABLE in os.environ:  # a scenario waits from when its observer is opened
        _waiting.append(_PointTracer(task, Channel(os.environ[FOLDER_VARIABLE])))


class PointObserver(Observer):
    """Ends a scenario after a few steps, since it has no end of its own."""

    def __init__(self, setting: Setting) -> None:
        super().__init__(setting)
        self._wait = _waiting[0] if _waiting else _PointTracer(setting.task, setting.channel)

    def tick(self, counter: StepCounter, release: Release | None = None) -> bool:
        return super().tick(counter, release) and counter.step < MIN_STEPS

    def finish(self, stopped: Stopped) -> NoReturn:
        self._wait.at_end()
        super().finish(stopped)

    def notice(self, error: BaseException) -> None:
        self._wait.at_end(error)


class _PointTracer:
    """Traces the program until it reaches the breakpoint, or its main file ends."""

    def __init__(self, task: LookAt, channel: Channel) -> None:
        self._point, self._channel, self._pid = task.point, channel, os.getpid()
        self._inventory = InventoryTaker(task.device, channel)
        self._error: BaseException | None = None
        self._arrival = threading.Lock()
        for method in ("_on_call", "_in_file", "_in_main"):
            compiler.never_compile(self, method)
        for frame, _ in traceback.walk_stack(sys._getframe()):
            trace_frame(frame, self._on_call(frame, "call", None))
        sys.settrace(self._on_call)
        if self._point:
            threading.settrace(self._on_call)
        else:
            atexit.register(self.at_end)

    def at_end(self, error: BaseException | None = None) -> None:
        """Exits, so that a launcher goes on and no code meets the objects that were let go of."""
        if self._point is None and os.getpid() == self._pid:
            self._take_stock(error)
            tidy_up()
            code = error.code if isinstance(error, SystemExit) else error
            os._exit(code if isinstance(code, int) else int(code is not None))

    def _on_call(self, frame: FrameType, event: str, argument: object) -> Any:
        code = frame.f_code
        if self._point:
            return self._in_file if _real_path(code.co_filename) == self._point.file else None
        is_main = code.co_name == "<module>" and frame.f_globals.get("__name__") == "__main__"
        return self._in_main if is_main and origin_of(code.co_filename) == "user" else None

    def _in_file(self, frame: FrameType, event: str, argument: object) -> None:
        point = self._point
        if point and event == "line" and point.line <= frame.f_lineno <= point.last_line:
            if os.getpid() != self._pid:
                self._channel = Channel(self._channel.folder)
            self._take_stock(None)
            self._channel.close(Stopped())

    def _in_main(self, frame: FrameType, event: str, argument: Any) -> None:
        """An exception's frames hold memory too, and are gone by the time that Python exits."""
        if event == "exception":
            self._error = argument[1].with_traceback(argument[2])
        elif event == "line" and sys.exc_info()[1] is None:
            self._error = None
        elif event == "return":
            error, self._error = self._error, None
            if "RETURN" not in dis.opname[frame.f_code.co_code[frame.f_lasti]]:
                self.at_end(error)

    def _take_stock(self, error: BaseException | None) -> None:
        self._arrival.acquire()  # for good: a second thread that arrives waits here
        gc.disable()
        sys.settrace(None)
        self._inventory.report(self._channel, error)
