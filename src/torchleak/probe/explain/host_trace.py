"""Live host memory per stack, from a memray capture."""

from __future__ import annotations

import importlib
import os
import re
import sys
import threading
import time
from typing import Any

import torch

from torchleak.probe.channel import Channel
from torchleak.probe.explain.inspector import MarkedInspector, is_probes_own, python_frames
from torchleak.probe.objects import malloc_bytes
from torchleak.probe.observers import Setting
from torchleak.probe.origin import register_libraries
from torchleak.protocol.findings import AllocationTrace, Frame, LiveStack
from torchleak.protocol.inspections import MemrayLocation, MemrayWanted
from torchleak.protocol.messages import Failed, Progress

# memray knows what is live only at its own timed snapshots. So the workload stands still for a few
# of them at each mark, holding a block whose size tells which mark it is.
_SNAPSHOT_MILLISECONDS = 20
_PAUSE_SECONDS = 0.12
# A mark is a block of an unlikely size. Its stack cannot tell: memray sees no frames inside a trace
# function, which is where a loop's steps end.
_MARKER_BYTES = 770_003

# Symbols are slow to look up, so only the stacks that grew most get native frames.
_STACKS_WITH_NATIVE_FRAMES = 200
_INTERPRETER = re.compile(r"_?PyEval_EvalFrame")
_PLUMBING = re.compile(
    r"<unknown>|memray::|std::|__gnu_cxx::|c10::impl::|c10::Dispatcher|c10::KernelFunction"
    r"|c10::callUnboxed|at::_ops::|pybind11::|_?Py\w*(Call|Vectorcall)|(cfunction|method)_\w*call"
    r"|Py[A-Z]|_Py|slot_|binary_i?op|trace_call_function|_?object_|do_call_core|call_function"
    r"|vectorcall|.*(TypeError_to_NotImplemented|wrapper_\w+)"
)
_BRACKETS = re.compile(r"<[^<>]*>|\([^()]*\)|\[[^\[\]]*\]|\{[^{}]*\}")


class MemrayMissing(Exception):
    """The message says why."""


class MemrayCapture:
    def __init__(self, channel: Channel, *, only_totals: bool = False) -> None:
        """`only_totals` keeps the file small however long it runs, and has no native frames."""
        self.memray = memray = _import_memray(channel)
        self._path = os.path.join(channel.folder, f"capture-{os.getpid()}")
        destination = memray.FileDestination(self._path, overwrite=True, compress_on_exit=False)
        options = (
            {"file_format": memray.FileFormat.AGGREGATED_ALLOCATIONS}
            if only_totals
            else {"native_traces": True, "memory_interval_ms": _SNAPSHOT_MILLISECONDS}
        )
        self._tracker = memray.Tracker(destination=destination, **options)

    def start(self) -> None:
        # On the thread that starts it, memray hides as many outer frames as were there at the
        # start. Here those would be the user's.
        starter = threading.Thread(target=self._tracker.__enter__)
        starter.start()
        starter.join()

    def stop(self) -> Any:
        self._tracker.__exit__(None, None, None)
        return self.memray.FileReader(self._path, max_memory_records=sys.maxsize >> 32)

    def is_mapping(self, record: Any) -> bool:
        return bool(record.allocator == self.memray.AllocatorType.MMAP)

    def live_stacks(self, *, with_mappings: bool) -> list[LiveStack]:
        """Ends the capture."""
        return [
            LiveStack("mapped" if mapped else "heap", python_frames(stack), [record.size])
            for record in self.stop().get_leaked_allocation_records(merge_threads=True)
            for mapped, stack in [(self.is_mapping(record), record.stack_trace())]
            if (with_mappings or not mapped) and not is_probes_own(stack)
        ]


def _import_memray(channel: Channel) -> Any:
    found = channel.ask(MemrayWanted(sys.executable))
    assert isinstance(found, MemrayLocation)
    if found.why_not:
        raise MemrayMissing(found.why_not)
    register_libraries(*found.folders)
    # Only for the import: a framework that finds memray's dependencies would use them.
    search_path, modules = list(sys.path), set(sys.modules)
    sys.path += found.folders
    try:
        return importlib.import_module("memray")
    except ImportError as error:
        raise MemrayMissing(f"memray cannot be imported ({error})") from None
    finally:
        sys.path[:] = search_path
        for name in set(sys.modules) - modules:
            file = getattr(sys.modules[name], "__file__", None) or ""
            if file.startswith(found.folders) and not name.startswith("memray"):
                del sys.modules[name]


