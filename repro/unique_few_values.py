"""torch.unique is several times slower on the CPU where few values are distinct.

It used to put the elements in a hash set and sort only the distinct ones. It now sorts the whole
input and keeps each element that differs from the one before. That is much faster where most values
are distinct, which was the aim. For class labels or a segmentation mask the set was small and
cheap, and the sort costs more time, and memory for a sorted copy and its indices.
"""

from __future__ import annotations

import sys

import torch

VARIANTS = {
    "few_values": {
        "role": "case",
        "figure": "time",
        "about": "torch.unique of shuffled integers that take 100 values.",
    },
    "all_distinct": {"role": "control", "about": "The same with every integer different."},
}
SIZES = {"quick": {"elements": 256}, "report": {"elements": 256}}
TIMING_SIZE = {"elements": 131072}
DEVICES = {"cpu": "home"}
UPSTREAM = {
    "url": None,
    "claim": "No report of the slowdown was found. unique was rewritten around a sort after a "
    "report that it was slow on random floats.",
    "device": "cpu",
    "introduced": None,
    "fixed": None,
    "also": [
        "https://github.com/pytorch/pytorch/pull/107846",
        "https://github.com/pytorch/pytorch/issues/107098",
    ],
    "symptoms": ["slower after upgrade", "torch.unique", "slow unique on labels or masks"],
}


def setup(device: str, variant: str, size: str) -> torch.Tensor:
    shuffled = torch.randperm(SIZES[size]["elements"], generator=torch.Generator().manual_seed(0))
    return (shuffled % 100 if variant == "few_values" else shuffled).to(device)


def step(labels: torch.Tensor) -> None:
    torch.unique(labels)


if __name__ == "__main__":
    import timeit

    SIZES.update(timing=TIMING_SIZE)
    variant, device, size = sys.argv[1:] + ["few_values", "cpu", "timing"][len(sys.argv) - 1 :]
    state = setup(device, variant, size)
    print(f"best of 20 steps: {min(timeit.repeat(lambda: step(state), number=1, repeat=20)):.6f} s")
