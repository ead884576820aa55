"""A process's descendants, found without psutil."""

from __future__ import annotations

import contextlib
import ctypes
import os
import re
from collections import defaultdict
from typing import Collection, Sequence

from torchleak.probe.libc import IS_DARWIN, LIBC
from torchleak.protocol.jobs import JOURNAL_VARIABLE

_JANITOR = re.compile(r"(?:\S*/)?torch_shm_manager\b|.* -c from [\w.]+resource_tracker import main")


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


def is_janitor(command: Sequence[str]) -> bool:
    """torch and multiprocessing each have a process that frees shared memory after its users."""
    return bool(_JANITOR.match(" ".join(command)))


def words_in(pid: int, table: str) -> list[str]:
    """Its `cmdline` or its `environ`. Only Linux tells, and nothing of a process that has ended."""
    try:
        with open(f"/proc/{pid}/{table}", "rb") as words:
            return os.fsdecode(words.read()).split("\0")
    except OSError:
        return []


def started_for(journal: str) -> list[int]:
    """Also those that are not our descendants, such as the tasks of `srun`."""
    with contextlib.suppress(OSError):
        pids = map(int, filter(str.isdigit, os.listdir("/proc")))
        return [pid for pid in pids if f"{JOURNAL_VARIABLE}={journal}" in words_in(pid, "environ")]
    return []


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
