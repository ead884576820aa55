"""Where originals wait: on their own file system, since only there a move costs no copy."""

from __future__ import annotations

import contextlib
import errno
import itertools
import os
from pathlib import PurePath

from torchleak.undo.files import copy_content
from torchleak.undo.log import Log

KEPT_FOLDER = "kept"
SMALL_BYTES = 1 << 20


class Store:
    def __init__(self, log: Log) -> None:
        self._log = log
        self._own = os.path.join(log.folder, KEPT_FOLDER)
        self._numbers = itertools.count()

    def name_beside(self, path: str) -> str:
        """A free name that the file can be linked or renamed to."""
        return os.path.join(self.folder_beside(path), str(next(self._numbers)))

    def folder_beside(self, path: str) -> str:
        """As far up as we may write, so that the program is unlikely to come across it."""
        parent = os.path.dirname(path)
        for folder in (self._own, *self._log.stores):
            if on_one_mount(parent, folder):
                return folder
        for above in map(str, reversed(PurePath(path).parents)):
            if on_one_mount(parent, above) and os.access(above, os.W_OK | os.X_OK):
                folder = os.path.join(above, f".torchleak-{os.path.basename(self._log.folder)}")
                self._log.put("stores", folder, True)
                with contextlib.suppress(PermissionError):
                    os.mkdir(folder, 0o700)
                    return folder
        raise OSError(errno.EXDEV, os.strerror(errno.EXDEV))

    def copy(self, path: str) -> str:
        """A large file is tried on its own file system first, which may share its blocks."""
        is_small = os.path.getsize(path) <= SMALL_BYTES
        first, second = (self._own, path) if is_small else (path, self._own)
        try:
            copy_content(path, name := self.name_beside(first), self._log.beat)
        except OSError:
            copy_content(path, name := self.name_beside(second), self._log.beat)
        return name


def on_one_mount(folder: str, other: str) -> bool:
    try:
        if os.stat(folder).st_dev != os.stat(other).st_dev:
            return False
    except OSError:
        return False
    # Two mounts of one disk have one number. Linux tells them apart before it looks for the file.
    absent = f".torchleak-absent-{os.getpid()}"
    try:
        os.rename(os.path.join(folder, absent), os.path.join(other, absent))
    except OSError as error:
        return error.errno != errno.EXDEV
    return True
