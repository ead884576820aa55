"""Takes the hook on every module's call out while an optimizer's quick steps are counted."""

from __future__ import annotations

import sys

from torchleak.probe.sampler import StepCounter

# In a slower step, the microsecond that each call of a module loses does not show.
_QUICK_SECONDS = 0.5
_STEPS_TO_TELL = 5
_SILENT_SECONDS = 2.0


class ModelHook:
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
