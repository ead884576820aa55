"""Tells the program's writes from those of other processes, which are never undone.

Linux reports each close of a file that was opened for writing, and each change of a name. An event
that no call of the program accounts for is another process's. Once the program is done with a
path, its fingerprint goes into the log, and that shows later changes after a crash too.
"""

from __future__ import annotations

import contextlib
import os
import stat
import time
from dataclasses import dataclass
from typing import Any, Collection, Iterator, NamedTuple

from torchleak.undo import inotify
from torchleak.undo.inotify import ATTRIB, CLOSE_WRITE, CREATE, DELETE, MODIFY, OPEN
from torchleak.undo.log import Log, Tables
from torchleak.undo.processes import wait_for_call_to_end

_RENAMINGS = inotify.MOVED_FROM | inotify.MOVED_TO | CREATE | DELETE
_IN_A_FOLDER = MODIFY | ATTRIB | CLOSE_WRITE | _RENAMINGS | inotify.EXCL_UNLINK
# Linux merges an event with an equal one just before it. Asking the file for its closes as well as
# the folder makes the two kinds alternate, so that each close is counted.
_OF_A_FILE = OPEN | CLOSE_WRITE
# A log that is opened at every step would otherwise add two records a step.
_QUIET_SECONDS = 0.25
_QUIET_SECONDS_WITHOUT_EVENTS = 1.0
# A call that fails has no event, and must not hold the other threads up for long.
_SECONDS_FOR_A_CALL = 0.25


@dataclass
class _Use:
    """What the program is doing with the file at a path."""

    opened: int = 0
    is_followed: bool = True
    has_other_names: bool = False
    watch: int = -1
    at: float = 0.0


class _Awaited(NamedTuple):
    """An event that will show that a call has been made."""

    thread: int
    at: float
    path: str
    mask: int
    opens: bool
    moves: dict[str, str] | None


