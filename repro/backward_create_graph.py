"""backward(create_graph=True) keeps a leaf and its gradient for good.

The gradient stored on the leaf has a graph of its own, and that graph ends in the node that
accumulates into the leaf. So the leaf owns its gradient and the gradient owns the leaf, through
C++ references that Python's collector cannot follow. PyTorch warns about this rather than
preventing it.
"""

from __future__ import annotations

import sys

import torch

VARIANTS = {
    "create_graph": {
        "role": "case",
        "about": "backward(create_graph=True) on a new leaf, which is then dropped.",
    },
    "first_order": {"role": "control", "about": "The same backward without create_graph."},
    "autograd_grad": {
        "role": "workaround",
        "about": "torch.autograd.grad returns the gradient instead of storing it.",
    },
}
SIZES = {"quick": {"elements": 4096}, "report": {"elements": 1}}
DEVICES = {"cpu": "home", "cuda": "home"}
UPSTREAM = {
    "url": "https://github.com/pytorch/pytorch/issues/7343",
    "claim": "CUDA memory stays allocated after del and gc.collect; a known cycle, still open.",
    "device": "cuda",
    "introduced": None,
    "fixed": None,
    "also": ["https://github.com/pytorch/pytorch/issues/4661"],
    "symptoms": [
        "GPU memory stays allocated after del and gc.collect",
        "CUDA out of memory",
        "second-order gradients, gradient penalty or meta-learning",
        "UserWarning: Using backward() with create_graph=True will create a reference cycle "
        "between the parameter and its gradient which can cause a memory leak",
    ],
}


def setup(device: str, variant: str, size: str) -> tuple[str, torch.Tensor]:
    return variant, torch.ones(SIZES[size]["elements"], device=device)


def step(state: tuple[str, torch.Tensor]) -> None:
    variant, seed = state
    leaf = torch.zeros_like(seed, requires_grad=True)
    if variant == "autograd_grad":
        torch.autograd.grad(leaf.tanh(), leaf, seed, create_graph=True)
    else:
        leaf.tanh().backward(seed, create_graph=variant == "create_graph")


if __name__ == "__main__":
    import resource

    variant, device, size = sys.argv[1:] + ["create_graph", "cpu", "quick"][len(sys.argv) - 1 :]
    state = setup(device, variant, size)
    for done in range(500, 2501, 500):
        for _ in range(500):
            step(state)
        print(f"step {done}: ru_maxrss {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss:,}")
        if device == "cuda":
            print(f"  on the device: {torch.cuda.memory_allocated():,} B")
