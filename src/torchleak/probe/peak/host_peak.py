"""The most of the host's memory that a process and its workers hold."""

from __future__ import annotations

import os
import time

import torch

from torchleak.probe.host import peak_resident
from torchleak.probe.nullcuda.runtime import runtime
from torchleak.probe.processes import descendants, has_children
from torchleak.probe.resident import kernel_figures

_SECONDS_BETWEEN_WALKS = 1.0
_PAUSE_PER_SECOND_OF_WALKING = 20


class HostPeak:
    """Without mapped files, which the kernel can drop. Only Linux tells those, and the workers."""

    def __init__(self) -> None:
        self.own = self._workers = 0
        self._next_walk = 0.0
        self.at_import = self.read()

    def read(self) -> int:
        highest, in_files = kernel_figures("/proc/self/status", b"VmHWM", b"RssFile")
        self.own = max(self.own, highest - in_files if highest else peak_resident())
        if highest and (began := time.monotonic()) >= self._next_walk and has_children():
            files = (f"/proc/{pid}/smaps_rollup" for pid in descendants(os.getpid()))
            private = sum(kernel_figures(file, b"Private_Dirty")[0] for file in files)
            self._workers = max(self._workers, private)
            pause = _PAUSE_PER_SECOND_OF_WALKING * (time.monotonic() - began)
            self._next_walk = began + max(_SECONDS_BETWEEN_WALKS, pause)
        return self.own + self._workers


def most_pinned_bytes(device: str) -> int | None:
    """As the allocator has rounded it. A real GPU tells from torch 2.7, under changing keys."""
    if device == "nullcuda":
        return int(runtime().nullcuda_most_pinned_bytes())
    if device != "cuda" or not hasattr(torch.cuda, "host_memory_stats_as_nested_dict"):
        return None
    statistics = torch.cuda.host_memory_stats_as_nested_dict()
    owned = statistics.get("reserved_bytes") or statistics.get("allocated_bytes", {})
    return int(owned.get("peak", 0))
