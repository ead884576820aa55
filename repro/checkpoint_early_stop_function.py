"""Non-reentrant checkpointing keeps the outputs of a custom Function that ends the region.

During backward the region is run again, and is broken off with an exception once the last needed
tensor has been saved. If that happens while a custom Function is saving its own outputs, the
Function's clean-up is skipped: its context goes on holding outputs whose grad_fn is that context,
and Python's collector cannot see the loop.

1.11, which predates the early stop, loses the same outputs for a reason that has not been traced.
"""

from __future__ import annotations

import inspect
import sys
from contextlib import nullcontext
from typing import Any

import torch
from torch.utils import checkpoint

VARIANTS = {
    "function_last": {
        "role": "case",
        "about": "A Function that saves its outputs is the region's last operation.",
    },
    "function_inside": {
        "role": "control",
        "about": "Another saving operation follows, so the stop falls outside it.",
    },
    "no_early_stop": {
        "role": "workaround",
        "about": "set_checkpoint_early_stop(False) lets the recomputation finish.",
    },
}
SIZES = {"quick": {"elements": 8192}, "report": {"elements": 1048576}}
DEVICES = {"cpu": "home", "cuda": "home"}
UPSTREAM = {
    "url": "https://github.com/pytorch/pytorch/issues/161186",
    "claim": "CUDA memory grows by the Function's saved outputs at every step; closed, with no "
    "release named.",
    "device": "cuda",
    "introduced": None,
    "fixed": None,
    "symptoms": [
        "GPU memory grows at every step with activation or gradient checkpointing",
        "CUDA out of memory",
        "torch.utils.checkpoint with use_reentrant=False",
        "custom torch.autograd.Function",
    ],
}
PRELOAD = ("torch._dynamo",)


class Hyperbolic(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        outputs = x.sinh(), x.cosh()
        ctx.save_for_backward(*outputs)
        return outputs

    @staticmethod
    def backward(ctx: Any, sinh_grad: torch.Tensor, cosh_grad: torch.Tensor) -> torch.Tensor:
        sinh, cosh = ctx.saved_tensors
        return sinh_grad * cosh + cosh_grad * sinh


def region(x: torch.Tensor, variant: str) -> torch.Tensor:
    sinh = Hyperbolic.apply(x)[0]
    return sinh.tanh() if variant == "function_inside" else sinh


def setup(device: str, variant: str, size: str) -> tuple[str, torch.Tensor]:
    if "use_reentrant" not in inspect.signature(checkpoint.checkpoint).parameters:
        raise NotImplementedError("needs non-reentrant checkpointing, added in 1.11")
    return variant, torch.zeros(SIZES[size]["elements"], device=device, requires_grad=True)


def step(state: tuple[str, torch.Tensor]) -> None:
    variant, leaf = state
    finish = variant == "no_early_stop"
    with checkpoint.set_checkpoint_early_stop(False) if finish else nullcontext():
        output = checkpoint.checkpoint(region, leaf, variant, use_reentrant=False)
    output.sum().backward()


if __name__ == "__main__":
    import resource

    variant, device, size = sys.argv[1:] + ["function_last", "cpu", "quick"][len(sys.argv) - 1 :]
    state = setup(device, variant, size)
    for done in range(50, 251, 50):
        for _ in range(50):
            step(state)
        print(f"step {done}: ru_maxrss {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss:,}")
        if device == "cuda":
            print(f"  on the device: {torch.cuda.memory_allocated():,} B")
