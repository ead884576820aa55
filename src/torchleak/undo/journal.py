"""Told of each change before it happens, it keeps what the change would destroy."""

from __future__ import annotations

import contextlib
import os
import stat
from pathlib import Path
from typing import Iterator

from torchleak.protocol.jobs import CHANGED_FILE, READ_BACK_FILE, TRAINED_FILE
from torchleak.undo.files import Original, describe, inode_of, look_at, set_attributes
from torchleak.undo.log import Log, Tables
from torchleak.undo.places import Places, is_under
from torchleak.undo.store import SMALL_BYTES, Store
from torchleak.undo.writers import Writers, was_changed_by_others


class Refusal(Exception):
    """The program must end before it does this. The text says why, and the way out."""


class Denial(Exception):
    """The call fails as it would in a read-only folder, and the program goes on."""


class Journal:
    """A call that is bound to fail is left out: it changes nothing, and no event would end it."""

    def __init__(self, log: Log) -> None:
        self._log, self._store = log, Store(log)
        self._places = Places(*log.about["places"])
        self.writers = Writers(log)
        self._inodes: dict[str, Original] = {}
        """The regular files that were there before the program."""
        self._rivals: dict[str, Tables] = {}
        self._has_changed = False

    def before_open(self, path: str, flags: int) -> None:
        status = look_at(path)
        if status is None:
            if flags & os.O_CREAT and self._is_new(path):
                self.writers.expect(path, opens=True)
            return
        is_taken = flags & os.O_CREAT and flags & os.O_EXCL
        writes = flags & (os.O_ACCMODE | os.O_TRUNC)
        if is_taken or not writes or not self._is_writable(path, status) or not self._note(path):
            return
        if flags & os.O_TRUNC:
            self._keep_from_truncation(path, status)
        elif flags & (os.O_ACCMODE | os.O_APPEND) != os.O_WRONLY | os.O_APPEND:
            self._keep_content(path, status)  # to undo an append, the old size is enough
        self.writers.expect_open(path, writes=bool(flags & os.O_ACCMODE))

    def before_resize(self, path: str) -> None:
        status = look_at(path)
        if status and stat.S_ISREG(status.st_mode) and self._note(path):
            self._keep_content(path, status)
            self.writers.expect_attributes(path)

    def before_attributes(self, path: str) -> None:
        if look_at(path) and self._note(path):
            self.writers.expect_attributes(path)

    def before_create(self, path: str) -> None:
        if not look_at(path) and self._is_new(path):
            self.writers.expect(path)

    def before_link(self, path: str, new_path: str) -> None:
        if not look_at(new_path):
            if look_at(path) and self._note(path):  # it can now be written under the other name
                self.writers.give_up(path)
            self.before_create(new_path)

    def before_remove(self, path: str, is_folder: bool) -> None:
        status = look_at(path)
        if not status or stat.S_ISDIR(status.st_mode) != is_folder or not _may_change_name(path):
            return
        if self._note(path):
            self._keep_name(path, status, is_doomed=True)
            self.writers.expect(path)

    def before_rename(self, path: str, new_path: str, exchanges: bool = False) -> None:
        status, replaced = look_at(path), look_at(new_path)
        if not status or not _may_change_name(path) or not _may_change_name(new_path):
            return
        if status.st_dev != os.stat(os.path.dirname(new_path)).st_dev:
            return
        moves = [(path, new_path), (new_path, path)] if exchanges else [(path, new_path)]
        for old, new in moves:
            for inner in _tree(old):
                if (moved := look_at(old + inner)) and self._note(old + inner):
                    self._keep_name(old + inner, moved, is_doomed=False)
                    self.writers.track(old + inner)
                if self._note(new + inner):
                    self.writers.track(new + inner)
        if replaced and not exchanges and new_path in self._log.originals:
            is_doomed = not stat.S_ISDIR(status.st_mode) and not os.path.samestat(status, replaced)
            self._keep_name(new_path, replaced, is_doomed=is_doomed)
        for each in (path, new_path):
            if each in self._log.originals:
                self.writers.expect(each)
                if exchanges:
                    self.writers.give_up(each)

    def before_resize_removed(self, status: os.stat_result) -> None:
        """An original that the program has removed, and still has open to append."""
        if self._is_linked(status):
            self._keep_content(self._log.links[inode_of(status)], status)

    def before_unseen_writes(self, path: str, flags: int) -> None:
        """A library will open, replace or remove it, in calls that nobody reports."""
        self.before_open(path, flags)
        if path in self._log.originals:
            if status := look_at(path):
                self._keep_name(path, status, is_doomed=False)
            self.writers.give_up(path)

    def is_fixed(self, path: str) -> bool:
        """Whether a path that the program reads says nothing about the program."""
        is_ours = is_under(path, self._places.ours)
        return is_ours or "/__pycache__" in path or self._places.is_ignored(path)

    def is_scratch(self, path: str) -> bool:
        return bool(self._places.scratch_root(path)) or not self._is_lasting(path)

    def _is_new(self, path: str) -> bool:
        if self._places.is_bytecode(path) and not self._places.is_installed(path):
            raise Denial  # Python does without, and no two releases fight over the folder
        return _may_change_name(path) and self._note(path)

    def _is_writable(self, path: str, status: os.stat_result) -> bool:
        return stat.S_ISREG(status.st_mode) and os.access(path, os.W_OK)

    def _note(self, path: str) -> bool:
        """False for a path that is none of our business."""
        log = self._log
        if path in log.originals:
            if was_changed_by_others(log, path):
                self._start_afresh(path)
            log.drop("left", path)
            return True
        if os.path.dirname(path) == log.folder or self._places.is_ignored(path):
            return False
        if is_under(path, [os.path.dirname(log.folder), *log.stores]):
            raise Refusal(f"it was about to change {path}, where its files' originals are kept")
        if self._is_download(path):
            log.put("downloads", path, True)
        elif not self._places.scratch_root(path):
            self._claim(path)
        log.put("originals", path, self._describe(path))
        return True

    def _describe(self, path: str) -> Original | None:
        status = look_at(path)
        # Under a folder that is about to be moved here, a link may lead anywhere for now.
        if not status or os.path.realpath(os.path.dirname(path)) != os.path.dirname(path):
            return None
        if stat.S_ISREG(status.st_mode):
            return self._inodes.setdefault(inode_of(status), describe(path, status))
        return describe(path, status)

    def _start_afresh(self, path: str) -> None:
        """What another process has left there is now what must come back."""
        log, status = self._log, look_at(path)
        if status is None:
            log.drop("foreign", path)
            return
        if path not in log.superseded:
            first = log.originals[path] and Original(*log.originals[path])
            kept = first and (log.copies.get(first.inode) or log.links.get(first.inode))
            log.put("superseded", path, [first, kept])
        self._inodes.pop(inode_of(status), None)
        log.drop("copies", inode_of(status))
        log.put("originals", path, self._describe(path))
        log.drop("foreign", path)

    def _is_download(self, path: str) -> bool:
        if not self._places.is_cache(path) or look_at(path) or self._has_reached(READ_BACK_FILE):
            return False
        return is_under(path, self._places.library_caches) or not self._has_reached(TRAINED_FILE)

    def _has_reached(self, mark: str) -> bool:
        return os.path.exists(os.path.join(self._log.folder, mark))

    def _claim(self, path: str) -> None:
        """Two journals of one file would each take the other's trial for the original."""
        running, own = os.path.split(self._log.folder)
        for name in set(os.listdir(running)) - {own} if not self._places.is_cache(path) else ():
            rival = self._rivals.setdefault(name, Tables(os.path.join(running, name)))
            with contextlib.suppress(OSError):  # it has just ended
                rival.catch_up()
                if path in rival.originals and not os.path.isdir(path):
                    raise Refusal(
                        f"another run of torchleak is changing {path}; wait until that one ends"
                    )
        if not self._has_changed and self._is_lasting(path):
            self._has_changed = True
            Path(self._log.folder, CHANGED_FILE).touch()

    def _is_lasting(self, path: str) -> bool:
        """Not the file with which `tempfile` tries its folder."""
        is_a_try = os.path.dirname(path) == self._places.temporary and not look_at(path)
        return not (is_a_try and len(os.path.basename(path)) == 8)

    def _is_unkept(self, status: os.stat_result) -> bool:
        inode = inode_of(status)
        return (
            stat.S_ISREG(status.st_mode) and inode in self._inodes and inode not in self._log.copies
        )

    def _keep_content(self, path: str, status: os.stat_result) -> None:
        if self._is_unkept(status):
            self._log.put("copies", inode_of(status), self._store.copy(path))

    def _keep_from_truncation(self, path: str, status: os.stat_result) -> None:
        """A small file keeps its inode, on which another process may hold a lock."""
        if not self._is_unkept(status):
            return
        ways = [self._keep_content, self._swap_for_an_empty_file]
        first, second = ways if status.st_size <= SMALL_BYTES else ways[::-1]
        try:
            first(path, status)
        except OSError:
            second(path, status)

    def _keep_name(self, path: str, status: os.stat_result, *, is_doomed: bool) -> None:
        if stat.S_ISDIR(status.st_mode):
            if any(is_under(folder, [path]) for folder in (self._log.folder, *self._log.stores)):
                raise Refusal(f"it was about to move {path}, where its files' originals are kept")
        elif self._is_original(path, status) and not self._is_linked(status):
            try:
                os.link(path, name := self._store.name_beside(path), follow_symlinks=False)
                self._log.put("links", inode_of(status), name)
            except OSError:  # the file system has no links, or the file is another user's
                if not stat.S_ISREG(status.st_mode):
                    raise
                if is_doomed:
                    self._keep_from_truncation(path, status)
                else:
                    self._keep_content(path, status)

    def _is_original(self, path: str, status: os.stat_result) -> bool:
        """A symbolic link needs no keeping: its target is in the log."""
        if stat.S_ISREG(status.st_mode):
            return inode_of(status) in self._inodes
        original = self._log.originals[path]
        is_same = original and Original(*original).inode == inode_of(status)
        return bool(is_same) and not stat.S_ISLNK(status.st_mode)

    def _is_linked(self, status: os.stat_result) -> bool:
        return os.path.lexists(self._log.links.get(inode_of(status), ""))

    def _swap_for_an_empty_file(self, path: str, status: os.stat_result) -> None:
        attributes, empty = describe(path, status), self._store.name_beside(path)
        Path(empty).touch()
        set_attributes(empty, attributes)
        self.writers.expect(path)
        if not self._is_linked(status):
            self._log.put("links", inode_of(status), name := self._store.name_beside(path))
            os.rename(path, name)
            self.writers.expect(path)
        os.rename(empty, path)


def _may_change_name(path: str) -> bool:
    return os.access(os.path.dirname(path), os.W_OK | os.X_OK)


def _tree(top: str) -> Iterator[str]:
    """What follows `top` in the paths of all that lies in it, after an empty text for itself."""
    yield ""
    if not os.path.islink(top):
        for folder, folders, files in os.walk(top):
            yield from (os.path.join(folder, name)[len(top) :] for name in (*folders, *files))
