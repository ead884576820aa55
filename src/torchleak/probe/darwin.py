"""macOS's counters, from libproc and libmalloc. None of these calls needs root."""

from __future__ import annotations

import ctypes
import os

from torchleak.probe.host import Host
from torchleak.probe.libc import LIBC

_PROC_PIDLISTFDS, _PROC_PIDTASKINFO = 1, 4
_PROC_PIDLISTFD_SIZE = 8
_RUSAGE_INFO_V4 = 4


class _MallocStatistics(ctypes.Structure):
    """malloc_statistics_t of <malloc/malloc.h>."""

    _fields_ = (
        ("blocks_in_use", ctypes.c_uint),
        ("size_in_use", ctypes.c_size_t),
        ("max_size_in_use", ctypes.c_size_t),
        ("size_allocated", ctypes.c_size_t),
    )


class _ResourceUsage(ctypes.Structure):
    """rusage_info_v4 of <sys/resource.h>."""

    _fields_ = (
        ("uuid", ctypes.c_uint8 * 16),
        ("times_wakeups_and_sizes", ctypes.c_uint64 * 7),
        ("phys_footprint", ctypes.c_uint64),
        ("children_disk_and_energy", ctypes.c_uint64 * 25),
        ("interval_max_phys_footprint", ctypes.c_uint64),
        ("runnable_time", ctypes.c_uint64),
    )


class _TaskInfo(ctypes.Structure):
    """proc_taskinfo of <sys/proc_info.h>."""

    _fields_ = (
        ("sizes_and_times", ctypes.c_uint64 * 6),
        ("event_counts", ctypes.c_int32 * 9),
        ("threadnum", ctypes.c_int32),
        ("running_and_priority", ctypes.c_int32 * 2),
    )


# ctypes keeps an array type for each length, so the lengths are fixed.
_Descriptors = ctypes.c_char * (_PROC_PIDLISTFD_SIZE * 16_384)


class DarwinHost(Host):
    def __init__(self) -> None:
        super().__init__()
        self._descriptors = _Descriptors()

    def memory(self) -> dict[str, int]:
        statistics = _MallocStatistics()
        LIBC.malloc_zone_statistics(None, ctypes.byref(statistics))  # no zone means all zones
        resident = footprint(os.getpid()) - self.probes_resident
        return {"heap": statistics.size_in_use, "resident": resident}

    def handles(self) -> dict[str, int]:
        task = _TaskInfo()
        _describe_self(_PROC_PIDTASKINFO, task)
        # To list /dev/fd would take a descriptor, and the workload may have used them all.
        listed = _describe_self(_PROC_PIDLISTFDS, self._descriptors)
        return {"descriptors": listed // _PROC_PIDLISTFD_SIZE, "threads": task.threadnum}

    def child_bytes(self, pid: int) -> int:
        return footprint(pid)

    def start_peak(self) -> None:
        LIBC.proc_reset_footprint_interval(os.getpid())
        self._baseline = footprint(os.getpid())

    def peak(self) -> int:
        return max(0, int(_usage(os.getpid()).interval_max_phys_footprint) - self._baseline)


def footprint(pid: int) -> int:
    """Activity Monitor's figure: unlike resident size, it has compressed pages and Metal's."""
    return int(_usage(pid).phys_footprint)


def _usage(pid: int) -> _ResourceUsage:
    """All zero for a process that has ended."""
    usage = _ResourceUsage()
    LIBC.proc_pid_rusage(pid, _RUSAGE_INFO_V4, ctypes.byref(usage))
    return usage


def _describe_self(flavor: int, buffer: ctypes.Structure | ctypes.Array[ctypes.c_char]) -> int:
    """The bytes that were filled in."""
    place, size = ctypes.byref(buffer), ctypes.sizeof(buffer)
    return int(LIBC.proc_pidinfo(os.getpid(), flavor, ctypes.c_uint64(0), place, size))
