"""Every sparse tensor that copy.copy makes stays alive.

Rebuilding a sparse tensor appends it to a list, so that torch.load can validate it once its
storages have been read, and then empty the list. copy.copy rebuilds tensors with the same
function, but nothing empties the list after it. It keeps the indices and the values.
"""

from __future__ import annotations

import copy
import sys

import torch

VARIANTS = {
    "sparse": {
        "role": "case",
        "about": "copy.copy of a new sparse tensor; both are dropped.",
        "workaround": "Copy a sparse tensor with .clone(), not copy.copy. Or, after copying, "
        "call the private torch._utils._validate_loaded_sparse_tensors(), which empties the list.",
    },
    "dense": {"role": "control", "about": "The tensor is dense."},
}
SIZES = {"quick": {"elements": 256}, "report": {"elements": 256}}
DEVICES = {"cpu": "home"}
UPSTREAM = {
    "url": None,
    "claim": "No public report is known.",
    "device": "cpu",
    "introduced": None,
    "fixed": None,
    "symptoms": [
        "sparse tensors are never freed",
        "copy.copy",
        "pickle.loads",
        "torch.sparse_coo_tensor",
        "_sparse_tensors_to_validate",
    ],
}


def setup(variant: str, size: str) -> torch.Tensor:
    dense = torch.ones(SIZES[size]["elements"])
    return dense.to_sparse() if variant == "sparse" else dense


def step(template: torch.Tensor) -> None:
    copy.copy(template.clone())


if __name__ == "__main__":
    import resource

    variant, device, size = sys.argv[1:] + ["sparse", "cpu", "quick"][len(sys.argv) - 1 :]
    state = setup(variant, size)
    for done in range(5000, 25001, 5000):
        for _ in range(5000):
            step(state)
        print(f"step {done}: ru_maxrss {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss:,}")
