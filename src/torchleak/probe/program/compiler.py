"""Keeps the probe out of what torch.compile traces, so that the program's graphs stay the same."""

from __future__ import annotations

from typing import Any, Callable

from torchleak.probe.program.imports import after_import


def is_tracing() -> bool:
    """Replaced by torch's own, which the compiler reads as a constant, once there is a compiler."""
    return False


def hide(*functions: Callable[..., Any]) -> None:
    """The compiler passes over these frames, as it does over torch's own, but not their callees."""

    def skip(dynamo: Any) -> None:
        global is_tracing
        import torch

        public = getattr(getattr(torch, "compiler", None), "is_compiling", None)
        is_tracing = public or dynamo.is_compiling
        for function in functions:
            dynamo.eval_frame.skip_code(function.__code__)

    after_import("torch._dynamo", skip)


def never_compile(owner: object, method: str) -> None:
    """Keeps the compiler out of a method, and out of all that it calls."""
    after_import(
        "torch._dynamo",
        lambda dynamo: setattr(owner, method, dynamo.disable(getattr(owner, method))),
    )
