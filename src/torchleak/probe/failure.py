"""Sorts what a workload raised: something ran out, something is absent, or a plain error.

It also keeps the program's exceptions apart from the probe's.
"""

from __future__ import annotations

import dis
import errno
import os
import re
import signal
import traceback
from types import FrameType, TracebackType
from typing import Iterable, Iterator

from torchleak.probe.devices import Device, DeviceAbsent
from torchleak.probe.origin import origin_of
from torchleak.protocol.looks import DeniedRequest
from torchleak.protocol.messages import Raised
from torchleak.support.units import parse_bytes
from torchleak.trace.counters import Resource
from torchleak.trace.model import Exhaustion

_MESSAGE_CHARACTERS = 400
_TRACEBACK_CHARACTERS = 20_000

_DEVICE_FULL = re.compile(
    r"(CUDA|HIP|MPS backend)( driver)?( error:)? out of memory"
    r"|Allocation on device( \d+)?( would exceed allowed memory|\s*$)"  # under cudaMallocAsync
    r"|Invalid buffer size: [\d.]+ [KMG]i?B"  # MPS, for one tensor that is too large
    r"|(CUBLAS|CUDNN|CUSPARSE|CUSOLVER|HIPBLAS)_STATUS_ALLOC_FAILED|CUFFT_ALLOC_FAILED"
    r"|CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"
    r"|Cuda failure (\d+ )?'out of memory'|Failed to CUDA calloc"  # NCCL
    r"|Triton Error \[(CUDA|HIP)\]:.*out of memory"
)
_HOST_FULL = re.compile(
    r"can't allocate memory|not enough memory|bad_alloc"
    r"|can't start new thread|Cannot allocate memory"
)
# torch's message on a full /dev/shm, and a DataLoader's on a worker that got SIGBUS from one.
_SHARED_FULL = re.compile(r"</torch_\w+>.*No space left on device|out of shared memory")
_PEER_GONE = re.compile(r"Connection (closed|reset) by peer|remote process exited")
_REQUEST = re.compile(r"(?:Tried to allocate|Requested +:) ([\d.]+ [KMG]iB)")
_HOST_REQUEST = re.compile(r"(?:tried to|Unable to) allocate ([\d.]+ (?:bytes|[KMGT]iB))")
_ABSENT_DEVICE = re.compile(
    r"not compiled with (\w+) enabled"
    r"|not linked with support for (\w+) devices"
    r"|device type at start of device string: (mps|xpu)"
    r"|with arguments from the '(CUDA|MPS|XPU)' backend"
    r"|\b(MPS) (?:backend|device)"
    r"|(NVIDIA) driver|No (CUDA) GPUs|no (CUDA)-capable|(CUDA) driver"
    r"|deserialize object on a (CUDA)"
    r"|(cuda)GetDeviceCount|No (HIP) GPUs"
    r"|ProcessGroup(NCCL) is only supported with GPUs|doesn't have (NCCL) built in"
)
_MISSING_API = re.compile(
    r"(module 'torch(\.[\w.]+)?'|'(_OpNamespace|torch\._C\.\w+)' .*) has no attribute"
    r"|No module named 'torch\.|cannot import name .* from 'torch\b"
    r"|not yet supported for torch\.compile|Dynamo is not supported"
)
_ABSTRACT_IN_TORCH = ("_forward_unimplemented", "forward", "backward", "__getitem__", "__iter__")


def is_out_of_memory(error: BaseException) -> bool:
    return _exhausted(error) in ("host", "device")


def summarise(error: BaseException) -> str:
    text = str(error).strip()
    return f"{type(error).__name__}: {_shorten(text)}" if text else type(error).__name__


def describe(error: BaseException, device: Device) -> Raised:
    """Call it inside the handler: the traceback keeps the failing step's tensors alive."""
    device.follow_program()
    text, summary = str(error).strip(), summarise(error)
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if origin_of(frame.filename) != "probe" and "runpy" not in frame.filename
    ]
    own = [frame for frame in frames if origin_of(frame.filename) == "user"]
    if own:
        summary += f" ({os.path.basename(own[-1].filename)}, line {own[-1].lineno})"
    lines = traceback.format_list(frames) + traceback.format_exception_only(type(error), error)
    trace = "".join(lines)[-_TRACEBACK_CHARACTERS:]
    resource = _exhausted(error)
    exhaustion = _exhaustion(resource, text, device) if resource else None

    absent = None if resource else device.cannot_serve(error, summary)
    absent = absent or _absent_device(error, text, device, [frame.name for frame in frames])
    if absent:
        return Raised(absent, trace, "device", exhaustion)
    if _MISSING_API.search(text) or _is_not_in_release(error):
        return Raised(f"this release lacks what the workload uses: {summary}", trace, "api")
    if isinstance(error, ModuleNotFoundError):
        summary += "; add the package that has it with --with"
    has_other_nodes = os.environ.get("WORLD_SIZE") != os.environ.get("LOCAL_WORLD_SIZE")
    return Raised(
        summary, trace, None, exhaustion, has_other_nodes and bool(_PEER_GONE.search(text))
    )


