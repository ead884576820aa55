"""torch.save keeps the saved storages until the cycle collector next runs.

Each call defines a new Pickler subclass whose method closes over the table of storages being
written. A class is always part of a reference cycle, so the table, and every tensor's memory with
it, outlives the call. Nothing is lost for good, but a large checkpoint stays resident for an
unpredictable time.
"""

from __future__ import annotations

import io
import sys

import torch

VARIANTS = {
    "tensor": {"role": "case", "about": "Save a new tensor and drop it."},
    "numpy_array": {
        "role": "control",
        "about": "Save the same values as a NumPy array, which has no storage entry.",
    },
}
SIZES = {"quick": {"elements": 16384}, "report": {"elements": 16384}}
DEVICES = {"cpu": "home"}
UPSTREAM = {
    "url": "https://github.com/pytorch/pytorch/pull/165204",
    "claim": "A reference cycle in torch.save delays freeing the storages.",
    "device": "cpu",
    "introduced": None,
    "fixed": "2.10.0",
    "also": ["https://github.com/pytorch/pytorch/issues/149846"],
    "symptoms": [
        "memory stays high after saving a checkpoint or state_dict",
        "memory is freed only by gc.collect",
    ],
}


def setup(variant: str, size: str) -> tuple[str, int]:
    return variant, SIZES[size]["elements"]


def step(state: tuple[str, int]) -> None:
    variant, elements = state
    values = torch.zeros(elements)
    with io.BytesIO() as destination:
        torch.save(values if variant == "tensor" else values.numpy(), destination)


if __name__ == "__main__":
    import gc
    import resource

    variant, device, size = sys.argv[1:] + ["tensor", "cpu", "quick"][len(sys.argv) - 1 :]
    state = setup(variant, size)
    gc.disable()  # otherwise the pile depends on when the collector happens to run
    for done in range(500, 2501, 500):
        for _ in range(500):
            step(state)
        print(f"step {done}: ru_maxrss {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss:,}")
