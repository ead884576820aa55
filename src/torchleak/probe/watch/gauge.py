"""Reads the counters as they stand: nothing is collected, emptied, waited for or started."""

from __future__ import annotations

import contextlib
import os
import sys
from typing import Any

from torchleak.probe.devices import Device, open_device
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
        if not self.device.can_be_read():
            return None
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
        if self._device_name == "mps" or self._gpus_in_use():
            self.device = open_device(self._device_name, tried=True)

    def _room(self) -> dict[str, int]:
        """What tensors can still take on the fullest GPU, and how much of it a step has needed."""
        cuda, gpus = self._cuda(), self._gpus_in_use()
        if not gpus or not hasattr(cuda, "mem_get_info"):
            return {}
        room, gpu = min(
            (
                cuda.mem_get_info(gpu)[0] + cuda.memory_reserved(gpu) - cuda.memory_allocated(gpu),
                gpu,
            )
            for gpu in gpus
        )
        others = sum(cuda.memory_allocated(other) for other in gpus if other != gpu)
        statistics = cuda.memory_stats_as_nested_dict(gpu)
        return {
            "device_room": room,
            "device_peak": statistics["allocated_bytes"]["all"]["peak"] + others,
            "device_split": statistics["inactive_split_bytes"]["all"]["current"],
        }

    def _cuda(self) -> Any:
        cuda = sys.modules.get("torch.cuda") if self._device_name.endswith("cuda") else None
        return cuda if cuda and cuda.is_initialized() else None

    def _gpus_in_use(self) -> list[int]:
        cuda = self._cuda()
        return [
            gpu for gpu in range(cuda.device_count() if cuda else 0) if cuda.memory_reserved(gpu)
        ]
