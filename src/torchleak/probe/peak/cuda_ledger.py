"""Blocks from the CUDA allocator's own history, which changes nothing in how the program runs."""

from __future__ import annotations

import contextlib
import linecache
import re
import sys
import threading
from collections import deque
from typing import Any, Callable

import torch

from torchleak.probe.objects import (
    collector_paused,
)
from torchleak.probe.peak.ledger import (
    TORCH,
    Block,
    Context,
    Denial,
    Label,
    Ledger,
    Pinned,
    calls_from,
    site_of,
)
from torchleak.protocol.peak import FindPeak

_MOST_ENTRIES = 2_000_000
_STEPS_IN_A_SNAPSHOT = 3
_MOST_PINNED = 5
# The allocator's history names no operator, only the line that called it.
_INNER_FRAMES = 2  # the innermost may be the probe's
_CALLS_CUDNN = re.compile(r"\bconv(_transpose)?[123]d\(|\bconvolution\(|_VF\.(lstm|gru|rnn)")


class CudaLedger(Ledger):
    """The history is read between steps. Until then, what hooks say waits with its time."""

    device_type = "cuda"

    def __init__(self, task: FindPeak) -> None:
        super().__init__()
        self._task = task
        self.on_denial: Callable[[], None] = lambda: None
        self.has_expandable_segments = False
        self._record = getattr(torch.cuda.memory, "_record_memory_history", None)
        self._is_recording = False
        self._index: int | None = None
        self._limited: set[int] = set()
        self._offset = self._peak = self._reserved = 0
        self._waiting: deque[tuple[int, Context | list[Label]]] = deque()
        self._context_then = Context()
        self._lines: set[tuple[str, int]] = set()
        self._traces: deque[list[Any]] = deque(maxlen=_STEPS_IN_A_SNAPSHOT)
        self._reading = threading.RLock()
        # Not now: the program may have to choose its GPU, or to fork, first.
        torch.cuda._lazy_call(self._begin)

    def now(self) -> int:
        stats = self._stats()
        counts = stats["allocation"]["all"] if stats else {"allocated": 0, "freed": 0}
        return int(counts["allocated"] + counts["freed"]) + self._offset

    def enter(self, context: Context) -> None:
        super().enter(context)
        self._waiting.append((self.now(), context))

    def peak_bytes(self) -> int:
        self._note_peaks()
        return self._peak

    def reserved_bytes(self) -> int:
        self._note_peaks()
        return self._reserved

    def device_size(self) -> int | None:
        return (
            None
            if self._index is None
            else int(torch.cuda.get_device_properties(self._index).total_memory)
        )

    def other_devices(self) -> int:
        return max(0, len(self._in_use()) - 1)

    def catch_up(self) -> None:
        for index in self._in_use() if self._task.limit else ():
            self._limit(index)
        if self._is_recording and self.now() != self.clock:
            self._read_history()
        self._hear_until(sys.maxsize)

    def _begin(self) -> None:
        if torch.cuda.device_count() == 1:
            self._limit(0)
        self._survive("_cuda_resetPeakMemoryStats")
        self._survive("_cuda_resetAccumulatedMemoryStats")
        if TORCH >= (2, 1) and torch.cuda.get_allocator_backend() == "native":
            self._restart_history()
            self._is_recording = True
            torch._C._cuda_attach_out_of_memory_observer(self._denied)
            # The program's own call would clear the history, or end it.
            torch.cuda.memory._record_memory_history = lambda *args, **kwargs: None
            if torch.cuda.is_initialized():
                self._offset -= self.now()

    def _limit(self, index: int) -> None:
        """It selects that GPU and makes a context there, so of several only one in use is told."""
        if self._task.limit and index not in self._limited:
            self._limited.add(index)
            total = torch.cuda.get_device_properties(index).total_memory
            current = torch._C._cuda_getDevice()
            with torch.cuda.device(index) if index != current else contextlib.nullcontext():
                torch._C._cuda_setMemoryFraction(min(1.0, self._task.limit / total), index)

    def _survive(self, name: str) -> None:
        """The program may reset the counters that are read here."""
        original = getattr(torch._C, name)

        def reset(*args: Any) -> None:
            self._note_peaks()
            before = self.now()
            original(*args)
            self._offset += before - self.now()

        setattr(torch._C, name, reset)

    def _note_peaks(self) -> None:
        stats = self._stats()
        if stats:
            self._peak = max(self._peak, stats["allocated_bytes"]["all"]["peak"])
            self._reserved = max(self._reserved, stats["reserved_bytes"]["all"]["peak"])

    def _in_use(self) -> list[int]:
        count = torch.cuda.device_count() if torch.cuda.is_initialized() else 0
        return [index for index in range(count) if torch.cuda.max_memory_reserved(index)]

    def _stats(self) -> Any:
        if self._index is None:
            self._index = next(iter(self._in_use()), None)
        if self._index is None:
            return None
        self._limit(self._index)
        return torch._C._cuda_memoryStats(self._index)

    def _apply(self, labels: list[Label]) -> None:
        self._waiting.append((self.now(), labels))

    def _hear_until(self, time: int) -> None:
        while self._waiting and self._waiting[0][0] <= time:
            said = self._waiting.popleft()[1]
            if isinstance(said, Context):
                self._context_then = said
            else:
                super()._apply(said)

    def _restart_history(self) -> None:
        assert self._record is not None
        self._record(None)
        self._record("all", context="alloc", stacks="python", max_entries=_MOST_ENTRIES)

    def _denied(self, index: int, size: int, *_: int) -> None:
        """The allocator calls it before it raises, while all that filled the device is alive."""
        if self._index is None:  # the very first request
            self._index = index
        if index == self._index:
            self.on_denial()
            site = site_of(calls_from(sys._getframe()), self.context.site)
            request = Block(size, self.now(), site, self.context)
            allocated, reserved = (
                torch.cuda.memory_allocated(index),
                torch.cuda.memory_reserved(index),
            )
            free = min(
                torch.cuda.mem_get_info(index)[0], (self._task.limit or sys.maxsize) - reserved
            )
            self.denial = Denial(request, allocated, reserved, free)
            self._read_history(is_denial=True)

    def _read_history(self, *, is_denial: bool = False) -> None:
        with self._reading:
            with collector_paused():  # what it freed between these calls would be in no history
                snapshot = torch.cuda.memory._snapshot()
                self._restart_history()
                now = self.now()
            top, trace = self.top, snapshot["device_traces"][self._index]
            self._replay(trace)
            if self.clock != now:
                self.doubts.add("events_lost")
                self.clock = now
            if is_denial or not self.denial:
                self._find_pinned(snapshot["segments"], replace=is_denial)
            if self._task.snapshot:
                self._traces.append(trace)
                if is_denial or (self.top is not top and not self.denial):
                    snapshot["device_traces"][self._index] = [e for t in self._traces for e in t]
                    self.snapshot = snapshot

    def _replay(self, trace: list[dict[str, Any]]) -> None:
        lines: set[tuple[str, int]] = set()
        for entry in trace:
            action = entry["action"]
            if action == "alloc":
                self._hear_until(self.clock)
                frames, context = entry.get("frames") or (), self._context_then
                calls = ((frame["name"], frame["filename"], frame["line"]) for frame in frames)
                self._allocate(entry["addr"], entry["size"], site_of(calls, context.site), context)
                lines.update((frame["filename"], frame["line"]) for frame in frames[:_INNER_FRAMES])
            elif action == "free_requested":
                self._hear_until(self.clock)
                self._free(entry["addr"])
        self._hear_until(self.clock)
        if self._task.device == "nullcuda":
            if any(_CALLS_CUDNN.search(linecache.getline(*line)) for line in lines - self._lines):
                self.doubts.add("cudnn")
            self._lines |= lines

    def _find_pinned(self, segments: list[dict[str, Any]], *, replace: bool) -> None:
        """Keeps those of the moment that had the worst one."""
        found = []
        for segment in segments:
            self.has_expandable_segments |= bool(segment.get("is_expandable"))
            size, allocated = segment["total_size"], segment["allocated_size"]
            if segment["device"] == self._index and 0 < allocated < size:
                address, blocks = segment["address"], []
                for block in segment["blocks"]:
                    if address in self.live:
                        blocks.append(self.live[address])
                    address += block["size"]
                if blocks and not segment.get("is_expandable"):
                    found.append(Pinned(size, allocated, max(blocks, key=lambda b: b.size)))
        found.sort(key=_stranded, reverse=True)
        if replace or sum(map(_stranded, found[:1])) > sum(map(_stranded, self.pinned[:1])):
            self.pinned = found[:_MOST_PINNED]


def _stranded(segment: Pinned) -> int:
    return segment.size - segment.allocated
