"""A checkpoint's staging copy that is both pinned and shared is never freed.

_create_cpu_state_dict makes the host tensors into which a distributed checkpoint is staged. It pins
shared memory with cudaHostRegister, and a weakref.finalize is to unpin it. That finalizer was given
the tensor itself as its argument, so the tensor could never die. Each one kept its page-locked
memory and an open file.
"""

from __future__ import annotations

import sys

import torch
from torch.distributed._state_dict_utils import _create_cpu_state_dict

VARIANTS = {
    "pinned": {"role": "case", "about": "A shared and pinned copy is made, then dropped."},
    "only_shared": {"role": "control", "about": "The copy is shared, but not pinned."},
}
SIZES = {"quick": {"elements": 1024}, "report": {"elements": 1024}}
DEVICES = {"cuda": "home"}
UPSTREAM = {
    "url": None,
    "claim": "No public report is known. The linked change added the finalizer, since the "
    "memory had never been unpinned before.",
    "device": "cuda",
    "introduced": None,
    "fixed": None,
    "also": ["https://github.com/pytorch/pytorch/pull/131270"],
    "symptoms": [
        "pinned memory grows with every checkpoint",
        "torch.distributed.checkpoint",
        "_create_cpu_state_dict",
        "pin_memory=True, share_memory=True",
        "/dev/shm fills up",
        "Too many open files",
    ],
}
PRELOAD = ("torch.distributed._state_dict_utils",)


def setup(device: str, variant: str, size: str) -> tuple[dict[str, torch.Tensor], bool]:
    try:
        _create_cpu_state_dict({}, pin_memory=True, share_memory=True)
    except ValueError:
        raise NotImplementedError("needs a state dict that is both pinned and shared") from None
    return {"weight": torch.empty(SIZES[size]["elements"], device=device)}, variant == "pinned"


def step(state: tuple[dict[str, torch.Tensor], bool]) -> None:
    state_dict, pins = state
    _create_cpu_state_dict(state_dict, pin_memory=pins, share_memory=True)


if __name__ == "__main__":
    import os

    variant, device, size = sys.argv[1:] + ["pinned", "cuda", "quick"][len(sys.argv) - 1 :]
    state = setup(device, variant, size)
    for done in range(150, 751, 150):
        for _ in range(150):
            step(state)
        print(f"step {done}: open files {len(os.listdir('/dev/fd')):,}")
