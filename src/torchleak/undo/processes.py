"""What /proc tells of the processes that we may look at. Only Linux has it."""

from __future__ import annotations

import contextlib
import os
import re
import stat
import time
from pathlib import Path

from torchleak.undo.files import inode_of

_SHARED_MAPPING = re.compile(rb" rw-s \w+ (\w+):(\w+) (\d+)")
_NANOSECONDS_IN_A_FAILING_CALL = 1_000_000


def inodes_being_written() -> set[str]:
    found = set()
    for pid in filter(str.isdigit, os.listdir("/proc") if os.path.isdir("/proc") else ()):
        with contextlib.suppress(OSError):
            for entry in list(os.scandir(f"/proc/{pid}/fd")):
                with contextlib.suppress(OSError):
                    if entry.stat(follow_symlinks=False).st_mode & stat.S_IWUSR:
                        found.add(inode_of(entry.stat()))
            maps = Path(f"/proc/{pid}/maps").read_bytes()
            for major, minor, number in _SHARED_MAPPING.findall(maps):
                found.add(f"{os.makedev(int(major, 16), int(minor, 16))}:{int(number)}")
    return found


def wait_for_call_to_end(thread: int, deadline: float) -> None:
    """A released call has ended once its thread sleeps again, or has computed for a while."""
    first = None
    with contextlib.suppress(OSError):
        while time.monotonic() < deadline:
            state = Path(f"/proc/{thread}/task/{thread}/stat").read_bytes().rpartition(b") ")[2]
            if not state.startswith((b"R", b"D")):
                return
            computed = int(Path(f"/proc/{thread}/schedstat").read_bytes().split()[0])
            first = computed if first is None else first
            if computed - first > _NANOSECONDS_IN_A_FAILING_CALL:
                return
            time.sleep(0.0001)
