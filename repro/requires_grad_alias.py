"""A language binding loses the handle that requires_grad_() returns, and with it the tensor.

TorchSharp's native wrapper for requires_grad_ returned a second handle to the tensor. The managed
caller checked it for errors and forgot it, so the tensor's reference count never reached zero.
Called after the move to the device this loses device memory; called before, host memory.

PyTorch itself does not have this fault. The lost_handle variants inject it: they take a second
native handle, a DLPack capsule, and give it a reference that nothing will drop. They therefore
leak on every release and device, and show what a binding's leak looks like.
"""

from __future__ import annotations

import ctypes
import sys

import torch
from torch.utils.dlpack import to_dlpack

VARIANTS = {
    "lost_handle": {
        "role": "case",
        "injected": True,
        "about": "Move, then requires_grad_ loses a handle to the device tensor.",
    },
    "lost_handle_host": {
        "role": "case",
        "injected": True,
        "about": "requires_grad_ loses a handle to the host tensor, then it is moved.",
    },
    "plain": {"role": "control", "about": "Move, then PyTorch's own requires_grad_."},
    "at_creation": {
        "role": "workaround",
        "about": "The tensor is created on the device with requires_grad already set.",
    },
}
SIZES = {"quick": {"shape": (32, 1, 32, 32)}, "report": {"shape": (32, 1, 32, 32)}}
DEVICES = {"cuda": "home", "cpu": "home", "mps": "home"}
UPSTREAM = {
    "url": "https://github.com/dotnet/TorchSharp/issues/1057",
    "claim": "TorchSharp runs out of CUDA memory where the same loop in PyTorch does not; "
    "fixed in TorchSharp 0.100.4.",
    "device": "cuda",
    "introduced": None,
    "fixed": None,
    "also": ["https://github.com/dotnet/TorchSharp/pull/1058"],
    "symptoms": [
        "ExternalException: CUDA out of memory. Tried to allocate",
        "TorchSharp, .NET or C# leaks where Python does not",
    ],
}
TIMED = True
# A larger batch, as the thread suggests: 4 MiB a tensor.
TIMING_SIZE = {"shape": (1024, 1, 32, 32)}


def faulty_requires_grad_(tensor: torch.Tensor) -> torch.Tensor:
    tensor.requires_grad_(True)
    # Most releases cannot export an MPS tensor; there an alias stands in for the capsule.
    handle = tensor.detach() if tensor.device.type == "mps" else to_dlpack(tensor)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(handle))
    return tensor


def setup(device: str, variant: str, size: str) -> tuple[str, str, tuple[int, ...]]:
    return device, variant, SIZES[size]["shape"]


def step(state: tuple[str, str, tuple[int, ...]]) -> None:
    device, variant, shape = state
    if variant == "lost_handle":
        faulty_requires_grad_(torch.randn(shape).to(device))
    elif variant == "lost_handle_host":
        faulty_requires_grad_(torch.randn(shape)).to(device)
    elif variant == "plain":
        torch.randn(shape).to(device).requires_grad_(True)
    else:
        torch.randn(shape, device=device, requires_grad=True)


if __name__ == "__main__":
    import resource

    variant, device, size = sys.argv[1:] + ["lost_handle", "cpu", "report"][len(sys.argv) - 1 :]
    state = setup(device, variant, size)
    for done in range(200, 1001, 200):
        for _ in range(200):
            step(state)
        print(f"step {done}: ru_maxrss {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss:,}")
        if device == "cuda":
            print(f"  on the device: {torch.cuda.memory_allocated():,} B")
        elif device == "mps":
            print(f"  on the device: {torch.mps.current_allocated_memory():,} B")
