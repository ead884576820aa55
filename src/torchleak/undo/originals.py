"""Keeps the files that were there before the program, by inode, in the cheapest way that works."""

from __future__ import annotations

import contextlib
import errno
import os
import stat
from pathlib import Path

from torchleak.undo.files import Original, describe, inode_of, set_attributes
from torchleak.undo.log import Log
from torchleak.undo.processes import inodes_being_written
from torchleak.undo.store import SMALL_BYTES, Store
from torchleak.undo.writers import Writers


class Originals:
    def __init__(self, log: Log, writers: Writers) -> None:
        self._log, self._writers, self._store = log, writers, Store(log)
        self._paths: dict[str, set[str]] = {}
        """Inode: the paths whose original it is. Folders are made again, and so are not here."""

    def record(self, path: str) -> None:
        """What is at the path now is what must come back."""
        if (status := _look_at(path)) is None:
            self._put(path, None)
            return
        if status.st_nlink > 1:
            self._writers.track(path).has_other_names = True
        known = self._paths.get(inode_of(status))
        if known and status.st_nlink > 1:
            self._put(path, Original(*self._log.originals[next(iter(known))]))
            return
        for other in list(known or ()):  # another process has moved it, or reused its number
            self._supersede(other)
            self._put(other, None)
        self._forget_content(status)
        self._put(path, describe(path, status))

    def record_again(self, path: str, status: os.stat_result) -> None:
        """Another process has written it, and that version must come back under all its names."""
        names = self._paths.get(inode_of(status), set()) if status.st_nlink > 1 else set()
        paths = {path, *names}
        for each in paths:
            self._supersede(each)
        for each in paths:
            self._put(each, None)
        self.record(path)
        for each in paths - {path}:
            self._put(each, Original(*self._log.originals[path]))

    def keep_size(self, status: os.stat_result) -> None:
        """That is enough to undo an append."""
        if self._is_uncopied(status) and inode_of(status) not in self._log.appended:
            self._log.put("appended", inode_of(status), True)

    def keep_content(self, path: str, status: os.stat_result) -> None:
        if self._is_uncopied(status):
            with self._writers.own_change(path):
                self._log.put("copies", inode_of(status), self._store.copy(path))

    def keep_removed_content(self, status: os.stat_result) -> None:
        if self._is_linked(status) and self._is_uncopied(status):
            inode = inode_of(status)
            self._log.put("copies", inode, self._store.copy(self._log.links[inode]))

    def keep_from_truncation(self, path: str, status: os.stat_result) -> None:
        """Swapping costs no copy, but parts a file from its locks, other names and writers."""
        if not self._is_uncopied(status):
            return
        ways = [self.keep_content, self._swap_for_an_empty_file]
        is_alone = status.st_nlink <= 1 + self._is_linked(status)
        swaps = status.st_size > SMALL_BYTES and is_alone
        first, second = ways[::-1] if swaps and not _is_being_written(status) else ways
        try:
            first(path, status)
        except OSError:
            second(path, status)

    def keep_name(self, path: str, status: os.stat_result, *, is_doomed: bool) -> None:
        """`is_doomed` if the call removes the file, so that an empty one can go in its place."""
        if not self._paths.get(inode_of(status)) or self._is_linked(status):
            return
        try:
            os.link(path, name := self._store.name_beside(path), follow_symlinks=False)
            self._log.put("links", inode_of(status), name)
        except OSError:  # the file system has no links, or the file is another user's
            if not stat.S_ISREG(status.st_mode):
                # It is made again from its description, and a new file may get its inode number.
                del self._paths[inode_of(status)]
                return
            if is_doomed:
                self.keep_from_truncation(path, status)
            else:
                self.keep_content(path, status)

    def _put(self, path: str, original: Original | None) -> None:
        before = self._log.originals.get(path)
        self._log.put("originals", path, original)
        if before:
            self._paths.get(Original(*before).inode, set()).discard(path)
        if original and not stat.S_ISDIR(original.mode):
            self._paths.setdefault(original.inode, set()).add(path)

    def _supersede(self, path: str) -> None:
        log = self._log
        if path not in log.superseded:
            first = log.originals[path] and Original(*log.originals[path])
            kept = first and (log.copies.get(first.inode) or log.links.get(first.inode))
            log.put("superseded", path, kept)

    def _forget_content(self, status: os.stat_result) -> None:
        copy = self._log.copies.get(inode_of(status))
        self._log.drop("copies", inode_of(status))
        self._log.drop("appended", inode_of(status))
        if copy and copy not in self._log.superseded.values():
            with contextlib.suppress(OSError):
                os.unlink(copy)

    def _is_uncopied(self, status: os.stat_result) -> bool:
        is_original = stat.S_ISREG(status.st_mode) and self._paths.get(inode_of(status))
        return bool(is_original) and inode_of(status) not in self._log.copies

    def _is_linked(self, status: os.stat_result) -> bool:
        return os.path.lexists(self._log.links.get(inode_of(status), ""))

    def _swap_for_an_empty_file(self, path: str, status: os.stat_result) -> None:
        attributes, empty = describe(path, status), self._store.name_beside(path)
        Path(empty).touch()
        set_attributes(empty, attributes)
        with self._writers.own_change(path):
            if not self._is_linked(status):
                self._log.put("links", inode_of(status), name := self._store.name_beside(path))
                os.rename(path, name)
            os.rename(empty, path)


def _look_at(path: str) -> os.stat_result | None:
    """Raises where it cannot tell, since a file that is taken for new would be taken away."""
    # Under a folder that is about to be moved here, a link may lead anywhere for now.
    if os.path.realpath(folder := os.path.dirname(path)) != folder:
        return None
    try:
        return os.lstat(path)
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG, errno.ELOOP):
            return None
        raise


def _is_being_written(status: os.stat_result) -> bool:
    return inode_of(status) in inodes_being_written()
