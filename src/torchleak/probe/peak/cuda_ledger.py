"""Blocks from the CUDA allocator's own history, which changes nothing in how the program runs."""

from __future__ import annotations

import contextlib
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
    site_in,
)
from torchleak.probe.peak.purposes import purpose_by_stack
from torchleak.protocol.peak import FindPeak

_MOST_ENTRIES = 2_000_000
_STEPS_IN_A_SNAPSHOT = 3
_MOST_PINNED = 5


class GpuLedger(Ledger):
    """One GPU. Its history is read between steps. Until then, labels and phases queue."""

    device_type = "cuda"

    def __init__(self, index: int) -> None:
        super().__init__()
        self.index, self.offset, self.reserved = index, 0, 0
        self._waiting: deque[tuple[int, Context | list[TensorLabel]]] = deque()
        self._context_then = Context()

    def now(self) -> int:
        counts = internals.cuda_statistics(self.index)["allocation"]["all"]
        return int(counts["allocated"] + counts["freed"]) + self.offset

    def enter(self, context: Context) -> None:
        super().enter(context)
        self._waiting.append((self.now(), context))

    def note_totals(self) -> None:
        statistics = internals.cuda_statistics(self.index)
        self.peak = max(self.peak, statistics["allocated_bytes"]["all"]["peak"])
        self.reserved = max(self.reserved or 0, statistics["reserved_bytes"]["all"]["peak"])
        self.device_size = torch.cuda.get_device_properties(self.index).total_memory

    def apply(self, labels: list[TensorLabel]) -> None:
        self._waiting.append((self.now(), labels))

    def apply_queue_until(self, time: int) -> None:
        while self._waiting and self._waiting[0][0] <= time:
            said = self._waiting.popleft()[1]
            if isinstance(said, Context):
                self._context_then = said
            else:
                super().apply(said)

    def replay(self, trace: list[dict[str, Any]], now: int) -> None:
        for entry in trace:
            action = entry["action"]
            if action == "alloc":
                self.apply_queue_until(self.clock)
                frames, context = entry.get("frames") or (), self._context_then
                calls = [(frame["name"], frame["filename"], frame["line"]) for frame in frames]
                self._allocate(entry["addr"], entry["size"], site_in(context, calls), context)
                self.blocks[-1].purpose = purpose_by_stack(calls)
            elif action == "free_requested":
                self.apply_queue_until(self.clock)
                self._free(entry["addr"])
        self.apply_queue_until(self.clock)
        if self.clock != now:
            self.doubts.add("events_lost")
            self.clock = now

    def find_pinned(self, segments: list[dict[str, Any]], *, replace: bool) -> None:
        """Keeps the part-used segments of the moment at which one of them stranded most."""
        found = []
        for segment in segments:
            self.has_expandable_segments |= bool(segment.get("is_expandable"))
            size, allocated = segment["total_size"], segment["allocated_size"]
            if segment["device"] == self.index and 0 < allocated < size:
                sizes = (block["size"] for block in segment["blocks"][:-1])
                starts = accumulate(sizes, initial=segment["address"])
                blocks = [self.live[start] for start in starts if start in self.live]
                if blocks and not segment.get("is_expandable"):
                    found.append((size - allocated, max(blocks, key=lambda b: b.size), size))
        found.sort(key=lambda pinned: -pinned[0])
        if replace or (found and not (self.pinned and self.pinned[0][0] >= found[0][0])):
            self.pinned = found[:_MOST_PINNED]


