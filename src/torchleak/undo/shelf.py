"""Where a run's own files wait for a while, and where originals that could not go back stay."""

from __future__ import annotations

import contextlib
import os
import shutil
import time

from torchleak.undo.files import copy_content
from torchleak.undo.log import Log
from torchleak.undo.store import Store, on_one_mount

DAYS_SET_ASIDE = 7
_SET_ASIDE, _ORIGINALS = "set-aside", "originals"
# Up to this much is copied to our own disk, so that nothing of ours stays on the program's.
_MOST_COPIED_BYTES = 256 << 20
# A file is set aside only where the disk has room for this many more of it.
_ROOM_FOR_MORE = 10


class Shelf:
    def __init__(self, log: Log) -> None:
        self._store, self._root = Store(log), os.path.dirname(os.path.dirname(log.folder))
        self._command: str = log.about["command"]
        self._copied = 0
        self.used: list[str] = []

    def set_aside(self, path: str) -> bool:
        """The file goes either way. False if there was no room for it."""
        size = os.lstat(path).st_blocks * 512
        with contextlib.suppress(OSError):
            if place := self._place(self._folder(_SET_ASIDE, path, size), path, size):
                shutil.move(path, place, _copy)
                return True
        os.unlink(path)
        return False

    def set_copy_aside(self, path: str) -> None:
        """Of a file about to be overwritten, in case a write of another process went unseen."""
        size = os.lstat(path).st_blocks * 512
        if self._copied + size <= _MOST_COPIED_BYTES:
            self._copied += size
            with contextlib.suppress(OSError):
                if place := self._place(self._own(_SET_ASIDE), path, size):
                    _copy(path, place)

    def place_for_original(self, path: str, kept: str) -> str:
        size = os.lstat(kept).st_blocks * 512 if os.path.lexists(kept) else 0
        place = self._folder(_ORIGINALS, kept, size) + path
        os.makedirs(os.path.dirname(place), exist_ok=True)
        while os.path.lexists(place):  # from an earlier run of the same command
            place += ".later"
        return place

    def _place(self, folder: str, path: str, size: int) -> str | None:
        if shutil.disk_usage(folder).free < _ROOM_FOR_MORE * size:
            return None
        os.makedirs(folder + os.path.dirname(path), exist_ok=True)
        with contextlib.suppress(FileNotFoundError):  # from an earlier run of the same command
            os.unlink(folder + path)
        self.used += [folder] * (folder not in self.used)
        return folder + path

    def _own(self, kind: str) -> str:
        os.makedirs(own := os.path.join(self._root, kind, self._command), exist_ok=True)
        return own

    def _folder(self, kind: str, path: str, size: int) -> str:
        own = self._own(kind)
        if on_one_mount(os.path.dirname(path), own):
            return own
        if self._copied + size <= _MOST_COPIED_BYTES:
            self._copied += size
            return own
        top = os.path.dirname(self._store.folder_beside(path))
        folder = os.path.join(top, f".torchleak-{kind}-{self._command}")
        if not os.path.isdir(folder):
            os.symlink(folder, f"{own}-{time.time_ns()}")  # so that it is found again
            os.mkdir(folder, 0o700)
        return folder


def _copy(path: str, place: str) -> None:
    copy_content(path, place)
    shutil.copystat(path, place)


def clear_old_shelves(root: str) -> None:
    """Originals are never cleared."""
    oldest = time.time() - DAYS_SET_ASIDE * 24 * 3600
    with contextlib.suppress(OSError):
        for entry in list(os.scandir(os.path.join(root, _SET_ASIDE))):
            if entry.stat(follow_symlinks=False).st_mtime < oldest:
                if os.path.basename(folder := os.path.realpath(entry)) == entry.name:
                    shutil.rmtree(entry, ignore_errors=True)
                elif entry.is_symlink():
                    if os.path.basename(folder).startswith(f".torchleak-{_SET_ASIDE}-"):
                        shutil.rmtree(folder, ignore_errors=True)
                    os.unlink(entry)
