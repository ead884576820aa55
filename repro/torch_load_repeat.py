"""Every torch.load of a zip checkpoint leaks a few Python objects.

The C++ zip reader calls back into the Python file object through an adapter, which loses
references on the way. The loaded tensors are freed; what stays is two or three small objects per
load.
"""

from __future__ import annotations

import io
import sys
import zipfile

import torch

VARIANTS = {
    "torch_load": {"role": "case", "about": "torch.load reads a checkpoint from a buffer."},
    "zipfile": {"role": "control", "about": "Python's zipfile reads the same records instead."},
}
SIZES = {"quick": {"elements": 16384}, "report": {"elements": 16384}}
DEVICES = {"cpu": "home"}
UPSTREAM = {
    "url": "https://github.com/pytorch/pytorch/issues/111330",
    "claim": "Repeated loads grow memory on 2.1.0; the fix was picked into the 2.1 branch in "
    "October 2023.",
    "device": "cpu",
    "introduced": None,
    "fixed": None,
    "also": [
        "https://github.com/pytorch/pytorch/pull/111703",
        "https://github.com/pytorch/pytorch/pull/111814",
    ],
    "seen": "2.1.0",
    "symptoms": [
        "host RAM grows slowly when checkpoints or samples are read with torch.load",
        "Python objects pile up",
    ],
}


def setup(variant: str, size: str) -> tuple[str, bytes]:
    saved = io.BytesIO()
    torch.save({"weight": torch.zeros(SIZES[size]["elements"]), "bias": torch.zeros(8)}, saved)
    return variant, saved.getvalue()


def step(state: tuple[str, bytes]) -> None:
    variant, checkpoint = state
    if variant == "torch_load":
        torch.load(io.BytesIO(checkpoint))
        return
    with zipfile.ZipFile(io.BytesIO(checkpoint)) as archive:
        for record in archive.namelist():
            archive.read(record)


if __name__ == "__main__":
    import gc

    variant, device, size = sys.argv[1:] + ["torch_load", "cpu", "quick"][len(sys.argv) - 1 :]
    state = setup(variant, size)
    for done in range(500, 2501, 500):
        for _ in range(500):
            step(state)
        gc.collect()
        print(f"step {done}: {sys.getallocatedblocks():,} Python blocks")
