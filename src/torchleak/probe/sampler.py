"""The one sampler. Any source says that a step has ended, and it decides whether to read."""

from __future__ import annotations

import gc
import time
from typing import Callable

from torchleak.probe.meter import Meter
from torchleak.probe.resident import give_back_free_pages
from torchleak.probe.waiting_time import WaitingTime
from torchleak.support.units import KIB, MIB
from torchleak.trace.counters import COLLECTED
from torchleak.trace.model import Limits
from torchleak.trace.steps import StepKind
from torchleak.verdict.thresholds import NOTICEABLE, WEIGHED_STEP

_LONGEST_STRIDE = 25
_READINGS_PER_DOUBLING = 100
_SECONDS_BETWEEN_READINGS = 0.25
_GARBAGE_BETWEEN_READINGS = 64 * MIB
# A step this slow may make more garbage than fits, so automatic collection stays on for it.
_SLOW_STEP_SECONDS = 2.0
_SLOW_COLLECTION_SECONDS = 0.005
# Garbage is left for the readings to weigh, but not without end: a long compilation makes much.
_OBJECTS_BETWEEN_COLLECTIONS = 200_000
_ORDINARY_PER_READING = 16 * KIB
_ORDINARY_PER_OBJECT, _ORDINARY_PER_ITERATION, _MOST_ORDINARY = KIB, 8 * KIB, MIB


def next_stride(step: int) -> int:
    """Every step at first, then ever fewer: any fifth of a run holds a handful of readings."""
    return max(1, min(step // _LONGEST_STRIDE, _LONGEST_STRIDE))


class StepCounter:
    """The steps of one kind. Its source counts them, and the sampler notes when it last read."""

    def __init__(self, step_kind: StepKind) -> None:
        self.step_kind = step_kind
        self.step = -1
        self.passes = 1
        self.inner_iterations = 0
        self.place: object = None
        """Where its last step was. When that changes, a new pass has begun."""
        self.next_step = 0
        self.next_pass = 2
        self.read_at = time.monotonic()
        self.level = self.level_read = 0
        self.may_fall = False
        self.totals: dict[str, int] = {}


class Sampler:
    """It holds automatic collection back and freezes old objects; `close` undoes both."""

    def __init__(self, meter: Meter, limits: Limits) -> None:
        self.meter, self._limits = meter, limits
        self.waiting = WaitingTime()
        self._readings = 0
        self._threshold = gc.get_threshold()

    def close(self) -> None:
        gc.unfreeze()
        gc.set_threshold(*self._threshold)

    def sample(
        self, counter: StepCounter, release: Callable[[], object] | None = None
    ) -> dict[str, int] | None:
        """A reading, if one is due after the step that `counter` has just counted."""
        now, repeats = time.monotonic(), counter.step_kind.is_repeated
        if not self._is_due(counter, now) and not self._has_fallen(counter):
            if release:
                release()
                self.meter.device.empty_cache()
            return None

        self._readings += 1
        reading = {"step": counter.step, "pass": counter.passes, **self.meter.read(release)}
        totals = {name: amount for name, amount in reading.items() if name.startswith("freed_")}
        totals.update(
            step=counter.step,
            objects=self.meter.garbage_objects,
            iterations=counter.inner_iterations,
            readings=self._readings,
        )
        since = {name: n - counter.totals.get(name, n) for name, n in totals.items()}
        stride = max(1, since.pop("step"))
        inner = min(since.pop("iterations") * _ORDINARY_PER_ITERATION, stride * _MOST_ORDINARY)
        # Each collection also empties Python's free lists, and those for other steps count too.
        inner += max(0, since.pop("readings") - 1) * _ORDINARY_PER_READING
        reading["ordinary"] = since.pop("objects") * _ORDINARY_PER_OBJECT + inner
        reading.update(since)
        reading["waited"] = self.waiting.microseconds()
        reading["garbage_objects"] = self.meter.garbage_objects
        if counter.step == WEIGHED_STEP - 1 and "python_objects" not in reading:
            give_back_free_pages()  # only in a process whose allocator is set up for measuring

        if counter.step <= 1:
            if repeats or self.meter.collection_seconds > _SLOW_COLLECTION_SECONDS:
                gc.freeze()  # later collections skip all that the imports made
        elif (now - counter.read_at) / stride < _SLOW_STEP_SECONDS:
            gc.set_threshold(0 if repeats else _OBJECTS_BETWEEN_COLLECTIONS)
        else:
            gc.set_threshold(*self._threshold)
        counter.totals = totals
        counter.level = sum(reading.get(name, 0) for name in COLLECTED)
        # A glance walks the free lists of malloc, so it is taken only once memory has fallen.
        counter.may_fall |= counter.step > 2 and counter.level < counter.level_read - NOTICEABLE
        counter.level_read = counter.level
        self._plan_next(counter, max(since.values(), default=0) / stride)
        return reading

    def _is_due(self, counter: StepCounter, now: float) -> bool:
        if counter.step >= counter.next_step or counter.passes >= counter.next_pass:
            return True
        return now - counter.read_at >= _SECONDS_BETWEEN_READINGS

    def _has_fallen(self, counter: StepCounter) -> bool:
        """What stays shows just after a buffer is emptied, so that moment must not be missed."""
        if counter.step > 40 * self._limits.max_steps or not counter.may_fall:
            return False
        before, counter.level = counter.level, self.meter.glance()
        return counter.level < before - NOTICEABLE

    def _plan_next(self, counter: StepCounter, garbage_per_step: float) -> None:
        step, most = counter.step, self._limits.max_steps
        stride = next_stride(step) if step < most else step // _READINGS_PER_DOUBLING
        stride = min(stride, int(_GARBAGE_BETWEEN_READINGS / max(garbage_per_step, 1)))
        counter.next_step = step + max(stride, 1)
        if step < most:
            counter.next_step = min(counter.next_step, most)
        counter.next_pass = counter.passes + 1 + counter.passes // _LONGEST_STRIDE
        counter.read_at = time.monotonic()
