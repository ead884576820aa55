"""A custom Function that changes a view in place, and saves it, leaks unless backward runs.

Writing to a view gives its base a CopySlices node, which owns the Function's node. The Function
owns the saved view, and the saved view's history leads back to CopySlices. The loop is made of C++
references, so only backward, by releasing saved tensors, breaks it. The whole base is kept.
"""

from __future__ import annotations

import sys
from typing import Any

import torch

VARIANTS = {
    "view": {
        "role": "case",
        "about": "The Function overwrites one half of a tensor; the result is dropped.",
    },
    "whole_tensor": {
        "role": "control",
        "about": "It overwrites the tensor itself rather than a view.",
    },
}
SIZES = {"quick": {"elements": 16384}, "report": {"elements": 16384}}
DEVICES = {"cpu": "home"}
UPSTREAM = {
    "url": "https://github.com/pytorch/pytorch/issues/160317",
    "claim": "A dirty, saved view makes a reference cycle; seen on main in August 2025, since "
    "closed.",
    "device": "cpu",
    "introduced": None,
    "fixed": None,
    "symptoms": [
        "memory grows in forward passes that have no backward",
        "in-place custom torch.autograd.Function with ctx.mark_dirty",
        "gc.collect does not help",
    ],
}


class SigmoidInPlace(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor) -> torch.Tensor:
        x.sigmoid_()
        ctx.mark_dirty(x)
        ctx.save_for_backward(x)
        return x

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> torch.Tensor:
        (result,) = ctx.saved_tensors
        return grad * result * (1 - result)


def setup(device: str, variant: str, size: str) -> tuple[str, torch.Tensor]:
    return variant, torch.ones(SIZES[size]["elements"], device=device, requires_grad=True)


def step(state: tuple[str, torch.Tensor]) -> None:
    variant, leaf = state
    base = leaf.neg()
    SigmoidInPlace.apply(base[: len(base) // 2] if variant == "view" else base)


if __name__ == "__main__":
    import resource

    variant, device, size = sys.argv[1:] + ["view", "cpu", "quick"][len(sys.argv) - 1 :]
    state = setup(device, variant, size)
    for done in range(500, 2501, 500):
        for _ in range(500):
            step(state)
        print(f"step {done}: ru_maxrss {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss:,}")
