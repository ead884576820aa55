"""The host's counters, on any system. Reading them keeps nothing."""

from __future__ import annotations

import os
import resource
import sys
from abc import ABC, abstractmethod
from typing import Collection

from torchleak.probe.libc import IS_DARWIN
from torchleak.probe.processes import descendants, has_children
from torchleak.support.units import KIB, MIB


class Host(ABC):
    def __init__(self) -> None:
        self._heap_sees_tensors = True
        self._baseline = 0
        self.notes: list[str] = []
        self.details: dict[str, str] = {}
        self.measured_apart: Collection[int] = ()
        """Descendants that have verdicts of their own."""
        self.probes_resident = 0
        """Pages that the probe has touched in the process itself, which are left out."""
        self._bytes_at_fork = 0
        self._inherited: dict[int, int] = {}

    @abstractmethod
    def memory(self) -> dict[str, int]:
        """The byte counters that a collection can lower."""

    @abstractmethod
    def handles(self) -> dict[str, int]: ...

    @abstractmethod
    def child_bytes(self, pid: int) -> int: ...

    @abstractmethod
    def start_peak(self) -> None: ...

    @abstractmethod
    def peak(self) -> int:
        """The most resident memory since `start_peak`, above what it was then."""

    def close(self) -> None:  # noqa: B027
        pass

    def resident(self) -> int:
        """Without mapped files. Only Linux tells."""
        return 0

    def read(self) -> dict[str, int]:
        children = descendants(os.getpid(), self.measured_apart) if has_children() else []
        # Zero under PYTHONMALLOC=malloc, where the heap counter sees Python's objects too.
        pooled = sys.getallocatedblocks()
        return {
            **({"python_objects": pooled} if pooled else {}),
            **self.memory(),
            **self.handles(),
            "processes": len(children),
            "children": self._children_bytes(children),
        }

    def before_fork(self) -> None:  # noqa: B027
        """Where `child_bytes` has what is inherited, notes it: it is the parent's growth."""

    def _children_bytes(self, children: list[int]) -> int:
        self._inherited = {pid: self._inherited.get(pid, self._bytes_at_fork) for pid in children}
        self._bytes_at_fork = 0
        sizes = {pid: self.child_bytes(pid) for pid in children}
        return sum(max(0, size - self._inherited[pid]) for pid, size in sizes.items())

    def follow_resident(self) -> None:
        """In place of `calibrate`, whose tensor would move malloc's threshold for mapping."""
        self._heap_sees_tensors = False

    def calibrate(self) -> None:
        """Check the heap counter against a known tensor."""
        import torch

        # The program may have made a GPU the default device.
        on_cpu = {"device": "cpu"} if hasattr(torch, "device") else {}
        torch.empty(1, **on_cpu)
        before = self.memory().get("heap", 0)
        known = torch.empty(4 * MIB, dtype=torch.uint8, **on_cpu)
        if self.memory().get("heap", 0) - before < known.numel() * 0.9:
            hidden = "Tensors"  # mimalloc's, on aarch64, or those of an unknown preloaded allocator
        elif "t" in sys.abiflags:
            hidden = "This free-threaded Python's objects"
        else:
            return
        self._heap_sees_tensors = False
        self.details = {"blind_counter": "heap"}
        self.notes = [
            f"{hidden} come from an allocator that gives no figures, so they are followed in "
            "resident memory. That has a much coarser detection limit, and shows no cycles."
        ]


def open_host() -> Host:
    from torchleak.probe import darwin, linux  # which build on this module

    return darwin.DarwinHost() if IS_DARWIN else linux.LinuxHost()


def peak_resident() -> int:
    """Of the whole process, mapped files included: for a system that does not tell those."""
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * KIB