class Writers:
    def __init__(self, log: Log) -> None:
        self._log, self._inotify = log, inotify.Inotify()
        self._uses: dict[str, _Use] = {}
        self._unsettled: set[str] = set()
        self._folders: dict[int, str] = {}
        self._files: set[int] = set()
        self._awaited: list[_Awaited] = []
        self._thread = 0
        self._silent: dict[int, float] = {}
        """Thread: when it began its last call, if that is to change nothing and have no event."""
        self.reopenings: dict[tuple[int, int, int], str] = {}
        """Device, inode and flags of recent opens: the path. Emptied whenever it may be stale."""
        self._other_name: dict[str, str] = {}
        """Of each file in the latest rename: a write that races with it may come under either."""

    def close(self) -> None:
        self._inotify.close()

    def begin_call(self, thread: int) -> None:
        """Waits for other threads' calls to be made, since they change what a path leads to."""
        self.hear_events()
        self._thread = thread
        self._awaited = [each for each in self._awaited if each.thread != thread]  # they failed
        while self._awaited:
            seconds = self._awaited[-1].at + _SECONDS_FOR_A_CALL - time.monotonic()
            if seconds <= 0:
                break
            self.hear_events(seconds)
        self._silent[thread] = time.monotonic()

    def track(self, path: str) -> _Use:
        use = self._uses.get(path) or self._uses.setdefault(path, _Use())
        use.at = time.monotonic()
        self._unsettled.add(path)
        return use

    def expect(
        self, path: str, mask: int, *, opens: bool = False, moves: dict[str, str] | None = None
    ) -> None:
        """`opens` is for writing. `moves` has the new path of each one that a rename changes."""
        self._silent.pop(self._thread, None)
        while self._silent and mask not in (OPEN, MODIFY):  # or a call bound to fail might succeed
            thread, began = self._silent.popitem()
            wait_for_call_to_end(thread, began + _SECONDS_FOR_A_CALL)
        use, folder = self.track(path), os.path.dirname(path)
        watch = self._inotify.watch(folder, _IN_A_FOLDER)
        if watch >= 0:
            self._folders[watch] = folder
        if watch >= 0 and (mask != OPEN or self._watch_file(path, use)):
            self._awaited.append(_Awaited(self._thread, use.at, path, mask, opens, moves))
        else:
            for each in (path, *(moves or {}), *(moves or {}).values()):
                self.give_up(each)
        if moves:
            self._other_name = {**{new: old for old, new in moves.items()}, **moves}

    def expect_reopening(self, status: os.stat_result, flags: int) -> bool:
        """False unless this open repeats a recent one, and so there is nothing new to keep."""
        if path := self.reopenings.get((status.st_dev, status.st_ino, flags)):
            now = self._uses[path].at = self._silent.pop(self._thread)
            self._awaited.append(_Awaited(self._thread, now, path, OPEN, True, None))
        return bool(path)

    def give_up(self, path: str) -> None:
        """From now on, whatever happens to the path counts as the program's."""
        if path in self._log.originals:
            self.track(path).is_followed = False

    @contextlib.contextmanager
    def own_change(self, path: str) -> Iterator[None]:
        """For what the keeper itself does to a path."""
        use = self.track(path)
        was_followed, use.is_followed = use.is_followed, False
        try:
            yield
        finally:
            self.hear_events()
            use.is_followed = was_followed

    def hear_events(self, seconds: float = 0.0) -> None:
        for watch, mask, name in self._inotify.events(seconds):
            if mask & inotify.OVERFLOW:
                self._awaited, self.reopenings = [], {}
                for path in self._unsettled:
                    self._uses[path].is_followed = False
            elif name and watch in self._folders:
                self._hear(os.path.join(self._folders[watch], name), mask)
            elif mask & OPEN:
                for path in {e.path for e in self._awaited if self._uses[e.path].watch == watch}:
                    self._take_awaited(path, OPEN)

    def hear_last_events(self) -> None:
        """The program has ended."""
        self.hear_events()
        for path, use in self._uses.items():
            if use.has_other_names and not was_changed_by_others(self._log, path):
                self.track(path).has_other_names = False
        self._settle(list(self._unsettled))

    def settle(self) -> None:
        self.hear_events()
        before = time.monotonic() - _QUIET_SECONDS
        uses = ((path, self._uses[path]) for path in self._unsettled)
        done = {p for p, use in uses if use.at < before and use.is_followed and not use.opened}
        for each in self._awaited if done else ():
            done -= {each.path, *(each.moves or {}), *(each.moves or {}).values()}
        self._settle(done)

    def settle_all_but(self, still_open: Collection[str], seen_at: float) -> None:
        """For a system with no events, where someone else looks at what the program has open."""
        before = time.monotonic() - (time.time() - seen_at) - _QUIET_SECONDS_WITHOUT_EVENTS
        self._settle([p for p in self._unsettled - set(still_open) if self._uses[p].at < before])

    def _settle(self, paths: Collection[str]) -> None:
        for path in paths:
            self._unsettled.discard(path)
            # The program may go on to write it under another of its names.
            length = 1 if self._uses[path].has_other_names else None
            self._log.put_if_room("left", path, fingerprint(path)[:length])
        if paths:  # a user has only so many watches
            needed = {self._uses[path].watch for path in self._unsettled}
            for watch in self._files - needed:
                self._inotify.unwatch(watch)
            self._files &= needed
            self.reopenings.clear()

    def _watch_file(self, path: str, use: _Use) -> bool:
        use.watch = self._inotify.watch(path, _OF_A_FILE)
        self._files.add(use.watch)
        return use.watch >= 0

    def _take_awaited(self, path: str, mask: int) -> list[_Awaited]:
        met = [each for each in self._awaited if each.path == path and each.mask & mask]
        for each in met:
            self._awaited.remove(each)
            self._uses[path].opened += each.opens
            if each.opens and mask & CREATE:
                self._watch_file(path, self._uses[path])
            if each.moves:
                self._follow(each.moves)
                each.moves.clear()  # the rename's other events share it
        return met

    def _hear(self, path: str, mask: int) -> None:
        if path not in self._uses:
            return
        met, use = self._take_awaited(path, mask), self._uses[path]
        if mask & _RENAMINGS:
            is_ours = bool(met)
            if mask & DELETE or not met:  # a file that has lost its name has no more events
                use.opened = 0
        else:
            writer = use if use.opened else self._uses.get(self._other_name.get(path, ""), use)
            is_ours = bool(met or writer.opened or mask & ATTRIB) or not os.path.isfile(path)
            if mask & CLOSE_WRITE:
                writer.opened = max(0, writer.opened - 1)
            elif not is_ours:  # some kernels report a truncation before the open that made it
                is_ours = any(each.path == path for each in self._awaited)
        if mask & _RENAMINGS or not is_ours:
            self.reopenings.clear()
        is_news = not mask & inotify.IS_FOLDER and path not in self._log.foreign
        if not is_ours and use.is_followed and is_news:
            self._log.put_if_room("foreign", path, True)

    def _follow(self, moves: dict[str, str]) -> None:
        """An open file's later events come under its new name."""
        self._folders = {watch: moves.get(path, path) for watch, path in self._folders.items()}
        moved = {old: self._uses[old] for old in moves if old in self._uses}
        for old, use in moved.items():
            self._uses[old] = _Use(is_followed=use.is_followed)
        for old, use in moved.items():
            if replaced := self._uses.get(moves[old]):
                use.is_followed &= replaced.is_followed
                use.at = 0.0  # its folder may be unwatched, so take its fingerprint soon
                self._uses[moves[old]] = use


def fingerprint(path: str) -> list[Any]:
    """Empty where it cannot be had. A device's number may change on a restart, so is left out."""
    try:
        status = os.lstat(path)
    except OSError as error:
        return [] if isinstance(error, PermissionError) else ["absent"]
    if stat.S_ISREG(status.st_mode):
        return [status.st_ino, status.st_size, status.st_mtime_ns]
    return ["folder"] if stat.S_ISDIR(status.st_mode) else [status.st_ino, status.st_size]


def was_changed_by_others(log: Tables, path: str) -> bool:
    left = log.left.get(path)
    return path in log.foreign or bool(left and left != fingerprint(path)[: len(left)])
