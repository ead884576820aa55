"""A tensor that to_dlpack refuses is never freed.

The exporter allocated its DLPack description with a bare `new` and stored the tensor in it before
it looked at the dtype. When that check threw, the description stayed, and with it the whole tensor.
The report used float8, which later releases accept; quantized dtypes take the same way out.
"""

from __future__ import annotations

import contextlib
import sys

import torch
from torch.utils.dlpack import to_dlpack

VARIANTS = {
    "quantized": {"role": "case", "about": "A new qint8 tensor is refused; the error is caught."},
    "int8": {"role": "control", "about": "The tensor is plain int8, which is exported."},
}
SIZES = {"quick": {"elements": 4_194_304}, "report": {"elements": 21_710_850}}
DEVICES = {"cpu": "home"}
UPSTREAM = {
    "url": "https://github.com/pytorch/pytorch/issues/171820",
    "claim": "The tensor is not released when its conversion to DLPack throws; seen on 2.9.0, "
    "with a fix proposed in January 2026.",
    "device": "cuda",
    "introduced": None,
    "fixed": None,
    "seen": "2.9.0",
    "also": ["https://github.com/pytorch/pytorch/pull/172611"],
    "symptoms": [
        "torch.utils.dlpack.to_dlpack",
        "Tensor.__dlpack__",
        "float8 types are not supported by dlpack",
        "QUInt/QInt types are not supported by dlpack",
        "CUDA out of memory (OOM) after a caught BufferError",
    ],
}


def setup(variant: str, size: str) -> torch.Tensor:
    quantized = torch.quantize_per_tensor(torch.ones(SIZES[size]["elements"]), 1.0, 0, torch.qint8)
    return quantized if variant == "quantized" else quantized.int_repr()


def step(template: torch.Tensor) -> None:
    tensor = torch.empty_like(template)  # never written, so it takes about a page of RAM
    with contextlib.suppress(RuntimeError, BufferError):
        to_dlpack(tensor)


if __name__ == "__main__":
    import resource

    variant, device, size = sys.argv[1:] + ["quantized", "cpu", "quick"][len(sys.argv) - 1 :]
    state = setup(variant, size)
    for done in range(1000, 5001, 1000):
        for _ in range(1000):
            step(state)
        print(f"step {done}: ru_maxrss {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss:,}")
