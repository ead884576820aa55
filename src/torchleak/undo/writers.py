"""Tells the program's writes from those of other processes, which are never undone.

Linux reports each close of a file that was opened for writing, and each change of a name. An event
that no call of the program accounts for is another process's. Once the program is done with a
path, its fingerprint goes into the log, and that shows later changes after a crash too.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import stat
import struct
import time
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any, Collection, Iterator

from torchleak.undo.files import inode_of, look_at
from torchleak.undo.log import Log, Tables
from torchleak.undo.places import is_under

# From inotify(7).
_MODIFY, _ATTRIB, _CLOSE_WRITE, _MOVED_FROM, _MOVED_TO = 0x2, 0x4, 0x8, 0x40, 0x80
_CREATE, _DELETE, _OVERFLOW, _IS_FOLDER, _EXCL_UNLINK = 0x100, 0x200, 0x4000, 1 << 30, 1 << 26
_RENAMINGS = _MOVED_FROM | _MOVED_TO | _CREATE | _DELETE
_EVENTS = _MODIFY | _ATTRIB | _CLOSE_WRITE | _RENAMINGS | _EXCL_UNLINK
_EVENT = struct.Struct("iIII")
# A log that is opened at every step would otherwise add two records a step.
_QUIET_SECONDS = 0.05
_QUIET_SECONDS_WITHOUT_EVENTS = 1.0
_LIBC = ctypes.CDLL(None)


@dataclass
class _Use:
    """What the program has begun to do with a path."""

    opened: int = 0
    renamings: int = 0
    attributes: int = 0
    is_followed: bool = True
    at: float = 0.0


class Writers:
    def __init__(self, log: Log) -> None:
        self._log = log
        self._uses: dict[str, _Use] = {}
        self._unsettled: set[str] = set()
        self._folders: dict[int, str] = {}
        self._moves: dict[int, tuple[str, int]] = {}
        can_watch = hasattr(_LIBC, "inotify_init1")
        self._events = _LIBC.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC) if can_watch else -1

    def close(self) -> None:
        if self._events >= 0:
            os.close(self._events)

    def hear_last_events(self) -> None:
        """The program has ended."""
        self.hear_events()
        self._settle(list(self._unsettled))

    def track(self, path: str) -> _Use:
        use = self._uses.setdefault(path, _Use())
        use.at = time.monotonic()
        self._unsettled.add(path)
        return use

    def expect(self, path: str, *, opens: bool = False) -> None:
        """The name is about to be made, removed or moved."""
        use = self._watch(path)
        use.renamings += not opens
        use.opened += opens

    def expect_open(self, path: str, *, writes: bool) -> None:
        if writes:
            self._watch(path).opened += 1
        else:
            self.expect_attributes(path)

    def expect_attributes(self, path: str) -> None:
        use = self._watch(path)
        use.attributes += not use.opened

    def give_up(self, path: str) -> None:
        """From now on, whatever happens to the path counts as the program's."""
        self.track(path).is_followed = False

    def hear_events(self) -> None:
        for folder, mask, cookie, name in self._read_events():
            if mask & _OVERFLOW:
                for path in self._unsettled:
                    self._uses[path].is_followed = False
            elif name and folder in self._folders:
                self._hear(os.path.join(self._folders[folder], name), mask, cookie)

    def settle(self) -> None:
        self.hear_events()
        before = time.monotonic() - _QUIET_SECONDS
        self._settle([p for p in self._unsettled if self._uses[p].at < before and self._is_done(p)])

    def settle_all_but(self, still_open: Collection[str], seen_at: float) -> None:
        """For a system with no events, where someone else looks at what the program has open."""
        before = time.monotonic() - (time.time() - seen_at) - _QUIET_SECONDS_WITHOUT_EVENTS
        self._settle([p for p in self._unsettled - set(still_open) if self._uses[p].at < before])

    def _watch(self, path: str) -> _Use:
        use, folder = self.track(path), os.path.dirname(path)
        watch = -1
        if self._events >= 0:
            watch = _LIBC.inotify_add_watch(self._events, os.fsencode(folder), _EVENTS)
        if watch < 0:
            use.is_followed = False
        else:
            self._folders[watch] = folder
        return use

    def _is_done(self, path: str) -> bool:
        use = self._uses[path]
        if use.opened or use.renamings or use.attributes or not use.is_followed:
            return False
        above = (self._uses.get(str(folder)) for folder in PurePath(path).parents)
        return not any(each.renamings or not each.is_followed for each in above if each)

    def _settle(self, paths: list[str]) -> None:
        for path in paths:
            self._unsettled.discard(path)
            self._log.put_if_room("left", path, fingerprint(self._log, path))

    def _hear(self, path: str, mask: int, cookie: int) -> None:
        use = self._uses.get(path)
        if use is None:
            return
        if mask & _RENAMINGS:
            is_ours = bool(use.renamings or (mask & _CREATE and use.opened))
            use.renamings = max(0, use.renamings - 1)
            self._follow_name(path, use, mask, cookie)
        elif mask & _CLOSE_WRITE:
            is_ours = use.opened > 0
            use.opened -= is_ours
        else:
            is_ours = bool(use.opened or use.attributes or mask & _ATTRIB)
            use.attributes = max(0, use.attributes - 1)
        if not is_ours and use.is_followed and not mask & _IS_FOLDER:
            self._log.put_if_room("foreign", path, True)

    def _follow_name(self, path: str, use: _Use, mask: int, cookie: int) -> None:
        """An open file's later events come under its new name, and a removed one has none."""
        if mask & (_MOVED_FROM | _DELETE):
            if mask & _MOVED_FROM:
                self._moves[cookie] = path, use.opened
            if not use.renamings:  # or else an empty file takes its place, about to be opened
                use.opened = 0
        elif mask & _MOVED_TO and cookie in self._moves:
            old, use.opened = self._moves.pop(cookie)
            use.is_followed &= self._uses[old].is_followed
            if mask & _IS_FOLDER:
                self._follow_folder(old, path)

    def _follow_folder(self, old: str, new: str) -> None:
        for watch, folder in self._folders.items():
            if is_under(folder, [old]):
                self._folders[watch] = new + folder[len(old) :]
        for path in [each for each in self._unsettled if each.startswith(old + os.sep)]:
            moved = new + path[len(old) :]
            if moved in self._uses:
                self._uses[moved], self._uses[path] = self._uses[path], _Use()

    def _read_events(self) -> Iterator[tuple[int, int, int, str]]:
        with contextlib.suppress(BlockingIOError):
            while self._events >= 0:
                data, start = os.read(self._events, 1 << 16), 0
                while start < len(data):
                    folder, mask, cookie, length = _EVENT.unpack_from(data, start)
                    start += _EVENT.size + length
                    name = data[start - length : start].rstrip(b"\0")
                    yield folder, mask, cookie, os.fsdecode(name)


