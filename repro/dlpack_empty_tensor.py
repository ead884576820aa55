"""Importing an empty tensor through DLPack never releases the exporter's side.

The importer ties the capsule's deleter to the data pointer through a unique_ptr, and a unique_ptr
does not call its deleter for a null pointer. An empty tensor has no data, so the exported tensor
and its DLPack description stay: under 1 KB each time.
"""

from __future__ import annotations

import sys

import torch
from torch.utils.dlpack import from_dlpack, to_dlpack

VARIANTS = {
    "empty": {"role": "case", "about": "A tensor with no elements is exported and imported."},
    "one_element": {
        "role": "control",
        "about": "The tensor has one element, and so a data pointer.",
    },
}
SIZES = {"quick": {"columns": 1}, "report": {"columns": 1}}
DEVICES = {"cpu": "home"}
UPSTREAM = {
    "url": "https://github.com/pytorch/pytorch/issues/117058",
    "claim": "from_dlpack skips the deleter of a tensor with null data; seen on 2.1.2, fixed "
    "in early 2024.",
    "device": "cpu",
    "introduced": None,
    "fixed": None,
    "also": [
        "https://github.com/pytorch/pytorch/issues/117273",
        "https://github.com/pytorch/pytorch/pull/117418",
    ],
    "seen": "2.1.2",
    "symptoms": [
        "host RAM grows slowly with torch.from_dlpack",
        "the DLPack deleter is never called for a zero-size tensor",
    ],
}


def setup(variant: str, size: str) -> tuple[int, int]:
    return 0 if variant == "empty" else 1, SIZES[size]["columns"]


def step(shape: tuple[int, int]) -> None:
    capsule = to_dlpack(torch.zeros(shape))
    from_dlpack(capsule)


if __name__ == "__main__":
    import resource

    variant, device, size = sys.argv[1:] + ["empty", "cpu", "quick"][len(sys.argv) - 1 :]
    state = setup(variant, size)
    for done in range(10000, 50001, 10000):
        for _ in range(10000):
            step(state)
        print(f"step {done}: ru_maxrss {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss:,}")
