"""Ends a program as Ctrl-C would, where what it leaves half-written would not be undone."""

import contextlib
import math
import os
import signal
import time

import psutil

from torchleak.measuring.process_tree import ProcessTree
from torchleak.support.units import GIB, MIB

# A program that goes on regardless is killed when no file has grown for this long.
_STILL_SECONDS, _LONGEST_SECONDS = 10.0, 600.0
_LONGEST_SECONDS_OF_A_LOG = 30.0
_BYTES_OF_A_SAVE = MIB
_SECONDS_BETWEEN_LOOKS = 0.05
# What outlives its parent gets this long to end by itself, as `tee` does.
_SECONDS_FOR_AN_ORPHAN, _SECONDS_FOR_AN_ORPHANS_LOG = 1.0, 3.0
_SECONDS_FOR_JANITORS = 5.0
# A last save may need a copy of the model, so the cap is doubled, or raised by this much.
_LEAST_ROOM_TO_SAVE = GIB


class WriteActivity:
    """When a program last changed a file, and when it last wrote more than a log does."""

    def __init__(self, tree: ProcessTree) -> None:
        self._tree = tree
        self.changed_at = self.saved_at = time.monotonic()
        self.sizes: dict[str, int] = {}
        self._written: dict[int, int] = {}
        self._bytes = 0

    def look(self) -> None:
        """A save in many small files shows only in the count, and one to NFS only in the sizes."""
        sizes, written = self._tree.files_being_written(), self._tree.bytes_written()
        grown = sum(max(0, size - self.sizes.get(path, size)) for path, size in sizes.items())
        counted = sum(count - self._written.get(pid, count) for pid, count in written.items())
        if sizes != self.sizes or counted:
            self.changed_at = time.monotonic()
        self._bytes += max(grown, counted)
        if self._bytes >= _BYTES_OF_A_SAVE:
            self.saved_at, self._bytes = time.monotonic(), 0
        self.sizes, self._written = sizes, written


class Interruption:
    def __init__(self, tree: ProcessTree, cap: int | None = None) -> None:
        self._tree, self._writing = tree, WriteActivity(tree)
        self._cap = cap and cap + max(cap, _LEAST_ROOM_TO_SAVE)
        self._began = time.monotonic()
        self._looked_at, self._killed_at = -math.inf, math.inf
        self._groups: set[int] = set()

    def press_ctrl_c(self) -> None:
        """Once for each group, as a terminal does. A launcher passes it on to those it has made."""
        groups = {}
        for process in self._tree.living()[0]:
            with contextlib.suppress(psutil.Error, OSError):
                groups[process] = os.getpgid(process.pid), process.ppid()
        pids = {process.pid for process in groups}
        new = {group for group, parent in groups.values() if parent not in pids} - self._groups
        self._groups |= new
        for process, (group, _) in groups.items():
            with contextlib.suppress(psutil.Error):
                # One by one, since a scheduler's daemon or torchleak itself may be in the group.
                if group in new and group != self._tree.worker:
                    process.send_signal(signal.SIGINT)
        with contextlib.suppress(OSError):
            if self._tree.worker and self._tree.worker in new:
                os.killpg(self._tree.worker, signal.SIGINT)

    def is_finished(self) -> bool:
        """Call it until it says so. It kills a program that is overdue."""
        now, writing = time.monotonic(), self._writing
        if now - self._looked_at < _SECONDS_BETWEEN_LOOKS:
            return False
        self._looked_at = now
        program, janitors = self._tree.living()
        if not program and not janitors:
            return True
        writing.look()
        if not program or now >= self._killed_at or self._is_overdue(now):
            self._killed_at = min(self._killed_at, now)
            self._tree.kill()
        elif now - writing.changed_at > _SECONDS_FOR_AN_ORPHAN or (
            now - writing.saved_at > _SECONDS_FOR_AN_ORPHANS_LOG
        ):
            self.press_ctrl_c()
        return now - self._killed_at > _SECONDS_FOR_JANITORS

    def _is_overdue(self, now: float) -> bool:
        return (
            now - self._writing.changed_at > _STILL_SECONDS
            or now - self._writing.saved_at > _LONGEST_SECONDS_OF_A_LOG
            or now - self._began > _LONGEST_SECONDS
            or self._tree.leaves_no_room()
            or bool(self._cap and self._tree.exceeds(self._cap))
        )
