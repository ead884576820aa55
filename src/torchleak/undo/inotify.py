"""Linux's reports of what has happened to files, by whatever process: inotify(7)."""

from __future__ import annotations

import contextlib
import ctypes
import os
import select
import struct
from typing import Iterator

MODIFY, ATTRIB, CLOSE_WRITE, OPEN, MOVED_FROM, MOVED_TO = 0x2, 0x4, 0x8, 0x20, 0x40, 0x80
CREATE, DELETE, OVERFLOW, EXCL_UNLINK, IS_FOLDER = 0x100, 0x200, 0x4000, 1 << 26, 1 << 30
_EVENT = struct.Struct("iIII")
_LIBC = ctypes.CDLL(None)


class Inotify:
    """Where the system has none, or none to spare, nothing can be watched."""

    def __init__(self) -> None:
        is_known = hasattr(_LIBC, "inotify_init1")
        self._descriptor = _LIBC.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC) if is_known else -1
        self._poll = select.poll()
        if self._descriptor >= 0:
            self._poll.register(self._descriptor, select.POLLIN)

    def close(self) -> None:
        if self._descriptor >= 0:
            os.close(self._descriptor)

    def watch(self, path: str, mask: int) -> int:
        """The watch's number, the same for each name of an inode. Negative on failure."""
        if self._descriptor < 0:
            return -1
        return int(_LIBC.inotify_add_watch(self._descriptor, os.fsencode(path), mask))

    def unwatch(self, watch: int) -> None:
        _LIBC.inotify_rm_watch(self._descriptor, watch)

    def events(self, seconds: float = 0.0) -> Iterator[tuple[int, int, str]]:
        """The watch, the mask and the name of each one so far. Waits so long for the first."""
        with contextlib.suppress(BlockingIOError):
            while self._poll.poll(1000 * seconds):
                data, start, seconds = os.read(self._descriptor, 1 << 16), 0, 0.0
                while start < len(data):
                    watch, mask, _, length = _EVENT.unpack_from(data, start)
                    start += _EVENT.size + length
                    yield watch, mask, os.fsdecode(data[start - length : start].rstrip(b"\0"))