class HostTracer(MarkedInspector):
    def __init__(self, setting: Setting) -> None:
        super().__init__(setting)
        try:
            self._capture = MemrayCapture(self.channel)
        except MemrayMissing as why:
            self.channel.close(Failed(str(why)))
        keep_backward_on_this_thread()

    def begin(self) -> None:
        self._capture.start()

    def mark(self) -> None:
        marker = bytes(_MARKER_BYTES + len(self.marks) - 1)
        time.sleep(_PAUSE_SECONDS)
        del marker

    def report(self) -> AllocationTrace:
        records = list(self._capture.stop().get_temporal_allocation_records(merge_threads=True))
        self.channel.send(Progress())
        snapshots = self._marked_snapshots(records)
        moved = [(self._live(record, list(snapshots.values())), record) for record in records]
        moved = [(live, record) for live, record in moved if len(set(live)) > 1]
        moved.sort(key=lambda pair: pair[0][0] - pair[0][-1])
        stacks: dict[object, LiveStack] = {}
        for rank, (live, record) in enumerate(moved):
            python = record.stack_trace()
            if is_probes_own(python):
                continue
            native = _native_frames(record) if rank < _STACKS_WITH_NATIVE_FRAMES else []
            counter = "mapped" if self._capture.is_mapping(record) else "heap"
            key = (counter, *python, *(frame.function for frame in native))
            if key in stacks:
                stacks[key].live[:] = [a + b for a, b in zip(stacks[key].live, live)]
            else:
                stacks[key] = LiveStack(counter, (*python_frames(python), *native[::-1]), live)
        return AllocationTrace(list(snapshots), list(stacks.values()))

    def _marked_snapshots(self, records: list[Any]) -> dict[int, int]:
        """Step -> memray's snapshot. A mark that no snapshot fell on is left out."""
        snapshots = {}
        for record in records:
            for interval in record.intervals:
                number = interval.n_bytes - _MARKER_BYTES - sys.getsizeof(b"")
                if 0 <= number < len(self.marks):
                    snapshots[self.marks[number]] = interval.allocated_before_snapshot
        return dict(sorted(snapshots.items()))

    def _live(self, record: Any, snapshots: list[int]) -> list[int]:
        live = [0] * len(snapshots)
        for interval in record.intervals:
            born, freed = interval.allocated_before_snapshot, interval.deallocated_before_snapshot
            for index, snapshot in enumerate(snapshots):
                if born <= snapshot and (freed is None or snapshot < freed):
                    live[index] += self._footprint(record, interval)
        return live

    def _footprint(self, record: Any, interval: Any) -> int:
        """With headers and rounding, as the counters see it. They can double a small block."""
        count = max(1, interval.n_allocations)
        size = interval.n_bytes // count
        if self._capture.is_mapping(record):
            return int(count * (size + -size % os.sysconf("SC_PAGESIZE")))
        return int(count * malloc_bytes(size))


def keep_backward_on_this_thread() -> None:
    """A device's backward pass has a thread of its own, whose stack has no line of the user's."""
    if hasattr(torch.autograd, "set_multithreading_enabled"):
        torch.autograd.set_multithreading_enabled(False).__enter__()


def _native_frames(record: Any) -> list[Frame]:
    """Those below the innermost Python frame, without the dispatcher's layers."""
    frames: list[Frame] = []
    for symbol, file, line in record.native_stack_trace():
        if _INTERPRETER.match(symbol):
            break
        name = plain_name(symbol)
        if name and not _PLUMBING.match(name) and not (frames and frames[-1].function == name):
            known = file if file != "<unknown>" else ""
            frames.append(Frame(name, known, line, "native"))
    return frames


def plain_name(symbol: str) -> str:
    """A C++ function's name without its return type, template arguments and parameters."""
    name = symbol.replace("(anonymous namespace)::", "")
    count = 1
    while count:
        name, count = _BRACKETS.subn("", name)
    name = name.replace(" const", "").partition("::::")[0].replace("operator ", "operator_")
    words = name.split()
    return (
        "" if not words or words[-1] == "operator" else words[-1].replace("operator_", "operator ")
    )
