"""The preloaded runtime's own functions."""

from __future__ import annotations

import ctypes
import enum
import functools
import itertools
from typing import Any


class Pretence(enum.IntEnum):
    """`enum pretence` in nullcuda.h."""

    READ_BACK, TIMED_EVENTS, CUDNN, CUFFT, UNSIZED_WORKSPACE, GRAPHS, MANAGED_MEMORY = range(7)


@functools.lru_cache(maxsize=None)
def runtime() -> Any:
    process = ctypes.CDLL(None)
    if not hasattr(process, "nullcuda_mapped_bytes"):
        raise RuntimeError("the nullcuda runtime was not preloaded into this interpreter")
    process.nullcuda_mapped_bytes.restype = ctypes.c_size_t
    process.nullcuda_most_nccl_bytes.restype = ctypes.c_size_t
    process.nullcuda_set_communicator_bytes.argtypes = [ctypes.c_size_t]
    process.nullcuda_most_pinned_bytes.restype = ctypes.c_size_t
    process.nullcuda_most_workspace_at_peak.restype = ctypes.c_size_t
    process.nullcuda_used_bytes.restype = ctypes.c_size_t
    process.nullcuda_pretence_count.restype = ctypes.c_size_t
    process.nullcuda_unimplemented_name.restype = ctypes.c_char_p
    return process


def has_pretended(what: Pretence) -> bool:
    return bool(runtime().nullcuda_pretence_count(what))


def unimplemented_calls() -> list[str]:
    """The functions that were called and are neither implemented nor deliberate no-ops."""
    names = map(runtime().nullcuda_unimplemented_name, itertools.count())
    return [name.decode("ascii", "replace") for name in itertools.takewhile(bool, names)]