def failed_request(error: BaseException) -> DeniedRequest:
    text = str(error)
    request = _REQUEST.search(text) or _HOST_REQUEST.search(text)
    size = parse_bytes(request.group(1).replace("bytes", "B")) if request else None
    return request_at(size, reversed(list(traceback.walk_tb(error.__traceback__))))


def request_at(size: int | None, innermost_first: Iterable[tuple[FrameType, int]]) -> DeniedRequest:
    places = ((frame.f_code.co_filename, line) for frame, line in innermost_first)
    file, line = next((place for place in places if origin_of(place[0]) == "user"), (None, None))
    return DeniedRequest(size, file, line)


def _is_not_in_release(error: BaseException) -> bool:
    """Whether torch, or a scenario's `setup`, says so. An abstract method is the user's to fill."""
    if not isinstance(error, NotImplementedError) or not str(error):
        return False
    *callers, last = _entries(error.__traceback__)
    code, module = last.tb_frame.f_code, str(last.tb_frame.f_globals.get("__name__"))
    # A function that `setup` calls may be abstract, so it counts only with the documented words.
    raisers = [*callers, last] if str(error).startswith("needs ") else [last]
    names = {entry.tb_frame.f_code.co_name for entry in raisers}
    if module == "__scenario__" and names & {"setup", "<module>"}:
        return True
    if dis.opname[code.co_code[last.tb_lasti]] != "RAISE_VARARGS":
        return True  # it came out of native code
    return module.partition(".")[0] == "torch" and code.co_name not in _ABSTRACT_IN_TORCH


def _entries(entry: TracebackType | None) -> Iterator[TracebackType]:
    while entry:
        yield entry
        entry = entry.tb_next


def _exhausted(error: BaseException) -> Resource | None:
    if isinstance(error, DeviceAbsent):  # a virtual Mac calls its refusal "out of memory"
        return None
    text = str(error)
    if _DEVICE_FULL.search(text):
        return "device"
    if getattr(error, "errno", None) == errno.EMFILE or "Too many open files" in text:
        return "descriptors"
    is_host = isinstance(error, MemoryError) or _HOST_FULL.search(text) or _SHARED_FULL.search(text)
    return "host" if is_host else None


def _exhaustion(resource: Resource, text: str, device: Device) -> Exhaustion:
    what = "descriptors" if resource == "descriptors" else f"memory on the {resource}"
    what = "shared memory" if _SHARED_FULL.search(text) else what
    request = _REQUEST.search(text)
    free = device.free_bytes() if resource == "device" else None
    if not request or free is None:
        return Exhaustion(resource, f"ran out of {what}")
    message = f"ran out of {what} asking for {request.group(1)}"
    shortfall = parse_bytes(request.group(1)) - free
    return Exhaustion(resource, message, device.read_stranded()["stranded"], shortfall)


def _absent_device(
    error: BaseException, text: str, device: Device, functions: list[str]
) -> str | None:
    """Why this release or machine cannot run the workload, if that is the cause."""
    if isinstance(error, DeviceAbsent):
        return text
    match = _ABSENT_DEVICE.search(text)
    named = next(filter(None, match.groups())).lower() if match else None
    if named in ("nvidia", "hip", "nccl") or (named is None and "_lazy_init" in functions):
        named = "cuda"
    if named and named != device.torch_name:
        way_out = {
            "cuda": "pass --device nullcuda, which needs no GPU, or --device cuda on a GPU",
            "mps": "pass --device mps on a Mac",
        }.get(named, "torchleak has no counters for it")
        return f"the workload uses {named}, which this run does not have; {way_out}"
    if match and named == "cuda" and "_lazy_init" in functions:
        return f"cuda is absent: {_shorten(text)}"
    if isinstance(error, ModuleNotFoundError) and error.name == "torch":
        return "this interpreter has no torch; pass --torch VERSION, or another --python"
    return None


def _shorten(text: str) -> str:
    line = " ".join(text[: 4 * _MESSAGE_CHARACTERS].split())
    return line if len(line) <= _MESSAGE_CHARACTERS else line[:_MESSAGE_CHARACTERS] + "..."


def is_the_programs(error: BaseException) -> bool:
    """Its signal handler raised it, while the probe happened to be running."""
    handlers = {getattr(signal.getsignal(n), "__code__", None) for n in signal.valid_signals()}
    codes = (entry.tb_frame.f_code for entry in _entries(error.__traceback__))
    return any(code in handlers or origin_of(code.co_filename) == "user" for code in codes)


def remove_probe_frames(error: BaseException) -> None:
    """So that a traceback reads as it would have unwatched."""
    errors = [error]
    for each in errors:
        trace = None
        for entry in reversed(list(_entries(each.__traceback__))):
            if origin_of(entry.tb_frame.f_code.co_filename) != "probe":
                trace = TracebackType(trace, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
        each.__traceback__ = trace
        causes = filter(None, (each.__cause__, each.__context__))
        errors += [cause for cause in causes if not any(cause is known for known in errors)]
