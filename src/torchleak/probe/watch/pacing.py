"""When to read, so that the program loses a fixed small share of its time."""

from __future__ import annotations

import time

from torchleak.probe.sampler import StepCounter

_SECONDS_BETWEEN_READINGS = 0.25
# A reading walks malloc's free lists and Python's pools, so its cost grows with the program.
_SHARE_FOR_ONE_KIND, _SHARE_FOR_ALL = 0.003, 0.01
_SECONDS_FOR_A_BURST = 0.2
# A program may be over in a second, so each doubling of its steps gets a few readings.
_STRIDES, _STRIDES_OF_A_BYSTANDER = 16, 4
# On a busy machine a reading takes longer than it computes. One long wait must not count in full.
_MOST_WAITING, _WEIGHT_OF_THE_LATEST = 20, 0.1


class Pacing:
    def __init__(self) -> None:
        self._usual_seconds = self._paid_until = 0.0
        self._has_torch_steps = False

    def is_due(self, counter: StepCounter, now: float) -> bool:
        if self._paid_until - now > _SECONDS_FOR_A_BURST / _SHARE_FOR_ALL:
            return False
        if counter.step >= counter.next_step or counter.passes >= counter.next_pass:
            return True
        pause = max(_SECONDS_BETWEEN_READINGS, self._usual_seconds / _SHARE_FOR_ONE_KIND)
        return now - counter.read_at >= pause

    def has_read(self, counter: StepCounter, began: float, cpu_seconds: float) -> None:
        counter.read_at = now = time.monotonic()
        seconds = min(now - began, _MOST_WAITING * cpu_seconds)
        self._usual_seconds += _WEIGHT_OF_THE_LATEST * (seconds - self._usual_seconds)
        self._paid_until = max(self._paid_until, now) + cpu_seconds / _SHARE_FOR_ALL
        is_loop = counter.step_kind.source == "loop"
        self._has_torch_steps |= not is_loop
        strides = _STRIDES_OF_A_BYSTANDER if is_loop and self._has_torch_steps else _STRIDES
        counter.next_step = counter.step + 1 + counter.step // strides
        counter.next_pass = counter.passes + 1 + counter.passes // strides
