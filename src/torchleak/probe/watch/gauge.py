"""Reads the counters as they stand: nothing is collected, emptied, waited for or started."""

from __future__ import annotations

import contextlib
import os
import sys
from typing import Any

from torchleak.probe import allocator, captures
from torchleak.probe.devices import Device, DeviceAbsent, open_device
from torchleak.probe.gpu_use import gpu_use
from torchleak.probe.host import Host, open_host
from torchleak.probe.processes import has_children
from torchleak.protocol.jobs import APART_FILE

# Python's small objects lie in pools that malloc does not count. This is a float's share.
_BYTES_PER_POOLED_OBJECT = 32


class Gauge:
    def __init__(self, device: str, folder: str) -> None:
        self._device_name, self._apart_file = device, os.path.join(folder, APART_FILE)
        self.host = open_host()
        self.host.follow_resident()
        self.device = Device()

    def read(self) -> dict[str, int] | None:
        """None while a CUDA graph is being captured."""
        self.find_device()
        if reason := self.device.why_unmeasured():
            raise DeviceAbsent(reason)
        with captures.held_off() as is_safe:
            return self._read() if is_safe and self.device.can_be_read() else None

    def _read(self) -> dict[str, int]:
        if has_children():
            with contextlib.suppress(OSError), open(self._apart_file, "rb") as apart:
                self.host.measured_apart = set(map(int, apart.read().split()))
        values = Host.read(self.host)  # the subclass would first fill malloc's thread cache
        if "heap" in values:
            values["heap"] += values.get("python_objects", 0) * _BYTES_PER_POOLED_OBJECT
        return {**values, "host_peak": self.host.peak(), **self.device.read(), **self._room()}

    def find_device(self) -> None:
        """A GPU is asked nothing until the program has memory on it."""
        if self.device.caches:
            return
        if self._device_name == "auto":
            self._device_name = gpu_use.find() or "auto"
        cuda = self._cuda()
        is_on_cuda = cuda and (allocator.why_uncounted(cuda) or allocator.gpus_with_memory(cuda))
        if self._device_name == "mps" or is_on_cuda:
            self.device = open_device(self._device_name, tried=True)

    def _room(self) -> dict[str, int]:
        """What tensors can still take on the fullest GPU, and how much of it a step has needed."""
        cuda = self._cuda()
        statistics = allocator.gpus_with_memory(cuda) if hasattr(cuda, "mem_get_info") else {}
        if not statistics:
            return {}

        def figure(gpu: int, kind: str, moment: str = "current") -> int:
            return int(statistics[gpu][f"{kind}_bytes"]["all"][moment])

        room, gpu = min(
            (cuda.mem_get_info(gpu)[0] + figure(gpu, "reserved") - figure(gpu, "allocated"), gpu)
            for gpu in allocator.without_strays(statistics)
        )
        others = sum(figure(other, "allocated") for other in statistics if other != gpu)
        return {
            "device_room": room,
            "device_peak": figure(gpu, "allocated", "peak") + others,
            "device_split": figure(gpu, "inactive_split"),
        }

    def _cuda(self) -> Any:
        return sys.modules.get("torch.cuda") if self._device_name.endswith("cuda") else None
