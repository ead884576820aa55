"""An operator's result is lost when its C++ warning is raised as an error.

A binding gathers the warnings of the C++ code that it calls, and hands them to Python in a
destructor, which runs after the result has been wrapped for returning. If a filter turns one into
an exception, as `python -W error` does, that reference to the result is never released.
"""

from __future__ import annotations

import contextlib
import sys
import warnings

import torch

VARIANTS = {
    "raised": {
        "role": "case",
        "about": "torch.neg warns that it resized its output; the warning is raised and caught.",
    },
    "ignored": {"role": "control", "about": "The same warning is ignored."},
}
SIZES = {"quick": {"elements": 1024}, "report": {"elements": 1024}}
DEVICES = {"cpu": "home"}
UPSTREAM = {
    "url": None,
    "claim": "No public report is known.",
    "device": "cpu",
    "introduced": None,
    "fixed": None,
    "symptoms": [
        "memory grows under python -W error",
        "pytest filterwarnings = error",
        "warnings.simplefilter",
        "UserWarning: An output with one or more elements was resized",
    ],
}


def setup(variant: str, size: str) -> tuple[bool, torch.Tensor]:
    return variant == "raised", torch.ones(SIZES[size]["elements"])


def step(state: tuple[bool, torch.Tensor]) -> None:
    raises, values = state
    with warnings.catch_warnings(), contextlib.suppress(UserWarning):
        warnings.simplefilter("error" if raises else "ignore")
        torch.neg(values, out=torch.empty(1))


if __name__ == "__main__":
    import resource

    variant, device, size = sys.argv[1:] + ["raised", "cpu", "quick"][len(sys.argv) - 1 :]
    state = setup(variant, size)
    for done in range(5000, 25001, 5000):
        for _ in range(5000):
            step(state)
        print(f"step {done}: ru_maxrss {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss:,}")
