"""UntypedStorage keeps the storage that it was filling when an item is refused.

Given a sequence, the constructor makes the storage and its Python object, and then copies the items
in. It holds the object by a bare pointer, so when an item is no integer it leaves with an error and
nothing releases the object or its bytes.
"""

from __future__ import annotations

import contextlib
import sys

import torch

VARIANTS = {
    "bad_item": {"role": "case", "about": "The last item is a string, and the error is caught."},
    "integers": {"role": "control", "about": "Every item is an integer."},
}
SIZES = {"quick": {"items": 1024}, "report": {"items": 1024}}
DEVICES = {"cpu": "home"}
UPSTREAM = {
    "url": None,
    "claim": "No public report is known.",
    "device": "cpu",
    "introduced": None,
    "fixed": None,
    "symptoms": [
        "torch.UntypedStorage",
        "tried to construct a storage from a sequence",
        "SystemError: returned NULL without setting an exception",
    ],
}


def setup(variant: str, size: str) -> list[object]:
    items: list[object] = [1] * SIZES[size]["items"]
    if variant == "bad_item":
        items[-1] = "a"
    return items


def step(items: list[object]) -> None:
    # Some releases forget to set the exception, which Python reports as a SystemError.
    with contextlib.suppress(RuntimeError, SystemError):
        torch.UntypedStorage(items)


if __name__ == "__main__":
    import resource

    variant, device, size = sys.argv[1:] + ["bad_item", "cpu", "quick"][len(sys.argv) - 1 :]
    state = setup(variant, size)
    for done in range(10000, 50001, 10000):
        for _ in range(10000):
            step(state)
        print(f"step {done}: ru_maxrss {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss:,}")
