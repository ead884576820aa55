"""What PyTorch's CUDA allocator can tell under the program's settings, and where it has memory."""

from __future__ import annotations

import functools
import os
import sys
from typing import Any

from torchleak.probe.internals import is_allocator_enabled

_NO_CACHING = ("PYTORCH_NO_CUDA_MEMORY_CACHING", "PYTORCH_NO_HIP_MEMORY_CACHING")
# torch reads only the first of these that is set, and the last only from 2.9.
_SETTINGS = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF", "PYTORCH_ALLOC_CONF")
# Beside the GPU on which a process has most, less than this share is a stray tensor.
_STRAY_SHARE = 0.02


def backend(cuda: Any) -> str:
    """`native`, `cudaMallocAsync` or `pluggable`. Only the first has snapshots."""
    return str(getattr(cuda, "get_allocator_backend", lambda: "native")())


def settings() -> str:
    """The variable that configures the allocator, as NAME=VALUE, or nothing."""
    return next((f"{name}={os.environ[name]}" for name in _SETTINGS if name in os.environ), "")


def why_uncounted(cuda: Any) -> str | None:
    """Why the counters would miss the program's tensors. None until it has started CUDA."""
    if not cuda.is_initialized():
        return None
    if backend(cuda) == "pluggable":
        return "the program's own CUDA allocator has no counters; run it with PyTorch's"
    if name := next((name for name in _NO_CACHING if name in os.environ), None):
        if not _counts_a_known_tensor(os.getpid()):  # releases differ in which values turn it off
            return f"cuda's allocator counts nothing under {name}; unset it"
    elif is_allocator_enabled.get() and not is_allocator_enabled():
        return (
            "the program turned off cuda's caching allocator, which has the counters; leave it on"
        )
    return None


@functools.lru_cache(maxsize=1)
def _counts_a_known_tensor(pid: int) -> bool:
    torch = sys.modules["torch"]
    if gpus_with_memory(torch.cuda):
        return True
    try:
        torch.empty(1, device="cuda")
    except RuntimeError:  # a full or a broken GPU, of which the program will hear itself
        return False
    return bool(gpus_with_memory(torch.cuda))


def gpus_with_memory(cuda: Any) -> dict[int, Any]:
    """The statistics of each GPU on which the allocator has ever had memory, or was refused it.

    No GPU is touched. `max_memory_reserved` and its like flatten all this first, which is slow.
    """
    if not cuda.is_initialized() or backend(cuda) == "pluggable":
        return {}  # before that, asking for the count would settle CUDA_VISIBLE_DEVICES
    every = map(cuda.memory_stats_as_nested_dict, range(cuda.device_count()))
    return {
        gpu: each
        for gpu, each in enumerate(every)
        if each and (each["reserved_bytes"]["all"]["peak"] or each["num_ooms"])
    }


def without_strays(statistics: dict[int, Any]) -> dict[int, Any]:
    """Ranks often touch cuda:0 before they choose their GPU, and that one is another's to fill."""
    peaks = {gpu: each["allocated_bytes"]["all"]["peak"] for gpu, each in statistics.items()}
    least = _STRAY_SHARE * max(peaks.values(), default=0)
    return {
        gpu: each for gpu, each in statistics.items() if peaks[gpu] >= least or each["num_ooms"]
    }