class CudaLedger(Ledger):
    """Passes what the program does on to a ledger for each GPU in use."""

    device_type = "cuda"

    def __init__(self, task: FindPeak) -> None:
        super().__init__()
        self._task = task
        self.on_denial: Callable[[], None] = lambda: None
        self._record = internals.record_memory_history.get()
        self._is_recording = False
        self._gpus: dict[int, GpuLedger] = {}
        self._limited: set[int] = set()
        self._traces: deque[list[list[Any]]] = deque(maxlen=_STEPS_IN_A_SNAPSHOT)
        self._reading = threading.RLock()
        self.reserved = 0
        # Not now: the program may have to choose its GPU, or to fork, first.
        internals.when_cuda_starts(self._begin)

    def parts(self) -> list[Ledger]:
        return [*self._gpus.values()] or [self]

    def now(self) -> int:
        return sum(gpu.now() for gpu in self._known())

    def enter(self, context: Context) -> None:
        for gpu in self._known():
            gpu.enter(context)
        super().enter(context)

    def mark(self, name: str) -> None:
        for gpu in self._known():
            gpu.mark(name)
        self.marks[name].append(0)  # for a GPU that comes into use later

    def catch_up(self) -> None:
        self._find_gpus()
        if self._is_recording and self.now() != self.clock:
            self._read_history()
        for gpu in self._known():
            gpu.apply_queue_until(sys.maxsize)
            gpu.note_totals()

    def apply(self, labels: list[TensorLabel]) -> None:
        for index in {label.device for label in labels if label.address}:
            self._gpu(index).apply([label for label in labels if label.device == index])

    def _known(self) -> list[GpuLedger]:
        if not self._gpus:
            self._find_gpus()
        return [*self._gpus.values()]

    def _find_gpus(self) -> None:
        for index in range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0):
            if (
                index not in self._gpus
                and internals.cuda_statistics(index)["segment"]["all"]["peak"]
            ):
                self._gpu(index)

    def _gpu(self, index: int) -> GpuLedger:
        if index not in self._gpus:
            gpu = self._gpus[index] = GpuLedger(index)
            gpu.marks.update({name: list(times) for name, times in self.marks.items()})
            gpu.enter(self.context)
            self._limit(index)
        return self._gpus[index]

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
            for gpu in self._known():
                gpu.offset -= gpu.now()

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
            self._find_gpus()
            before = {gpu: gpu.now() for gpu in self._known()}
            for gpu in before:
                gpu.note_totals()
            original(*args)
            for gpu, time in before.items():
                gpu.offset += time - gpu.now()

        name.replace(reset)

    def _restart_history(self) -> None:
        self._record(None)
        self._record("all", context="alloc", stacks="python", max_entries=_MOST_ENTRIES)

    def _denied(self, index: int, size: int, *_: int) -> None:
        """The allocator calls it before it raises, while all that filled the device is alive."""
        gpu = self._gpu(index)
        self.on_denial()
        site = site_in(self.context, calls_from(sys._getframe()))
        request = Block(size, gpu.now(), site, self.context)
        allocated, reserved = torch.cuda.memory_allocated(index), torch.cuda.memory_reserved(index)
        allowed = (self._task.limit or sys.maxsize) - reserved
        free = min(torch.cuda.mem_get_info(index)[0], allowed)
        gpu.denial = DeniedRequest(request, allocated, reserved, free)
        self._read_history(denied=gpu)

    def _read_history(self, denied: GpuLedger | None = None) -> None:
        with self._reading:
            self._find_gpus()
            with collector_paused():  # what it freed between these calls would be in no history
                snapshot = internals.snapshot_with_history()
                self._restart_history()
                times = {gpu: gpu.now() for gpu in self._known()}
            top, traces = self.fullest().top, snapshot["device_traces"]
            for gpu, now in times.items():
                gpu.replay(traces[gpu.index], now)
                if gpu is denied or not gpu.denial:
                    gpu.find_pinned(snapshot["segments"], replace=gpu is denied)
            self.clock = sum(times.values())
            if self._task.snapshot:
                self._traces.append(traces)
                if denied or (self.fullest().top is not top and not self.fullest().denial):
                    joined = ([e for part in parts for e in part] for parts in zip(*self._traces))
                    self.snapshot = {**snapshot, "device_traces": list(joined)}
