"""Resident memory on Linux, as `top` shows it: the process's own, and what its workers copy."""

from __future__ import annotations

import contextlib
import mmap
import os
import resource
import time
from typing import Collection

from torchleak.probe.libc import LIBC
from torchleak.probe.processes import descendants
from torchleak.support.units import KIB

# The kernel walks every page of a worker to tell whose it is, so large ones are asked less often.
_PAUSE_PER_SECOND_OF_WALKING = 10
_FREE_WALKING_SECONDS = 0.01  # or quick steps would see the copy in a few coarse stairs


def kernel_figures(path: str, *names: bytes) -> list[int]:
    """In bytes, from lines such as `RssAnon: 12 kB`. What cannot be read is 0."""
    text = b""
    with contextlib.suppress(OSError), open(path, "rb", buffering=0) as file:
        text = file.read(8192)
    rests = (text.partition(b"\n" + name + b":")[2] for name in names)
    return [int(rest.split(None, 1)[0]) * KIB if rest else 0 for rest in rests]


def give_back_free_pages() -> None:
    """Whatever the next step needs must then be faulted in, which shows how much that is."""
    if hasattr(LIBC, "malloc_trim"):
        LIBC.malloc_trim(0)


class Resident:
    def __init__(self) -> None:
        self._copied = 0
        self._next_walk = 0.0
        self._first_shared: dict[int, int] = {}

    def read(self, own: int, has_children: bool, measured_apart: Collection[int]) -> dict[str, int]:
        """Nothing on other systems, where `own` is 0."""
        if not own:
            return {}
        if not has_children:
            self._copied = 0
        elif (started := time.monotonic()) >= self._next_walk:
            walking = time.thread_time()
            self._copied = self._copied_by(descendants(os.getpid(), measured_apart))
            excess = time.thread_time() - walking - _FREE_WALKING_SECONDS
            self._next_walk = started + _PAUSE_PER_SECOND_OF_WALKING * excess
        faulted = resource.getrusage(resource.RUSAGE_SELF).ru_minflt * mmap.PAGESIZE
        return {"rss": own, "faulted": faulted, "copied": self._copied}

    def _copied_by(self, children: list[int]) -> int:
        """A page that a fork writes to stays in its resident size, but is no longer shared."""
        shared = {}
        for pid in children:
            anonymous, private, in_files = kernel_figures(
                f"/proc/{pid}/smaps_rollup", b"Anonymous", b"Private_Dirty", b"Pss_Shmem"
            )
            if anonymous:
                shared[pid] = anonymous - (private - in_files)
        self._first_shared = {pid: self._first_shared.get(pid, n) for pid, n in shared.items()}
        return sum(max(0, self._first_shared[pid] - n) for pid, n in shared.items())
