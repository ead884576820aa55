"""Blocks from the CUDA allocator's own history, which changes nothing in how the program runs."""

from __future__ import annotations

import contextlib
import linecache
import re
import sys
import threading
from collections import deque
from itertools import accumulate
from typing import Any, Callable

import torch

from torchleak.probe import internals
from torchleak.probe.objects import collector_paused
from torchleak.probe.peak.ledger import (
    TORCH,
    Block,
    Context,
    DeniedRequest,
    Ledger,
    TensorLabel,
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
    """The history is read between steps. Until then, labels and phases queue with their time."""

    device_type = "cuda"

    def __init__(self, task: FindPeak) -> None:
        super().__init__()
        self._task = task
        self.on_denial: Callable[[], None] = lambda: None
        self._record = internals.record_memory_history.get()
        self._is_recording = False
        self._index: int | None = None
        self._limited: set[int] = set()
        self._offset = self.reserved = 0
        self._waiting: deque[tuple[int, Context | list[TensorLabel]]] = deque()
        self._context_then = Context()
        self._lines: set[tuple[str, int]] = set()
        self._traces: deque[list[Any]] = deque(maxlen=_STEPS_IN_A_SNAPSHOT)
        self._reading = threading.RLock()
        # Not now: the program may have to choose its GPU, or to fork, first.
        internals.when_cuda_starts(self._begin)

    def now(self) -> int:
        stats = self._stats()
        counts = stats["allocation"]["all"] if stats else {"allocated": 0, "freed": 0}
        return int(counts["allocated"] + counts["freed"]) + self._offset

    def enter(self, context: Context) -> None:
        super().enter(context)
        self._waiting.append((self.now(), context))

    def catch_up(self) -> None:
        for index in self._in_use() if self._task.limit else ():
            self._limit(index)
        if self._is_recording and self.now() != self.clock:
            self._read_history()
        self._apply_queue_until(sys.maxsize)
        self._note_totals()

    def _begin(self) -> None:
        if torch.cuda.device_count() == 1:
            self._limit(0)
        self._outlast_reset(internals.reset_peak_statistics)
        self._outlast_reset(internals.reset_total_statistics)
        if TORCH >= (2, 1) and torch.cuda.get_allocator_backend() == "native":
            self._restart_history()
            self._is_recording = True
            internals.on_out_of_memory(self._denied)
            # The program's own call would clear the history, or end it.
            internals.record_memory_history.replace(lambda *args, **kwargs: None)
            if torch.cuda.is_initialized():
                self._offset -= self.now()

    def _limit(self, index: int) -> None:
        """Setting a limit makes a context on that GPU, so it is only done for GPUs in use."""
        if self._task.limit and index not in self._limited:
            self._limited.add(index)
            total = torch.cuda.get_device_properties(index).total_memory
            current = internals.current_gpu()
            with torch.cuda.device(index) if index != current else contextlib.nullcontext():
                internals.set_memory_fraction(min(1.0, self._task.limit / total), index)

    def _outlast_reset(self, name: internals.PrivateName) -> None:
        """The program may reset the counters that are read here."""
        original = name.get()

        def reset(*args: Any) -> None:
            self._note_totals()
            before = self.now()
            original(*args)
            self._offset += before - self.now()

        name.replace(reset)

    def _note_totals(self) -> None:
        if stats := self._stats():
            self.peak = max(self.peak, stats["allocated_bytes"]["all"]["peak"])
            self.reserved = max(self.reserved or 0, stats["reserved_bytes"]["all"]["peak"])
            self.device_size = torch.cuda.get_device_properties(self._index).total_memory
            self.other_devices = max(0, len(self._in_use()) - 1)

    def _in_use(self) -> list[int]:
        count = torch.cuda.device_count() if torch.cuda.is_initialized() else 0
        return [index for index in range(count) if torch.cuda.max_memory_reserved(index)]

    def _stats(self) -> Any:
        if self._index is None:
            self._index = next(iter(self._in_use()), None)
        if self._index is None:
            return None
        self._limit(self._index)
        return internals.cuda_statistics(self._index)

    def _apply(self, labels: list[TensorLabel]) -> None:
        self._waiting.append((self.now(), labels))

    def _apply_queue_until(self, time: int) -> None:
        while self._waiting and self._waiting[0][0] <= time:
            said = self._waiting.popleft()[1]
            if isinstance(said, Context):
                self._context_then = said
            else:
                super()._apply(said)

    def _restart_history(self) -> None:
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
            allocated = torch.cuda.memory_allocated(index)
            reserved = torch.cuda.memory_reserved(index)
            allowed = (self._task.limit or sys.maxsize) - reserved
            free = min(torch.cuda.mem_get_info(index)[0], allowed)
            self.denial = DeniedRequest(request, allocated, reserved, free)
            self._read_history(is_denial=True)

    def _read_history(self, *, is_denial: bool = False) -> None:
        with self._reading:
            with collector_paused():  # what it freed between these calls would be in no history
                snapshot = internals.snapshot_with_history()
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
                self._apply_queue_until(self.clock)
                frames, context = entry.get("frames") or (), self._context_then
                calls = ((frame["name"], frame["filename"], frame["line"]) for frame in frames)
                self._allocate(entry["addr"], entry["size"], site_of(calls, context.site), context)
                lines.update((frame["filename"], frame["line"]) for frame in frames[:_INNER_FRAMES])
            elif action == "free_requested":
                self._apply_queue_until(self.clock)
                self._free(entry["addr"])
        self._apply_queue_until(self.clock)
        if self._task.device == "nullcuda":
            if any(_CALLS_CUDNN.search(linecache.getline(*line)) for line in lines - self._lines):
                self.doubts.add("cudnn")
            self._lines |= lines

    def _find_pinned(self, segments: list[dict[str, Any]], *, replace: bool) -> None:
        """Keeps the part-used segments of the moment at which one of them stranded most."""
        found = []
        for segment in segments:
            self.has_expandable_segments |= bool(segment.get("is_expandable"))
            size, allocated = segment["total_size"], segment["allocated_size"]
            if segment["device"] == self._index and 0 < allocated < size:
                sizes = (block["size"] for block in segment["blocks"][:-1])
                starts = accumulate(sizes, initial=segment["address"])
                blocks = [self.live[start] for start in starts if start in self.live]
                if blocks and not segment.get("is_expandable"):
                    found.append((size - allocated, max(blocks, key=lambda b: b.size), size))
        found.sort(key=lambda pinned: -pinned[0])
        if replace or (found and not (self.pinned and self.pinned[0][0] >= found[0][0])):
            self.pinned = found[:_MOST_PINNED]
