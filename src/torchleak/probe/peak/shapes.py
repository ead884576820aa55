"""The shapes of large results that neither a module returns nor autograd keeps.

A dispatch mode would see them too, but under one autograd no longer works in place, and that
moves the peak. A function mode leaves the C++ side as it is.
"""

from __future__ import annotations

from typing import Any

import torch

from torchleak.probe.internals import (
    current_function_mode,
    without_function_mode,
    without_torch_overrides,
)
from torchleak.probe.objects import tensors_in
from torchleak.probe.peak.ledger import Ledger
from torchleak.probe.program import compiler

_LEAST_ELEMENTS = 1 << 16


def label_results(ledger: Ledger) -> None:
    """On this thread, until the program asks for the compiler, which would trace the mode."""

    class Labelling(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
        def __torch_function__(
            self, function: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            result = function(*args, **(kwargs or {}))
            if not compiler.is_tracing():
                ledger.forward_sites.note()
                ledger.label(filter(_is_large, tensors_in(result, 1)))
            return result

    mode, overridden, compile_ = Labelling(), torch.overrides.has_torch_function, torch.compile

    def is_on_top() -> bool:
        return current_function_mode() is mode

    def has_torch_function(arguments: Any) -> bool:
        """Hides the mode from torch's transformers, which would leave their fast path."""
        if not is_on_top():
            return bool(overridden(arguments))
        with without_function_mode():
            return bool(overridden(arguments))

    def leave_and_compile(*args: Any, **kwargs: Any) -> Any:
        if is_on_top():
            mode.__exit__(None, None, None)
        torch.overrides.has_torch_function, torch.compile = overridden, compile_
        return compile_(*args, **kwargs)

    torch.overrides.has_torch_function, torch.compile = has_torch_function, leave_and_compile
    mode.__enter__()


def _is_large(tensor: Any) -> bool:
    with without_torch_overrides():
        return type(tensor) is torch.Tensor and bool(tensor.numel() >= _LEAST_ELEMENTS)
