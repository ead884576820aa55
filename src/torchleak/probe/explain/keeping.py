"""Finds the line that keeps the memory, by watching each holder while the user's lines run."""

from __future__ import annotations

import sys
import threading
import time
import traceback
from collections import Counter, deque
from types import FrameType
from typing import Any, Hashable, Iterator, Tuple

from torchleak.probe.explain.graph import Gain, ObjectGraph
from torchleak.probe.internals import graph_age, variables_of, without_torch_overrides
from torchleak.probe.objects import attribute, is_tensor, references
from torchleak.probe.origin import frame_at, origin_of
from torchleak.probe.program import compiler
from torchleak.probe.program.events import trace_frame
from torchleak.protocol.findings import Frame

_Line = Tuple[str, str, int]
_SIZED = (dict, list, set, deque, tuple, bytearray, bytes, str)
_ENOUGH_CHANGES = 20
_MOST_SECONDS = 5.0
_GRADIENTS = ("torch.autograd.backward", "torch.autograd.grad")


class _HolderPath:
    """The path to a holder. It is followed afresh each time, since any part may be rebound."""

    def __init__(self, graph: ObjectGraph, growth: Gain) -> None:
        first, *below = graph.path(growth.index)
        self._root = graph.roots[first]
        variables = list(self._root.variables.items())
        self._name = next((k for k, v in variables if below and v is graph.objects[below[0]]), "")
        self._positions = [graph.tree.positions[index] for index in below[1:]]
        self._gains_entries = growth.gains_entries
        self._state = self._read()
        self.changes: Counter[_Line] = Counter()

    def has_grown(self) -> bool:
        before, self._state = self._state, self._read()
        if before is None or self._state is None:
            return False
        return bool(self._state > before if self._gains_entries else self._state != before)

    def _read(self) -> Any:
        root = self._root
        try:
            item = (variables_of(root.frame) if root.frame else root.variables)[self._name]
            for position in self._positions:
                item = references(item)[position]
        except LookupError:
            return None
        sized: Any = next((kind for kind in _SIZED if issubclass(type(item), kind)), None)
        if sized and self._gains_entries:
            return sized.__len__(item)
        if self._gains_entries:
            return len(references(item))
        if is_tensor(item):  # `total += loss` leaves the object where it is
            with without_torch_overrides():
                return id(item), graph_age(item), attribute(item, "_version")
        return id(item), sized and sized.__len__(item)


class LineWatch:
    """Python has one trace function for each thread, so a process has one of these."""

    def __init__(self) -> None:
        self.calls_model = self.takes_gradient = False
        self._is_on = False
        self._slots: dict[Hashable, _HolderPath] = {}
        self._watched: list[_HolderPath] = []
        self._seconds = 0.0
        self._last: tuple[int, _Line | None] = (0, None)
        self._before: list[tuple[FrameType, Any]] = []
        self._other_tracer: Any = None
        self._only_thread: int | None = None
        for method in ("on_call", "_on_line"):
            compiler.never_compile(self, method)

    def start(self, graph: ObjectGraph, growths: list[Gain]) -> None:
        self._slots = {
            graph.address(growth.index): _HolderPath(graph, growth) for growth in growths
        }
        self._watched, self._seconds = list(self._slots.values()), 0.0
        self._last = threading.get_ident(), _line_of(sys._getframe())
        self._other_tracer = sys.gettrace()
        self._trace_running_frames()

    def stop(self) -> dict[Hashable, Frame]:
        """For each holder's address, the line during which it grew most often."""
        if self._is_on:
            self._look(None)
            self._is_on = False
            sys.settrace(self._other_tracer)
        for frame, tracer in self._before:
            trace_frame(frame, tracer)
        slots, self._slots, self._watched, self._before = self._slots, {}, [], []
        return {
            address: frame_at(*line)
            for address, slot in slots.items()
            for line, _ in slot.changes.most_common(1)
        }

    def hold_other_threads(self) -> None:
        """Stops them for good, each before the next line that it runs of the user's code."""
        self._only_thread = threading.get_ident()
        self._trace_running_frames()
        sys.settrace(None)

    def on_call(self, frame: FrameType, event: str, argument: object) -> Any:
        if not self._is_on:
            return None
        name = frame.f_code.co_name
        if name == "forward":
            self.calls_model = True
        elif name in ("backward", "grad"):
            self.takes_gradient |= f"{frame.f_globals.get('__name__')}.{name}" in _GRADIENTS
        return self._on_line if origin_of(frame.f_code.co_filename) == "user" else None

    def _trace_running_frames(self) -> None:
        for innermost in {
            **sys._current_frames(),
            threading.get_ident(): sys._getframe(1),
        }.values():
            for frame in _users_frames(innermost):
                self._before.append((frame, trace_frame(frame, self._on_line)))
        self._is_on = True
        sys.settrace(self.on_call)

    def _on_line(self, frame: FrameType, event: str, argument: object) -> None:
        if self._only_thread not in (None, threading.get_ident()):
            threading.Event().wait()
        if self._watched and self._seconds < _MOST_SECONDS:
            self._look(frame.f_back if event == "return" else frame)

    def _look(self, following: FrameType | None) -> None:
        """Blames whatever has changed since the last call on the line that began then."""
        started, own = time.thread_time(), threading.get_ident()
        thread, line = self._last
        for slot in list(self._watched):
            if slot.has_grown() and line and thread == own:
                slot.changes[line] += 1
                if slot.changes[line] >= _ENOUGH_CHANGES:
                    self._watched = [other for other in self._watched if other is not slot]
        self._last = own, _line_of(following)
        self._seconds += time.thread_time() - started


_for_all_threads: list[LineWatch] = []


def follow_new_threads(task: object) -> None:
    """Before Python 3.12, a thread that is already running cannot be given a trace function."""
    _for_all_threads.append(LineWatch())
    threading.settrace(_for_all_threads[0].on_call)


def open_watch() -> LineWatch:
    return _for_all_threads[0] if _for_all_threads else LineWatch()


def _users_frames(innermost: FrameType | None) -> Iterator[FrameType]:
    frames = traceback.walk_stack(innermost) if innermost else ()
    return (frame for frame, _ in frames if origin_of(frame.f_code.co_filename) == "user")


def _line_of(innermost: FrameType | None) -> _Line | None:
    frame = next(_users_frames(innermost), None)
    return frame and (frame.f_code.co_name, frame.f_code.co_filename, frame.f_lineno)
