"""When to read and what to hook, so that the program loses a fixed small share of its time."""

from __future__ import annotations

import sys
import time

from torchleak.probe.sampler import StepCounter

_SECONDS_BETWEEN_READINGS = 0.25
# A reading walks malloc's free lists and Python's pools, so its cost grows with the program.
_SHARE_FOR_ONE_KIND, _SHARE_FOR_ALL = 0.002, 0.01
_SECONDS_FOR_A_BURST = 0.2
# A program may be over in a second, so each doubling of its steps gets a few readings.
_STRIDES, _STRIDES_OF_A_BYSTANDER = 16, 4
# On a busy machine a reading takes longer than it computes. One long wait must not count in full.
_MOST_WAITING, _WEIGHT_OF_THE_LATEST = 20, 0.1
# In a slower step, the microsecond that each call of a module loses does not show.
_QUICK_SECONDS = 0.5
_STEPS_TO_TELL = 5
_SILENT_SECONDS = 2.0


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
        return now - counter.read_at >= pause * _STRIDES / self._strides(counter)

    def has_read(self, counter: StepCounter, began: float, cpu_seconds: float) -> None:
        counter.read_at = now = time.monotonic()
        seconds = min(now - began, _MOST_WAITING * cpu_seconds)
        self._usual_seconds += _WEIGHT_OF_THE_LATEST * (seconds - self._usual_seconds)
        self._paid_until = max(self._paid_until, now) + cpu_seconds / _SHARE_FOR_ALL
        self._has_torch_steps |= counter.step_kind.source != "loop"
        strides = self._strides(counter)
        counter.next_step = counter.step + 1 + counter.step // strides
        counter.next_pass = counter.passes + 1 + counter.passes // strides

    def _strides(self, counter: StepCounter) -> int:
        is_bystander = counter.step_kind.source == "loop" and self._has_torch_steps
        return _STRIDES_OF_A_BYSTANDER if is_bystander else _STRIDES


class ModelHook:
    """Takes the hook on every module's call out while an optimizer's quick steps are counted."""

    def __init__(self) -> None:
        """Made after `install_hooks`."""
        self._module = getattr(sys.modules.get("torch.nn.modules.module"), "Module", None)
        self._hook = vars(self._module)["__call__"] if self._module else None
        self._optimized_at = 0.0
        self._step = 0

    def adjust(self, counter: StepCounter, now: float) -> None:
        """It is put back when a loop or a DataLoader goes on with no optimizer, as to validate."""
        if self._hook is None:
            return
        if counter.step_kind.source == "optimizer":
            is_quick = now - self._optimized_at < _QUICK_SECONDS * (counter.step - self._step)
            self._optimized_at, self._step = now, counter.step
            if is_quick and counter.step >= _STEPS_TO_TELL:
                self._replace(self._hook, self._hook.__wrapped__)
        elif now - self._optimized_at > _SILENT_SECONDS:
            self._replace(self._hook.__wrapped__, self._hook)

    def _replace(self, old: object, new: object) -> None:
        # Not what the program has put there since, nor what compiled code was checked against.
        compiled = getattr(sys.modules.get("torch._dynamo.utils"), "counters", {}).get("frames")
        if vars(self._module)["__call__"] is old and not compiled:
            setattr(self._module, "__call__", new)  # noqa: B010
