"""The preloaded runtime's own functions."""

from __future__ import annotations

import ctypes
import functools
from typing import Any


@functools.lru_cache(maxsize=None)
def runtime() -> Any:
    process = ctypes.CDLL(None)
    if not hasattr(process, "nullcuda_mapped_bytes"):
        raise RuntimeError("the nullcuda runtime was not preloaded into this interpreter")
    process.nullcuda_mapped_bytes.restype = ctypes.c_size_t
    process.nullcuda_most_pinned_bytes.restype = ctypes.c_size_t
    process.nullcuda_used_bytes.restype = ctypes.c_size_t
    process.nullcuda_pretence_count.restype = ctypes.c_size_t
    process.nullcuda_unimplemented_name.restype = ctypes.c_char_p
    return process
