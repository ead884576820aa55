"""Counts the steps that the hooks and the loops report, each kind and place apart."""

from __future__ import annotations

import threading
import time
from contextvars import ContextVar
from typing import Any, Callable

from torchleak.probe.program import compiler, events
from torchleak.probe.sampler import StepCounter
from torchleak.trace.steps import Loop, LoopProgress, Source, StepKind

_MOST_STEP_KINDS = 200
_SECONDS_BETWEEN_TRIES = 0.01
_SECONDS_FOR_CALLS_TO_END = 1.0


class RunningLoop:
    """One pass of a loop, from its first iteration to its last."""

    def __init__(self, loop: Loop | None, around: RunningLoop | None) -> None:
        self.loop, self.around = loop, around
        self.length: int | None = None
        self._first_left: int | None = None
        self.done = 0
        self.token = object()
        self.counters: dict[str, StepCounter | None] = {}
        self._started = 0.0

    def measure(self, fetched: int, left: int | None) -> None:
        """`left` is in its source's own items. The first two fetches tell how many make one."""
        if fetched == 1:
            self._first_left, self.length = left, None if left is None else 1 + left
        elif fetched == 2 and left is not None and self._first_left is not None:
            each = self._first_left - left
            self.length = 2 + -(-left // each) if each > 0 else None if left else 2

    def count(self, now: float) -> None:
        self.done += 1
        if self.done <= 2:  # the first iteration may compile, and says nothing of the rest
            self._started = now

    def progress(self, now: float) -> LoopProgress:
        pace = (now - self._started) / (self.done - 2) if self.done > 2 else 0.0
        left = None if self.length is None else pace * max(0, self.length - self.done)
        return LoopProgress(self.loop, left, self.done / self.length if self.length else None)


class _Thread(threading.local):
    is_in_call = False
    """Inside a model, a backward pass, a batch or the probe, where nothing is a step."""


class Steps:
    def __init__(self, on_step: Callable[[StepCounter], None], only: str | None = None) -> None:
        """`only` is the one source that counts, where the user has named it."""
        self.on_step, self.only = on_step, only
        self.thread = _Thread()
        self.loop: ContextVar[RunningLoop | None] = ContextVar("loop", default=None)
        self.waits_for_calls = True
        """Whether other threads' model calls end, and new ones wait, while a step is reported."""
        self.reset()
        compiler.never_compile(self, "report")

    def reset(self) -> None:
        """Also in a forked child, which starts with no steps and with none of the other threads."""
        self.loader: RunningLoop | None = None
        self.loader_passes = self.backward_passes = self.work = 0
        self._paused_at = self._paused_seconds = 0.0
        self.is_over = False
        """A thread is parked at its last step, and keeps the gate."""
        self.calls: set[int] = set()
        self.gate = threading.RLock()
        self._counters: dict[StepKind, StepCounter] = {}
        self._outside = RunningLoop(None, None)
        self.loop.set(None)

    def now(self) -> float:
        """The time that the program has spent on its own work."""
        return (self._paused_at or time.monotonic()) - self._paused_seconds

    def running(self) -> tuple[LoopProgress, ...]:
        """Outermost first."""
        found = [self.loader] if self.loader else []
        loop = self.loop.get()
        while loop:
            found.append(loop)
            loop = loop.around
        return tuple(each.progress(self.now()) for each in reversed(found))

    def report(self, source: Source, *, before: bool = False) -> None:
        """A step has ended; or, with `before`, one is about to begin."""
        if self.only not in (None, source) or (self.is_over and source == "loop"):
            return
        inside = None if self.only and source != "loop" else self.loop.get()
        while source == "model" and inside and inside.loop and inside.loop.in_model:
            inside = inside.around
        counter = self._counter(source, inside or self._outside)
        if counter is None:
            return
        place: Any = inside and inside.token
        if source != "loop":
            place = place, self.loader_passes, source == "model" and self.backward_passes
        gate = self.gate  # a fork inside the step gets another
        while not gate.acquire(timeout=_SECONDS_BETWEEN_TRIES):
            if self.is_over and source == "loop":  # that thread may be writing a checkpoint
                return
        try:
            is_new_pass = counter.step >= 0 and place != counter.place
            counter.passes += is_new_pass
            counter.place = place
            if not (is_new_pass and source == "loop"):  # no iteration has ended since the last pass
                self._tell(counter, times=2 if counter.step < 0 and not before else 1)
        finally:
            gate.release()

    def _tell(self, counter: StepCounter, times: int) -> None:
        was_in_call, self.thread.is_in_call = self.thread.is_in_call, True
        self._paused_at = time.monotonic()
        is_paused = events.pause()
        try:
            self._wait_for_other_calls()
            for _ in range(times):
                counter.step += 1
                self.on_step(counter)
        finally:
            self.thread.is_in_call = was_in_call
            self._paused_seconds += time.monotonic() - self._paused_at
            self._paused_at = 0.0
            if is_paused:
                events.resume()

    def _counter(self, source: Source, inside: RunningLoop) -> StepCounter | None:
        if source not in inside.counters:
            step_kind = StepKind(source, inside.loop)
            if step_kind not in self._counters and len(self._counters) < _MOST_STEP_KINDS:
                self._counters[step_kind] = StepCounter(step_kind)
            inside.counters[source] = self._counters.get(step_kind)
        return inside.counters[source]

    def _wait_for_other_calls(self) -> None:
        if self.calls and self.waits_for_calls:
            deadline, own = time.monotonic() + _SECONDS_FOR_CALLS_TO_END, {threading.get_ident()}
            while self.calls - own and time.monotonic() < deadline:
                time.sleep(0.0005)
            self.waits_for_calls = not self.calls - own  # calls this long are not waited for again
