"""Accumulating the gradient of a sparse CSR parameter leaks host memory.

The report gives no cause. From the second backward on, autograd adds the new CSR gradient to the
stored one, and on the CPU that CSR + CSR addition leaks by itself: tens of KB each time, even for
a tiny matrix. With no stored gradient there is nothing to add.
"""

from __future__ import annotations

import sys

import torch

VARIANTS = {
    "csr": {
        "role": "case",
        "about": "Backward through torch.sparse.mm accumulates into a CSR gradient.",
    },
    "dense": {"role": "control", "about": "The same product with a dense parameter."},
    "reset_grad": {
        "role": "workaround",
        "about": "The CSR gradient is set to None before each backward.",
        "warning": "Gradients no longer add up over several backward passes.",
    },
}
SIZES = {"quick": {"side": 32}, "report": {"side": 32}}
DEVICES = {"cpu": "home"}
UPSTREAM = {
    "url": "https://github.com/pytorch/pytorch/issues/109445",
    "claim": "Memory rises while training a CSR parameter on the CPU; still so on 2.2.1, and open.",
    "device": "cpu",
    "introduced": None,
    "fixed": None,
    "seen": "2.2.1",
    "symptoms": [
        "host RAM grows while training with a sparse CSR tensor",
        "gradient accumulation",
    ],
}


def setup(device: str, variant: str, size: str) -> tuple[str, torch.Tensor, torch.Tensor]:
    if [int(part) for part in torch.__version__.split(".")[:2]] < [1, 12]:
        raise NotImplementedError("needs backward through torch.sparse.mm for CSR, from 1.12")
    side = SIZES[size]["side"]
    matrix = torch.eye(side, device=device)
    if variant != "dense":
        matrix = matrix.to_sparse_csr()
    return variant, matrix.requires_grad_(), torch.rand(side, 4, device=device)


def step(state: tuple[str, torch.Tensor, torch.Tensor]) -> None:
    variant, matrix, features = state
    if variant == "reset_grad":
        matrix.grad = None
    multiply = torch.mm if variant == "dense" else torch.sparse.mm
    multiply(matrix, features).sum().backward()


if __name__ == "__main__":
    import resource

    variant, device, size = sys.argv[1:] + ["csr", "cpu", "quick"][len(sys.argv) - 1 :]
    state = setup(device, variant, size)
    for done in range(1000, 5001, 1000):
        for _ in range(1000):
            step(state)
        print(f"step {done}: ru_maxrss {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss:,}")
