"""A process's descendants, found without psutil."""

from __future__ import annotations

import ctypes
import os
from collections import defaultdict
from typing import Collection

from torchleak.probe.libc import IS_DARWIN, LIBC

JANITOR = "torch_shm_manag"
"""torch's process that frees shared memory once its users have died, as Linux cuts its name."""


def has_children() -> bool:
    """Far cheaper than listing them, and reaps none."""
    if IS_DARWIN:
        return bool(_darwin_children(os.getpid()))
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True


def descendants(root: int, without: Collection[int] = ()) -> list[int]:
    """`without` leaves out those processes and all under them."""
    children_of = _darwin_children if IS_DARWIN else _linux_children().__getitem__
    found = [root]
    for pid in found:
        found.extend(child for child in children_of(pid) if child not in without)
    return found[1:]


def is_janitor(pid: int) -> bool:
    try:
        with open(f"/proc/{pid}/comm", "rb") as name:
            return os.fsdecode(name.read()).startswith(JANITOR)
    except OSError:
        return False


def _linux_children() -> dict[int, list[int]]:
    children = defaultdict(list)
    for name in os.listdir("/proc"):
        if name.isdigit():
            try:
                with open(f"/proc/{name}/stat", "rb", buffering=0) as stat:
                    parent = int(stat.read(512).rpartition(b")")[2].split()[1])
            except (OSError, IndexError):
                continue  # it has just ended
            children[parent].append(int(name))
    return children


_PidArray = ctypes.c_int * 4096


def _darwin_children(parent: int) -> list[int]:
    pids = _PidArray()
    count = LIBC.proc_listchildpids(parent, pids, ctypes.sizeof(pids))
    return [pid for pid in pids[: max(count, 0)] if pid]
