"""tree_flatten keeps its is_leaf callback, and all that it captured, until the collector runs.

The flattening is done by a nested function that calls itself, which makes it a reference cycle,
and that function closes over is_leaf. Keras passed a callback that mentioned the batch, so every
batch's tensors waited for a collection. Tensors count for little towards the collector's
thresholds, and the GPU filled first.
"""

from __future__ import annotations

import inspect
import sys

import torch
from torch.utils import _pytree

VARIANTS = {
    "captures_batch": {
        "role": "case",
        "about": "is_leaf compares each node with the batch, and so captures it.",
    },
    "no_callback": {"role": "control", "about": "The same batch is flattened without is_leaf."},
    "captures_id": {"role": "workaround", "about": "is_leaf captures only the batch's id."},
}
SIZES = {"quick": {"elements": 16384}, "report": {"elements": 16384}}
DEVICES = {"cpu": "home", "cuda": "home"}
UPSTREAM = {
    "url": "https://github.com/keras-team/keras/issues/23110",
    "claim": "Keras's predict_on_batch fills the GPU through a cycle in PyTorch's "
    "tree_flatten; Keras worked round it.",
    "device": "cuda",
    "introduced": None,
    "fixed": None,
    "also": ["https://github.com/keras-team/keras/pull/23111"],
    "symptoms": [
        "CUDA out of memory",
        "GPU memory grows in Keras predict_on_batch with the torch backend",
        "memory is freed only by gc.collect",
    ],
}


def setup(device: str, variant: str, size: str) -> tuple[str, torch.Tensor]:
    if "is_leaf" not in inspect.signature(_pytree.tree_flatten).parameters:
        raise NotImplementedError("needs tree_flatten's is_leaf argument")
    return variant, torch.zeros(SIZES[size]["elements"], device=device)


def step(state: tuple[str, torch.Tensor]) -> None:
    variant, template = state
    batch = {"patch": template.clone()}
    batch_id = id(batch)
    if variant == "captures_batch":
        _pytree.tree_flatten(batch, is_leaf=lambda node: node is not batch)
    elif variant == "captures_id":
        _pytree.tree_flatten(batch, is_leaf=lambda node: id(node) != batch_id)
    else:
        _pytree.tree_flatten(batch)


if __name__ == "__main__":
    import gc
    import resource

    variant, device, size = sys.argv[1:] + ["captures_batch", "cpu", "quick"][len(sys.argv) - 1 :]
    state = setup(device, variant, size)
    gc.disable()  # otherwise the pile depends on when the collector happens to run
    for done in range(500, 2501, 500):
        for _ in range(500):
            step(state)
        print(f"step {done}: ru_maxrss {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss:,}")
        if device == "cuda":
            print(f"  on the device: {torch.cuda.memory_allocated():,} B")
