"""What every inspection shares: it lets a workload warm up, then looks at a few marked steps."""

from __future__ import annotations

import gc
import time
from typing import NoReturn

from torchleak.probe.meter import collect
from torchleak.probe.observers import Observer, Release, Setting, load_by_name
from torchleak.probe.origin import frame_at, origin_of
from torchleak.probe.program import functions, imports, skipped_like_importlib_bootstrap
from torchleak.probe.sampler import StepCounter
from torchleak.protocol.findings import Frame, ReachedStep
from torchleak.protocol.inspections import Inspect, MayInspect
from torchleak.protocol.messages import Final, Progress, Stopped
from torchleak.verdict.thresholds import WARM_UP_STEPS

_SECONDS_BETWEEN_EVENTS = 0.25
# These modules wrap the program's functions, so what is allocated beneath them is the program's.
_WRAPPERS = {module.__file__ for module in (functions, imports, skipped_like_importlib_bootstrap)}
_INSPECTORS = {
    "host_trace": "host_trace:HostTracer",
    "device_trace": "device_trace:DeviceTracer",
    "pins": "device_trace:PinInspector",
    "holders": "holders:HolderInspector",
    "cycles": "cycles:CycleInspector",
}


def open_inspector(setting: Setting) -> Observer:
    """A shell script may run several programs that look alike. Only one of them is inspected."""
    if setting.channel.ask(MayInspect()).action == "stop":
        return Observer(setting)
    inspector: Observer = load_by_name(f"explain.{_INSPECTORS[setting.task.what]}")(setting)
    return inspector


def is_probes_own(innermost_first: list[tuple[str, str, int]]) -> bool:
    """Whether the probe made this allocation, by itself or through a library."""
    for _, file, _ in innermost_first:
        if origin_of(file) != "library" and file not in _WRAPPERS:
            return origin_of(file) == "probe"
    return False


def python_frames(innermost_first: list[tuple[str, str, int]]) -> tuple[Frame, ...]:
    """Outermost first, without the probe's own frames and those that started the program."""
    return tuple(
        frame_at(function, file, line)
        for function, file, line in reversed(innermost_first)
        if origin_of(file) != "probe" and "runpy" not in file
    )


class MarkedInspector(Observer):
    """Calls `mark` after each planned step, or sooner where the time budget runs out."""

    def __init__(self, setting: Setting) -> None:
        super().__init__(setting)
        task: Inspect = setting.task
        self.counter = task.counter
        self.collects = not task.cycle
        self.marks: list[int] = []
        """The steps after which `mark` was called."""
        self._planned, self._budget = task.marks, task.budget
        self._step = -1
        self._next_mark = self._planned[0]
        self._next_event = 0.0
        self._deadline = float("inf")

    def begin(self) -> None:
        """Called once, when the first steps have done their imports and compilations."""

    def mark(self) -> None:
        raise NotImplementedError

    def report(self) -> Final:
        """Called at the last mark, if there were at least two."""
        raise NotImplementedError

    @property
    def at_last_mark(self) -> bool:
        return len(self.marks) == len(self._planned)

    def tick(self, counter: StepCounter, release: Release | None = None) -> bool:
        self._step = counter.step
        if release:
            release()
            self.device.empty_cache()
        if self._step == min(WARM_UP_STEPS, self._planned[0]):
            self.begin()
            self._deadline = time.monotonic() + 2 * self._budget
        now = time.monotonic()
        if self._step & (self._step - 1) == 0:  # at each power of two
            self.channel.send(ReachedStep(self._step))
        if now >= self._next_event:
            self._next_event = now + _SECONDS_BETWEEN_EVENTS
            self.channel.send(Progress())
            if not self.collects and not self.marks:
                gc.collect()  # the warm-up's garbage must not pile up
        if self._step >= self._next_mark or now >= self._deadline:
            if self._step < self._next_mark:
                self.channel.send(ReachedStep(self._step, is_early_mark=True))
            self._take_mark()
        return not self.at_last_mark

    def finish(self, stopped: Stopped) -> NoReturn:
        self.channel.send(ReachedStep(self._step))
        self.channel.close(self.report() if len(self.marks) > 1 else stopped)

    def _take_mark(self) -> None:
        self.device.synchronize()
        if self.collects or not self.marks:
            collect()
        if not self.collects:
            gc.disable()
        self.marks.append(self._step)
        self.mark()
        self.channel.send(Progress())
        if not self.at_last_mark:
            done = len(self.marks)
            self._next_mark = self._step + self._planned[done] - self._planned[done - 1]
            self._deadline = time.monotonic() + 2 * self._budget / len(self._planned)
