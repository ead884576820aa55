"""Names the blocks that torch and its libraries keep for themselves."""

from __future__ import annotations

import os
import re
from functools import lru_cache
from typing import Iterable, NamedTuple

from torchleak.protocol.peak import ZERO_BUCKETS
from torchleak.support.units import KIB, MIB


class Purpose(NamedTuple):
    category: str
    name: str


_GATHERED = Purpose("parameters", "parameters that FSDP has gathered")
_REDUCED = Purpose("gradients", "gradients that FSDP reduces")
BUCKETS = Purpose("gradients", "DDP's buckets")
_ZERO_BUCKETS = Purpose("gradients", ZERO_BUCKETS)
SHARDED = (_GATHERED, _REDUCED)
# By a function on the stack of the allocation, in a file whose path has the given part.
_BY_FUNCTION = {
    "_ddp_init_helper": ("parallel", BUCKETS),
    "foreach_all_gather": ("fsdp", _GATHERED),
    "foreach_all_gather_copy_out": ("fsdp", _GATHERED),
    "_alloc_padded_unsharded_flat_param": ("fsdp", _GATHERED),
    "foreach_reduce": ("fsdp", _REDUCED),
    "_get_reduce_scatter_tensors": ("fsdp", _REDUCED),
}
_MAKE_ZERO_BUCKETS = ("setup_buckets", "reduce_gradients")
_INNER_CALLS = 8
# cuBLAS's defaults: before Hopper, and from it on.
_CUBLAS_SIZES = (2 * 4096 * KIB + 8 * 16 * KIB, 32 * MIB)


def purpose_by_stack(innermost_first: Iterable[tuple[str, str, int]]) -> Purpose | None:
    for depth, (function, file, _) in zip(range(_INNER_CALLS), innermost_first):
        part, purpose = _BY_FUNCTION.get(function, ("", None))
        if purpose and part in file:
            return purpose
        if function == "_pre_forward" and depth <= 1 and "parallel" in file:
            return BUCKETS  # made afresh for the second step; on nullcuda, under a wrapper
        if function in _MAKE_ZERO_BUCKETS and depth <= 1 and file.endswith("stage_1_and_2.py"):
            return _ZERO_BUCKETS
    return None


def workspace_of_size(size: int) -> Purpose | None:
    """For a block that is never freed, and is no tensor's."""
    name = _workspaces().get(size)
    return Purpose("other", name) if name else None


@lru_cache(maxsize=None)
def _workspaces() -> dict[int, str]:
    pairs = re.findall(r":(\d+):(\d+)", os.environ.get("CUBLAS_WORKSPACE_CONFIG", ""))
    chosen = sum(int(size) * int(count) * KIB for size, count in pairs)
    light = os.environ.get("CUBLASLT_WORKSPACE_SIZE", "")
    return {
        (int(light) * KIB if light.isdigit() else MIB): "cuBLASLt's workspace",
        **dict.fromkeys((chosen,) if chosen else _CUBLAS_SIZES, "cuBLAS's workspace"),
    }
