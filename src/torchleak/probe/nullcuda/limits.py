"""Tells an error that is nullcuda's from one that is the program's, and names the way out."""

from __future__ import annotations

import json
import os
import re
import sys

from torchleak.probe.nullcuda.runtime import Pretence, has_pretended, unimplemented_calls
from torchleak.protocol.gpus import DEVICES_VARIABLE

LIMIT = "nullcuda cannot"
"""The probe's own refusals begin so."""
_ON_A_GPU = "--device cuda on a GPU"
# A library's own status, as opposed to a message that only mentions a device.
_FROM_A_LIBRARY = re.compile(
    r"\b(cu(da|blas|dnn|fft|rand|solver|sparse|pti)|nccl|magma)[ _]?(driver )?(error|status|fail)"
    r"|nullcuda does not implement",
    re.I,
)
_TOO_FEW_GPUS = re.compile(r"invalid device (ordinal|id|argument)", re.I)
_LIGHTNINGS_GPUS = re.compile(r"You requested gpu: (\[\d+(, \d+)*\])\s+But your machine only has")
# The first that is found in a function's name counts.
_INSTEAD_OF = {
    "Ipc|Shareable": "send other processes tensors that are on the host",
    "Async|MemPool": "use PyTorch's native allocator",
    "cusparse": "use dense tensors",
    "cusolver|cublas": "do that factorisation on the host",
    "Graph|Capture|UserObject": "turn CUDA graphs off",
}
_FROM_A_VALUE = (ArithmeticError, AssertionError, LookupError, StopIteration, ValueError)
_ABOUT_A_VALUE = re.compile(
    r"\b(nan|inf|finite|empty|zero)\b|\[0[],]|, 0[],]|(size|numel\(\) ==|length) 0\b|\(0\)"
    r"|\b0 elements",
    re.I,
)
_ABOUT_A_SHAPE = re.compile(r"shape|size|dimension|dtype|unpack", re.I)


def why_unserved(error: BaseException, summary: str) -> str | None:
    """`summary` is the error in a line. It stays in sight wherever the cause is not certain."""
    text = str(error)
    if found := re.search(rf"{LIMIT} .*", text):
        return found[0]
    if re.search("working triton installation|No module named 'triton'", text):
        return "the workload needs Triton, which could not be installed; add one with --with"
    if (found := _LIGHTNINGS_GPUS.search(text)) or _TOO_FEW_GPUS.search(text):
        count = os.environ.get(DEVICES_VARIABLE, "1")
        way_out = f"pass --gpus {max(json.loads(found[1])) + 1}" if found else "raise --gpus"
        return f"the workload asks for more GPUs than the {count} that it was given; {way_out}"
    if "No backend type associated with device type cpu" in text and _lacks_host_backend():
        return (
            f"{LIMIT} stand in for gloo's collectives on the host before torch 2.2; use a newer "
            f"one with --torch, or {_ON_A_GPU}. It led to {summary}"
        )
    if (failed := unimplemented_calls()) and _FROM_A_LIBRARY.search(text):
        return f"{lacks(named_in(text) or failed[-1])}. It led to {summary}"
    if re.search("driver version is insufficient|cudaErrorInsufficientDriver", text):
        return (
            f"{LIMIT} serve a library that has its own copy of the CUDA runtime; do without it, "
            f"or use {_ON_A_GPU}. It led to {summary}"
        )
    if has_pretended(Pretence.READ_BACK) and _may_follow_from_a_value(error):
        return (
            f"{LIMIT} compute values, and the workload had read made-up ones, mostly zeros, before "
            f"{summary}. If that line needs a real value, guard it or skip it for this run; "
            f"--device cpu, or {_ON_A_GPU}, shows whether it fails anyway"
        )
    return None


def named_in(text: str) -> str | None:
    """The function, if the text has the runtime's own refusal."""
    found = re.search(r"nullcuda does not implement (\w+)", text)
    return found[1] if found else None


def lacks(function: str) -> str:
    ways = (way for names, way in _INSTEAD_OF.items() if re.search(names, function))
    return (
        f"nullcuda does not implement {function}; {next(ways, 'leave that call out')}, "
        f"or use {_ON_A_GPU}"
    )


def _lacks_host_backend() -> bool:
    """With one, the error is the program's own: it gave a host tensor to a group of NCCL alone."""
    c10d = sys.modules.get("torch._C._distributed_c10d")
    return c10d is not None and not hasattr(c10d, "FakeProcessGroup")


def _may_follow_from_a_value(error: BaseException) -> bool:
    if isinstance(error, KeyError):
        return error.args[:1] == (0,)
    text = str(error)
    if _ABOUT_A_VALUE.search(text):
        return type(error) is RuntimeError or isinstance(error, _FROM_A_VALUE)
    return isinstance(error, _FROM_A_VALUE) and not _ABOUT_A_SHAPE.search(text)
