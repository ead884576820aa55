"""Linux's counters, from /proc and from the allocator."""

from __future__ import annotations

import contextlib
import os
import sys

from torchleak.probe.heaps import open_heap
from torchleak.probe.host import Host
from torchleak.support.units import KIB


class LinuxHost(Host):
    def __init__(self) -> None:
        super().__init__()
        # Opened once: the workload may use up every descriptor.
        self._status = os.open("/proc/self/status", os.O_RDONLY)
        self._descriptors = os.open("/proc/self/fd", os.O_RDONLY)
        self._heap = open_heap()
        self._has_pools = bool(sys.getallocatedblocks())  # Python maps them for itself

    def close(self) -> None:
        os.close(self._status)
        os.close(self._descriptors)

    def read(self) -> dict[str, int]:
        if self._heap:
            self._heap.settle()
        return super().read()

    def memory(self) -> dict[str, int]:
        status = self._read_status()
        if self._heap is None:
            return {"resident": _own_resident(status)}
        used, taken = self._heap.read()
        if not self._heap_sees_tensors:
            return {"heap": used, "resident": _own_resident(status)}
        if self._heap.tells_address_space and not self._has_pools:
            return {"heap": used, "mapped": _field(status, b"VmSize") * KIB - taken}
        return {"heap": used, "mapped": _field(status, b"RssShmem") * KIB}

    def resident(self) -> int:
        return _own_resident(self._read_status())

    def before_fork(self) -> None:
        self._bytes_at_fork = self.child_bytes(os.getpid())

    def handles(self) -> dict[str, int]:
        # Linux 6.2 and later give the count as the folder's size.
        descriptors = os.fstat(self._descriptors).st_size or len(os.listdir(self._descriptors))
        handles = {"descriptors": descriptors, "threads": _field(self._read_status(), b"Threads")}
        with contextlib.suppress(OSError):
            shared = os.statvfs("/dev/shm")
            handles["shared_room"] = shared.f_bavail * shared.f_frsize
        return handles

    def child_bytes(self, pid: int) -> int:
        # Private address space: unlike resident size, it stands still while a fork copies pages.
        try:
            with open(f"/proc/{pid}/status", "rb") as status:
                return _field(status.read(), b"VmData") * KIB
        except OSError:
            return 0

    def start_peak(self) -> None:
        with contextlib.suppress(OSError), open("/proc/self/clear_refs", "w") as reset:
            reset.write("5")
        self._baseline = _own_resident(self._read_status())

    def peak(self) -> int:
        status = self._read_status()
        without_code = (_field(status, b"VmHWM") - _field(status, b"RssFile")) * KIB
        return max(0, without_code - self._baseline)

    def _read_status(self) -> bytes:
        return os.pread(self._status, 8192, 0)


def _field(status: bytes, name: bytes) -> int:
    _, found, rest = status.partition(b"\n" + name + b":")
    return int(rest.split(None, 1)[0]) if found else 0


def _own_resident(status: bytes) -> int:
    return (_field(status, b"RssAnon") + _field(status, b"RssShmem")) * KIB
