"""MaskedTensor.get_data() ties the wrapper and its data into a cycle.

The accessor is a custom Function that returned the wrapper's own inner tensor. That tensor thereby
got a grad_fn which leads back to the wrapper, through C++ references that Python's collector
cannot follow, and both data and mask stayed for good.

Since the fix the memory can be freed, but still only by the collector: the verdict moves from leak
to cycle.
"""

from __future__ import annotations

import sys

import torch

VARIANTS = {
    "get_data": {"role": "case", "about": "get_data() on a masked tensor that requires grad."},
    "get_mask": {"role": "control", "about": "get_mask() on the same tensor."},
}
SIZES = {"quick": {"elements": 16384}, "report": {"elements": 16384}}
DEVICES = {"cpu": "home"}
UPSTREAM = {
    "url": "https://github.com/pytorch/pytorch/pull/137890",
    "claim": "A cycle through the autograd graph, which the collector cannot break, leaks in 2.5.",
    "device": "cpu",
    "introduced": None,
    "fixed": "2.6.0",
    "symptoms": [
        "memory grows with torch.masked.MaskedTensor",
        "memory is freed only by gc.collect, or not at all",
    ],
}


def setup(device: str, variant: str, size: str) -> tuple[str, torch.Tensor]:
    return variant, torch.rand(SIZES[size]["elements"], device=device) < 0.5


def step(state: tuple[str, torch.Tensor]) -> None:
    variant, mask = state
    masked = torch.masked.masked_tensor(mask.float(), mask, requires_grad=True)
    if variant == "get_data":
        masked.get_data()
    else:
        masked.get_mask()


if __name__ == "__main__":
    import gc
    import resource

    variant, device, size = sys.argv[1:] + ["get_data", "cpu", "quick"][len(sys.argv) - 1 :]
    state = setup(device, variant, size)
    gc.disable()  # otherwise the pile depends on when the collector happens to run
    for done in range(200, 1001, 200):
        for _ in range(200):
            step(state)
        print(f"step {done}: ru_maxrss {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss:,}")
