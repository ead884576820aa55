"""A process's memory on NVIDIA's GPUs, as `nvidia-smi` shows it. Others may share a GPU."""

from __future__ import annotations

import ctypes
import os
from typing import Any

_MOST_PROCESSES = 256
_NOT_AVAILABLE = 2**64 - 1


class _Process(ctypes.Structure):
    """nvmlProcessInfo_v2_t"""

    _fields_ = (
        ("pid", ctypes.c_uint),
        ("used", ctypes.c_ulonglong),
        ("instances", ctypes.c_uint * 2),
    )


class Nvml:
    def __init__(self, library: str = "libnvidia-ml.so.1") -> None:
        self._gpus: list[ctypes.c_void_p] = []
        self._table = (_Process * _MOST_PROCESSES)()
        self._pid: int | None = None
        try:
            nvml: Any = ctypes.CDLL(library)
            self._list = nvml.nvmlDeviceGetComputeRunningProcesses_v2
        except (OSError, AttributeError):
            return
        self._nvml = nvml
        if nvml.nvmlInit_v2() == 0:
            for gpu in _handles(nvml.nvmlDeviceGetCount_v2, nvml.nvmlDeviceGetHandleByIndex_v2):
                self._gpus += _instances(nvml, gpu) or [gpu]

    def own_bytes(self, at_least: int = 0) -> int | None:
        """Call it once the process has memory on a GPU. None where the driver does not tell.

        `at_least` is what the process is known to hold.
        """
        listed, has_seen_all = self.processes()
        used = {pid: sum(by_gpu.values()) for pid, by_gpu in listed.items()}
        if self._pid is None:
            # In a container the driver gives the host's ids, so only a lone process is known.
            is_alone = has_seen_all and len(used) == 1 and sum(used.values()) >= at_least
            self._pid = next(iter(used)) if is_alone else os.getpid()
        return used.get(self._pid)

    def processes(self) -> tuple[dict[int, dict[int, int]], bool]:
        """The bytes of each process on each GPU, and whether the driver told of them all."""
        used: dict[int, dict[int, int]] = {}
        has_seen_all = True
        for index, gpu in enumerate(self._gpus):
            count = ctypes.c_uint(_MOST_PROCESSES)
            is_listed = self._list(gpu, ctypes.byref(count), self._table) == 0
            has_seen_all &= is_listed
            for process in self._table[: count.value] if is_listed else ():
                if process.used == _NOT_AVAILABLE:
                    has_seen_all = False
                else:
                    by_gpu = used.setdefault(process.pid, {})
                    by_gpu[index] = by_gpu.get(index, 0) + process.used
        return used, has_seen_all

    def free_bytes(self, index: int) -> int | None:
        memory = (ctypes.c_ulonglong * 3)()  # nvmlMemory_t: total, free and used
        is_told = self._nvml.nvmlDeviceGetMemoryInfo(self._gpus[index], memory) == 0
        return int(memory[1]) if is_told else None


def _instances(nvml: Any, gpu: ctypes.c_void_p) -> list[ctypes.c_void_p]:
    """Under MIG a GPU lists its processes only for the privileged, and its instances for anyone."""
    if not hasattr(nvml, "nvmlDeviceGetMigDeviceHandleByIndex"):
        return []
    return _handles(
        nvml.nvmlDeviceGetMaxMigDeviceCount, nvml.nvmlDeviceGetMigDeviceHandleByIndex, gpu
    )


def _handles(get_count: Any, get_handle: Any, *parent: ctypes.c_void_p) -> list[ctypes.c_void_p]:
    """Of those that this process may use."""
    count, handles = ctypes.c_uint(), []
    for index in range(count.value if get_count(*parent, ctypes.byref(count)) == 0 else 0):
        handle = ctypes.c_void_p()
        if get_handle(*parent, index, ctypes.byref(handle)) == 0:
            handles.append(handle)
    return handles
