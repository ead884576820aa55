"""nn.init.trunc_normal_ is several times slower where its bounds cut off many values.

It used to draw uniform numbers once and map them through the inverse error function, which gave
rare outliers. It now draws normal numbers and rejects those out of bounds. Each round draws a whole
new tensor, however few values are left to replace, and the rounds go on until none is. Bounds at
two standard deviations take about five rounds for a large weight. Bounds far out in the tails take
one.
"""

from __future__ import annotations

import sys

import torch

VARIANTS = {
    "tight_bounds": {
        "role": "case",
        "figure": "time",
        "about": "Fill a weight with trunc_normal_'s defaults: std=1, between -2 and 2.",
    },
    "wide_bounds": {"role": "control", "about": "The same with std=0.02, so nothing is rejected."},
}
SIZES = {"quick": {"elements": 256}, "report": {"elements": 256}}
TIMING_SIZE = {"elements": 393216}
DEVICES = {"cpu": "home"}
UPSTREAM = {
    "url": "https://github.com/pytorch/pytorch/issues/182116",
    "claim": "Building a model takes about 3.4 times as long on 2.12 as on 2.11, since "
    "trunc_normal_ was rewritten to use rejection sampling.",
    "device": "cpu",
    "introduced": "2.12.0",
    "fixed": None,
    "also": ["https://github.com/pytorch/pytorch/pull/174997"],
    "symptoms": [
        "slower after upgrade",
        "slow model initialization",
        "slow weight init",
        "torch.nn.init.trunc_normal_",
    ],
}


def setup(device: str, variant: str, size: str) -> tuple[torch.Tensor, float]:
    std = 1.0 if variant == "tight_bounds" else 0.02
    return torch.empty(SIZES[size]["elements"], device=device), std


def step(state: tuple[torch.Tensor, float]) -> None:
    weight, std = state
    torch.default_generator.manual_seed(0)  # so that every step takes as many rounds
    torch.nn.init.trunc_normal_(weight, std=std)


if __name__ == "__main__":
    import timeit

    SIZES.update(timing=TIMING_SIZE)
    variant, device, size = sys.argv[1:] + ["tight_bounds", "cpu", "timing"][len(sys.argv) - 1 :]
    state = setup(device, variant, size)
    print(f"best of 20 steps: {min(timeit.repeat(lambda: step(state), number=1, repeat=20)):.6f} s")
