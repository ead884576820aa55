"""A pack hook that returns its argument leaks saved outputs unless backward runs.

When an operation saves its own output, autograd normally stores it without its grad_fn, to avoid a
loop. A pack hook's result is stored as it is. Returning the tensor unchanged therefore makes the
node own a tensor that owns the node, in C++, where Python's collector cannot reach.
"""

from __future__ import annotations

import sys
from contextlib import nullcontext

import torch

VARIANTS = {
    "identity": {"role": "case", "about": "The pack hook returns the tensor that it was given."},
    "no_hooks": {"role": "control", "about": "The same operation without hooks."},
    "detach": {"role": "workaround", "about": "The pack hook returns tensor.detach()."},
}
SIZES = {"quick": {"elements": 16384}, "report": {"elements": 16384}}
DEVICES = {"cpu": "home", "cuda": "home"}
UPSTREAM = {
    "url": "https://github.com/pytorch/pytorch/issues/115255",
    "claim": "Identity hooks leak GPU memory on 2.1.0; later documented as a caveat rather "
    "than fixed.",
    "device": "cuda",
    "introduced": None,
    "fixed": None,
    "also": ["https://github.com/pytorch/pytorch/pull/153049"],
    "seen": "2.1.0",
    "symptoms": [
        "GPU memory grows under saved_tensors_hooks",
        "memory grows in forward passes that have no backward",
        "gc.collect does not help",
    ],
}


def setup(device: str, variant: str, size: str) -> tuple[str, torch.Tensor]:
    return variant, torch.zeros(SIZES[size]["elements"], device=device, requires_grad=True)


def step(state: tuple[str, torch.Tensor]) -> None:
    variant, leaf = state
    pack = torch.Tensor.detach if variant == "detach" else lambda tensor: tensor
    hooks = torch.autograd.graph.saved_tensors_hooks(pack, lambda packed: packed)
    with nullcontext() if variant == "no_hooks" else hooks:
        leaf.sigmoid()  # saves its output for a backward that never comes


if __name__ == "__main__":
    import resource

    variant, device, size = sys.argv[1:] + ["identity", "cpu", "quick"][len(sys.argv) - 1 :]
    state = setup(device, variant, size)
    for done in range(500, 2501, 500):
        for _ in range(500):
            step(state)
        print(f"step {done}: ru_maxrss {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss:,}")
        if device == "cuda":
            print(f"  on the device: {torch.cuda.memory_allocated():,} B")
