"""Ends a program as Ctrl-C would, where what it leaves half-written would not be undone."""

import contextlib
import os
import signal
import time
from pathlib import Path

import psutil

from torchleak.measuring.process_tree import ProcessTree
from torchleak.measuring.undoing import processes_of
from torchleak.protocol.jobs import INTERRUPTED_FILE

# A program that goes on regardless is killed when no file has grown for this long.
_STILL_SECONDS, _LONGEST_SECONDS = 10.0, 600.0
_LONGEST_SECONDS_OF_A_LOG = 30.0
_BYTES_OF_A_SAVE = 1 << 20
_SECONDS_BETWEEN_LOOKS = 0.25


class Interruption:
    def __init__(self, tree: ProcessTree, folder: Path, journal: str) -> None:
        self._tree = tree
        self._began = self._changed_at = self._saved_at = self._looked_at = time.monotonic()
        self._sizes: dict[str, int] = {}
        self._bytes = 0
        (folder / INTERRUPTED_FILE).touch()
        ours = tree.pids()
        # As a terminal does. A launcher passes it on to the groups that it has made.
        with contextlib.suppress(OSError):
            if tree.worker:
                os.killpg(tree.worker, signal.SIGINT)
        for process in processes_of(journal):
            with contextlib.suppress(psutil.Error):
                if process.pid not in ours:
                    process.send_signal(signal.SIGINT)

    def is_overdue(self) -> bool:
        now = time.monotonic()
        if now - self._looked_at >= _SECONDS_BETWEEN_LOOKS:
            self._looked_at, sizes = now, self._tree.files_being_written()
            if sizes != self._sizes:
                self._changed_at = now
            self._bytes += sum(max(0, n - self._sizes.get(path, n)) for path, n in sizes.items())
            if self._bytes >= _BYTES_OF_A_SAVE:
                self._saved_at, self._bytes = now, 0
            self._sizes = sizes
        return (
            now - self._changed_at > _STILL_SECONDS
            or now - self._saved_at > _LONGEST_SECONDS_OF_A_LOG
            or now - self._began > _LONGEST_SECONDS
            or self._tree.leaves_no_room()
        )
