"""A compiled function called with aliased, then distinct, tensors keeps one of them.

The two kinds of call compile to two cache entries, told apart by guards written in C++. On the way
to the right entry a guard takes a reference to an argument and never gives it back, so one input
tensor is lost per pair of calls. The fix speaks only of a reference count; that the aliasing guard
is the one at fault is inferred from the control.
"""

from __future__ import annotations

import sys
from types import SimpleNamespace

import torch

VARIANTS = {
    "aliased_then_distinct": {
        "role": "case",
        "about": "One call passes the same tensor twice, the next two different ones.",
    },
    "always_distinct": {"role": "control", "about": "Both calls pass two different tensors."},
}
SIZES = {"quick": {"elements": 16384}, "report": {"elements": 16384}}
DEVICES = {"cpu": "home"}
UPSTREAM = {
    "url": "https://github.com/pytorch/pytorch/issues/148460",
    "claim": "A reference count in Dynamo's guards leaks inputs; reported and fixed in March 2025.",
    "device": "cuda",
    "introduced": None,
    "fixed": None,
    "also": ["https://github.com/pytorch/pytorch/pull/148480"],
    "symptoms": [
        "inputs of a torch.compile function are never freed",
        "memory grows after a recompilation or a graph break",
        "Dynamo guards",
    ],
}
PRELOAD = ("torch._dynamo",)


def setup(device: str, variant: str, size: str) -> SimpleNamespace:
    # A graph break in the middle, as in most real models.
    uncompiled = torch.compiler.disable(lambda tensor: tensor.neg())

    def combine(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
        return left + uncompiled(right)

    return SimpleNamespace(
        combine=torch.compile(combine, backend="eager"),
        template=torch.zeros(SIZES[size]["elements"], device=device),
        aliased=variant == "aliased_then_distinct",
    )


def step(state: SimpleNamespace) -> None:
    fresh = state.template.clone()
    combined = state.combine(fresh, fresh if state.aliased else fresh.clone())
    state.combine(fresh, combined)


if __name__ == "__main__":
    import resource

    variant, device, size = (
        sys.argv[1:] + ["aliased_then_distinct", "cpu", "quick"][len(sys.argv) - 1 :]
    )
    state = setup(device, variant, size)
    for done in range(500, 2501, 500):
        for _ in range(500):
            step(state)
        print(f"step {done}: ru_maxrss {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss:,}")
