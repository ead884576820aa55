"""A custom Function that saves a view of its output leaks unless backward runs.

Autograd recognises a saved output and stores it without its history. It does not recognise a view
of one. The view owns its base, the base's grad_fn is the Function's node, and the node owns the
view: a loop that Python's collector cannot see.
"""

from __future__ import annotations

import sys
from typing import Any

import torch

VARIANTS = {
    "saved_view": {
        "role": "case",
        "about": "forward saves a flat view of the tensor that it returns.",
    },
    "saved_output": {"role": "control", "about": "forward saves the returned tensor itself."},
    "detached_view": {
        "role": "workaround",
        "about": "forward saves the view detached from its base.",
        "warning": "Second derivatives no longer flow through the saved tensor.",
    },
}
SIZES = {"quick": {"shape": (128, 128)}, "report": {"shape": (64656, 640)}}
DEVICES = {"cpu": "home", "cuda": "home"}
UPSTREAM = {
    "url": "https://github.com/pytorch/pytorch/issues/94990",
    "claim": "CUDA memory grows with each call until it runs out; still open, and an attempt to "
    "let the collector see the cycle was closed.",
    "device": "cuda",
    "introduced": None,
    "fixed": None,
    "also": ["https://github.com/pytorch/pytorch/pull/95904"],
    "symptoms": [
        "CUDA out of memory",
        "memory grows in forward passes that have no backward",
        "ctx.save_for_backward in a custom torch.autograd.Function",
        "gc.collect does not help",
    ],
}


class Exponential(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, variant: str) -> torch.Tensor:
        result = x.exp()
        saved = result if variant == "saved_output" else result.flatten()
        ctx.save_for_backward(saved.detach() if variant == "detached_view" else saved)
        return result

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None]:
        return grad * ctx.saved_tensors[0].view_as(grad), None


def setup(device: str, variant: str, size: str) -> tuple[str, torch.Tensor]:
    return variant, torch.zeros(SIZES[size]["shape"], device=device, requires_grad=True)


def step(state: tuple[str, torch.Tensor]) -> None:
    variant, leaf = state
    Exponential.apply(leaf, variant)


if __name__ == "__main__":
    import resource

    variant, device, size = sys.argv[1:] + ["saved_view", "cpu", "quick"][len(sys.argv) - 1 :]
    state = setup(device, variant, size)
    stride = 200 if size == "quick" else 2
    for done in range(stride, 6 * stride, stride):
        for _ in range(stride):
            step(state)
        print(f"step {done}: ru_maxrss {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss:,}")
        if device == "cuda":
            print(f"  on the device: {torch.cuda.memory_allocated():,} B")
