"""Training with l1_loss holds several more tensors of the prediction's size.

l1_loss had a backward function of its own, which worked in place in the gradient. That was removed,
and autograd now differentiates the subtraction, the absolute value and the mean one by one. The
difference is saved for the backward pass, and the mean's gradient, the signs and their product can
be alive beside it. It matters where the prediction is large, as with images or volumes. mse_loss
kept its own backward function.

The control does not move with that change, but has a smaller step of its own: on many releases the
scalar that mse_loss returns keeps a storage of the prediction's size.
"""

from __future__ import annotations

import sys

import torch

VARIANTS = {
    "l1_loss": {
        "role": "case",
        "figure": "peak",
        "about": "Take l1_loss of a prediction, and its gradient.",
    },
    "mse_loss": {"role": "control", "about": "The same with mse_loss."},
}
SIZES = {"quick": {"elements": 1024}, "report": {"elements": 1024}}
TIMING_SIZE = {"elements": 1572864}
DEVICES = {"cpu": "home"}
UPSTREAM = {
    "url": None,
    "claim": "No report was found. l1_loss was made a composite of other operators in June 2022, "
    "to mend its derivatives.",
    "device": "cpu",
    "introduced": None,
    "fixed": None,
    "also": [
        "https://github.com/pytorch/pytorch/pull/79803",
        "https://github.com/pytorch/pytorch/pull/79804",
    ],
    "symptoms": [
        "OOM",
        "out of memory after upgrade",
        "out of memory in backward",
        "torch.nn.L1Loss",
        "torch.nn.functional.l1_loss",
    ],
}


def setup(device: str, variant: str, size: str) -> tuple[str, torch.Tensor, torch.Tensor]:
    target = torch.zeros(SIZES[size]["elements"], device=device)
    return variant, torch.ones_like(target, requires_grad=True), target


def step(state: tuple[str, torch.Tensor, torch.Tensor]) -> None:
    variant, prediction, target = state
    loss = getattr(torch.nn.functional, variant)(prediction, target)
    torch.autograd.grad(loss, prediction)


if __name__ == "__main__":
    import resource

    SIZES.update(timing=TIMING_SIZE)
    variant, device, size = sys.argv[1:] + ["l1_loss", "cpu", "timing"][len(sys.argv) - 1 :]
    state = setup(device, variant, size)
    print(f"before: ru_maxrss {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss:,}")
    step(state)
    print(f"after a step: ru_maxrss {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss:,}")
