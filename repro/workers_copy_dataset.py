"""DataLoader workers slowly copy a dataset that is a list of Python objects.

A forked worker shares its parent's pages until it writes to them, and reading a Python object
writes its reference count. So each worker copies the page of every row that it reads, and ends with
a dataset of its own, while the main process does not grow. An array's rows have no such counts.
This comes of fork and of CPython, so no release is expected to mend it.
"""

from __future__ import annotations

import sys
from typing import Any, Iterator

import numpy
import torch

VARIANTS = {
    "list_of_bytes": {"role": "case", "about": "A worker reads batches from a list of bytes."},
    "array": {"role": "control", "about": "The same rows are in one numpy array."},
}
SIZES = {
    "quick": {"rows": 50_000, "row_bytes": 4000, "batch": 16},
    "report": {"rows": 50_000, "row_bytes": 4000, "batch": 16},
}
DEVICES = {"cpu": "home"}
UPSTREAM = {
    "url": "https://github.com/pytorch/pytorch/issues/13246",
    "claim": "With num_workers > 0, the parent's memory is replicated in every worker.",
    "device": "cpu",
    "introduced": None,
    "fixed": None,
    "symptoms": [
        "RAM grows during an epoch with num_workers > 0",
        "torch.utils.data.DataLoader",
        "copy-on-write",
        "DataLoader worker is killed by signal: Killed",
        "out of memory (OOM) on the host",
    ],
}


def setup(variant: str, size: str) -> Iterator[int]:
    count, row_bytes = SIZES[size]["rows"], SIZES[size]["row_bytes"]
    rows: Any
    if variant == "array":
        rows = numpy.ones((count, row_bytes), dtype=numpy.uint8)
    else:
        rows = [b"x" * row_bytes for _ in range(count)]
    loader = torch.utils.data.DataLoader(
        rows,
        batch_size=SIZES[size]["batch"],
        collate_fn=len,
        num_workers=1,
        persistent_workers=True,
        multiprocessing_context="fork",
    )
    return epochs(loader)


def epochs(loader: Any) -> Iterator[int]:
    while True:
        yield from loader


def step(batches: Iterator[int]) -> None:
    next(batches)


if __name__ == "__main__":
    import multiprocessing

    variant, device, size = sys.argv[1:] + ["list_of_bytes", "cpu", "quick"][len(sys.argv) - 1 :]
    state = setup(variant, size)
    for done in range(500, 2501, 500):
        for _ in range(500):
            step(state)
        (worker,) = multiprocessing.active_children()
        with open(f"/proc/{worker.pid}/smaps_rollup") as figures:  # Linux only
            copied = next(line.split()[1] for line in figures if line.startswith("Private_Dirty"))
        print(f"step {done}: the worker's own KiB {int(copied):,}")
