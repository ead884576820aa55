"""A CyclicLR scheduler keeps its optimizer and model until the collector runs.

The scheduler stored one of its own bound methods as an attribute, which made it a reference cycle.
It also refers to the optimizer, and so to every parameter. A script that trains several models in
turn still held the last one's memory while it built the next.
"""

from __future__ import annotations

import sys

import torch

VARIANTS = {
    "cyclic_lr": {
        "role": "case",
        "about": "Build a parameter, an optimizer and a CyclicLR, then drop them.",
    },
    "step_lr": {"role": "control", "about": "The same with StepLR."},
}
SIZES = {"quick": {"elements": 16384}, "report": {"elements": 16384}}
DEVICES = {"cpu": "home"}
UPSTREAM = {
    "url": "https://github.com/pytorch/pytorch/pull/85462",
    "claim": "GPU memory is not released once model, optimizer and CyclicLR are out of scope; "
    "the fix dates from September 2022.",
    "device": "cuda",
    "introduced": None,
    "fixed": None,
    "symptoms": [
        "GPU memory is not released after del model",
        "memory is freed only by gc.collect",
        "training several models in turn, as in a hyperparameter search",
    ],
}
PRELOAD = ("torch._dynamo",)


def setup(device: str, variant: str, size: str) -> tuple[str, torch.Tensor]:
    return variant, torch.zeros(SIZES[size]["elements"], device=device)


def step(state: tuple[str, torch.Tensor]) -> None:
    variant, template = state
    optimizer = torch.optim.SGD([torch.nn.Parameter(template.clone())], lr=0.1, momentum=0.9)
    if variant == "cyclic_lr":
        torch.optim.lr_scheduler.CyclicLR(optimizer, base_lr=0.01, max_lr=0.1)
    else:
        torch.optim.lr_scheduler.StepLR(optimizer, step_size=10)


if __name__ == "__main__":
    import gc
    import resource

    variant, device, size = sys.argv[1:] + ["cyclic_lr", "cpu", "quick"][len(sys.argv) - 1 :]
    state = setup(device, variant, size)
    gc.disable()  # otherwise the pile depends on when the collector happens to run
    for done in range(500, 2501, 500):
        for _ in range(500):
            step(state)
        print(f"step {done}: ru_maxrss {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss:,}")
