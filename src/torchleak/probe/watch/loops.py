"""The file's loops, less those whose following would slow the program down."""

from __future__ import annotations

import time
from types import FrameType
from typing import Callable, ContextManager

from torchleak.probe.program.loops import Loops
from torchleak.probe.program.sites import Layout, Site
from torchleak.probe.program.steps import Steps
from torchleak.probe.sampler import StepCounter
from torchleak.protocol.messages import Message, ProbeFailed
from torchleak.verdict.thresholds import MIN_STEPS

# An iteration costs a few microseconds to count.
_MOST_ITERATIONS_A_SECOND = 1000
_PASSES_TO_TELL = 4
# Before Python 3.12 each call and line costs about half a microsecond. Set-up gets an allowance,
# since nothing but a loop may ever mark a step.
_EVENTS_A_SECOND, _EVENTS_FOR_SET_UP, _EVENTS_BESIDE_TORCH = 10_000, 20_000_000, 100_000
_SHARE_BESIDE_TORCH = 0.2  # of those a second: there the loops only say where a step is
_GAVE_UP = (
    "its loops are no longer followed, as that slows it down before Python 3.12; torch's own steps "
    "still are, and --loop LINE follows one loop whatever it costs"
)


class LightLoops(Loops):
    ends_idle_programs = False

    def __init__(
        self,
        steps: Steps,
        harmless: Callable[[], ContextManager[None]],
        post: Callable[[Message], None],
    ) -> None:
        super().__init__(steps)
        self._harmless, self._post = harmless, post
        self._dropped: set[tuple[str, int]] = set()
        self._began: dict[StepCounter, float] = {}
        self._events, self._counted_since = 0, time.monotonic()
        self._has_torch_steps = False

    def is_followed(self, site: Site) -> bool:
        return (site.file, site.line) not in self._dropped

    def can_afford(self, events: int) -> bool:
        self._events += events
        allowed = _EVENTS_BESIDE_TORCH if self._has_torch_steps else _EVENTS_FOR_SET_UP
        rate = _EVENTS_A_SECOND * (_SHARE_BESIDE_TORCH if self._has_torch_steps else 1)
        allowed += int(rate * (time.monotonic() - self._counted_since))
        if self.steps.only == "loop" or (self._events <= allowed and not self.steps.only):
            return True
        if not self._has_torch_steps and not self.steps.only and self._began:
            self._post(ProbeFailed(_GAVE_UP))
        running = self.steps.loop.get()
        while running:  # torch's steps stay in the series that they are in
            running.length, running = None, running.around
        return False

    def _move(self, frame: FrameType, layout: Layout, line: int, offset: int | None) -> None:
        try:
            super()._move(frame, layout, line, offset)
        except Exception:
            with self._harmless():
                raise

    def drop_if_too_quick(self, counter: StepCounter, now: float) -> None:
        """Only one that is run again and again as a part of some larger step."""
        step_kind, loop = counter.step_kind, counter.step_kind.loop
        seconds = now - self._began.setdefault(counter, now)
        if step_kind.source != "loop" and counter.step >= MIN_STEPS and not self._has_torch_steps:
            self._has_torch_steps, self._events, self._counted_since = True, 0, now
        if step_kind.source != "loop" or not loop or self.steps.only:
            return
        if counter.passes < _PASSES_TO_TELL or counter.step < seconds * _MOST_ITERATIONS_A_SECOND:
            return
        of_torch = [other for other in self._began if other.step_kind.source != "loop"]
        # Not the calls of a model that were counted before the program was seen to train.
        places = (other.step_kind.loop for other in of_torch if 2 * other.passes >= counter.passes)
        holds_steps = any(place and loop in place.outwards() for place in places)
        if (loop.around or of_torch) and not holds_steps:
            self._dropped.add((loop.file, loop.line))
            for layout in list(self._layouts.values()):
                self._lay_out(layout.code)
