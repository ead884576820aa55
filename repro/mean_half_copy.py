"""The mean of a half-precision tensor on the CPU makes a float32 copy of all of it.

mean was changed to take a float32 sum and divide that, so that it can use sum's vectorised kernel
and round only once. Asking sum for a wider type converts the whole input first. The copy is twice
the size of a bfloat16 or float16 input, so the peak is three times what it was. A plain sum widens
the values as it reads them, and copies nothing.
"""

from __future__ import annotations

import sys

import torch

VARIANTS = {
    "mean": {"role": "case", "figure": "peak", "about": "Take the mean of a bfloat16 tensor."},
    "sum": {"role": "control", "about": "Take its sum."},
}
SIZES = {"quick": {"elements": 1024}, "report": {"elements": 1024}}
TIMING_SIZE = {"elements": 6291456}
DEVICES = {"cpu": "home"}
UPSTREAM = {
    "url": None,
    "claim": "No report was found. A comment in mean's source says that a float16 or bfloat16 "
    "input is first cast to float32, and that this tensor might one day be avoided.",
    "device": "cpu",
    "introduced": None,
    "fixed": None,
    "also": [
        "https://github.com/pytorch/pytorch/pull/114582",
        "https://github.com/pytorch/pytorch/pull/135174",
    ],
    "symptoms": [
        "OOM",
        "out of memory after upgrade",
        "memory spike",
        "torch.mean",
        "bfloat16",
        "float16",
    ],
}


def setup(device: str, variant: str, size: str) -> tuple[str, torch.Tensor]:
    return variant, torch.ones(SIZES[size]["elements"], dtype=torch.bfloat16, device=device)


def step(state: tuple[str, torch.Tensor]) -> None:
    variant, values = state
    if variant == "mean":
        values.mean()
    else:
        values.sum()


if __name__ == "__main__":
    import resource

    SIZES.update(timing=TIMING_SIZE)
    variant, device, size = sys.argv[1:] + ["mean", "cpu", "timing"][len(sys.argv) - 1 :]
    state = setup(device, variant, size)
    print(f"before: ru_maxrss {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss:,}")
    step(state)
    print(f"after a step: ru_maxrss {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss:,}")