def fingerprint(log: Tables, path: str) -> list[Any]:
    """A device's number may change when the machine restarts, so it is left out."""
    status = look_at(path)
    if status is None:
        return ["absent"]
    if stat.S_ISDIR(status.st_mode):
        return ["folder"]
    # The program may go on to write it under another of its names.
    has_other_names = status.st_nlink > 1 + (inode_of(status) in log.links)
    return [status.st_ino, *(() if has_other_names else (status.st_size, status.st_mtime_ns))]


def was_changed_by_others(log: Tables, path: str) -> bool:
    if path in log.foreign or path not in log.left:
        return path in log.foreign
    left, status = log.left[path], look_at(path)
    if status is None or stat.S_ISDIR(status.st_mode):
        return bool(left != fingerprint(log, path))
    return bool(left != [status.st_ino, status.st_size, status.st_mtime_ns][: len(left)])


def inodes_being_written() -> set[str]:
    """By the processes that we may look at. Only Linux tells."""
    found = set()
    for pid in filter(str.isdigit, os.listdir("/proc") if os.path.isdir("/proc") else ()):
        with contextlib.suppress(OSError):
            for entry in os.scandir(f"/proc/{pid}/fd"):
                with contextlib.suppress(OSError):
                    if entry.stat(follow_symlinks=False).st_mode & stat.S_IWUSR:
                        found.add(inode_of(entry.stat()))
            with open(f"/proc/{pid}/maps", "rb") as maps:
                for fields in (line.split() for line in maps if b" rw-s " in line):
                    device = os.makedev(*(int(part, 16) for part in fields[3].split(b":")))
                    found.add(f"{device}:{int(fields[4])}")
    return found
