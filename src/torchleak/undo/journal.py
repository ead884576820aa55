"""Told of each change before it happens, it keeps what the change would destroy."""

from __future__ import annotations

import contextlib
import os
import stat
from pathlib import Path
from typing import Iterator

from torchleak.protocol.jobs import CHANGED_FILE, READ_BACK_FILE, TRAINED_FILE
from torchleak.undo.files import look_at
from torchleak.undo.inotify import ATTRIB, CREATE, DELETE, MODIFY, MOVED_FROM, MOVED_TO, OPEN
from torchleak.undo.log import Log, Tables
from torchleak.undo.originals import Originals
from torchleak.undo.places import Places, is_under
from torchleak.undo.writers import Writers, was_changed_by_others


class Refusal(Exception):
    """The program must end before it does this. The text says why, and the way out."""


class Denial(Exception):
    """The call fails as it would in a read-only folder, and the program goes on."""


class Journal:
    """A call that is bound to fail is left out: it changes nothing, and no event would end it."""

    def __init__(self, log: Log) -> None:
        self._log, self._places = log, Places(*log.about["places"])
        self.writers = Writers(log)
        self._originals = Originals(log, self.writers)
        self._rivals: dict[str, Tables] = {}
        self._has_changed = False

    def before_open(self, path: str, flags: int) -> None:
        status, opens = look_at(path), bool(flags & os.O_ACCMODE)
        if status is None:
            if flags & os.O_CREAT and self._is_new(path):
                self.writers.expect(path, CREATE, opens=opens)
            return
        fails = flags & os.O_DIRECTORY or (flags & os.O_CREAT and flags & os.O_EXCL)
        writes = opens or flags & os.O_TRUNC
        if fails or not writes or not _is_writable(path, status) or not self._note(path):
            return
        if flags & os.O_TRUNC:
            self._originals.keep_from_truncation(path, status)
        elif flags & (os.O_ACCMODE | os.O_APPEND) == os.O_WRONLY | os.O_APPEND:
            self._originals.keep_size(status)
        else:
            self._originals.keep_content(path, status)
        self.writers.expect(path, OPEN if opens else MODIFY, opens=opens)
        use = self.writers.track(path)
        if (
            opens
            and use.is_followed
            and not use.has_other_names
            and path not in self._log.downloads
        ):
            status = os.lstat(path)  # an empty file may have taken its place
            self.writers.reopenings[status.st_dev, status.st_ino, flags] = path

    def before_resize(self, path: str) -> None:
        status = look_at(path)
        if status and stat.S_ISREG(status.st_mode) and self._note(path):
            self._originals.keep_content(path, status)
            self.writers.expect(path, MODIFY)

    def before_attributes(self, path: str) -> None:
        if look_at(path) and self._note(path):
            self.writers.expect(path, ATTRIB | MODIFY)

    def before_create(self, path: str) -> None:
        if not look_at(path) and self._is_new(path):
            self.writers.expect(path, CREATE)

    def before_link(self, path: str | None, new_path: str) -> None:
        """`path` is None for a file with no name, such as one opened with O_TMPFILE."""
        status = look_at(path) if path else None
        if look_at(new_path) or (path and (not status or stat.S_ISDIR(status.st_mode))):
            return
        self.before_create(new_path)
        for each in (path, new_path) if _may_change_name(new_path) else ():
            if each and self._note(each):
                self.writers.track(each).has_other_names = True

    def before_remove(self, path: str, is_folder: bool) -> None:
        status = look_at(path)
        if status and _may_remove(path, status, is_folder) and self._note(path):
            self._originals.keep_name(path, status, is_doomed=True)
            self.writers.expect(path, DELETE)

    def before_rename(self, path: str, new_path: str, exchanges: bool = False) -> None:
        if not _renames(path, new_path, exchanges):
            return
        tops = [(path, new_path), (new_path, path)] if exchanges else [(path, new_path)]
        if any(is_under(self._log.folder, [old]) for old, _ in tops):
            raise Refusal(f"it was about to move {path}, where its files' originals are kept")
        moves = {old + inner: new + inner for old, new in tops for inner in _tree(old)}
        for each in (*moves, *moves.values()):
            if self._note(each):
                self.writers.track(each)
        for each in (*moves, new_path):
            if each in self._log.originals and (status := look_at(each)):
                self._originals.keep_name(each, status, is_doomed=each not in moves)
        for old, new in tops:
            for each, mask in ((old, MOVED_FROM), (new, MOVED_TO)):
                if each in self._log.originals:
                    self.writers.expect(each, mask, moves=moves)

    def before_writing_removed(self, link: str, has_event: bool) -> None:
        """It may be an original. `link` is that of a descriptor, in /proc."""
        self._originals.keep_removed_content(os.stat(link))
        # A change of size or attributes is reported under the name that the file last had.
        path = os.readlink(link).rpartition(" (deleted)")[0]
        if has_event and path in self._log.originals and self._note(path):
            self.writers.expect(path, ATTRIB | MODIFY)

    def before_unseen_writes(self, path: str, flags: int) -> None:
        """A library will open, replace or remove it, in calls that nobody reports."""
        self.before_open(path, flags)
        if _may_change_name(path) and self._note(path) and (status := look_at(path)):
            self._originals.keep_name(path, status, is_doomed=False)
        self.writers.give_up(path)

    def is_fixed(self, path: str) -> bool:
        """Whether a path that the program reads says nothing about the program."""
        is_ours = is_under(path, self._places.ours)
        return is_ours or "/__pycache__" in path or self._places.is_ignored(path)

    def is_scratch(self, path: str) -> bool:
        return bool(self._places.scratch_root(path)) or not self._is_lasting(path)

    def _is_new(self, path: str) -> bool:
        if self._places.is_fresh_bytecode(path):
            raise Denial  # Python does without, and no two releases fight over the folder
        return _may_change_name(path) and self._note(path)

    def _note(self, path: str) -> bool:
        """False for a path that is none of our business."""
        log = self._log
        if path in log.originals:
            if was_changed_by_others(log, path):
                if status := look_at(path):
                    self._originals.record_again(path, status)
                log.drop("foreign", path)
            log.drop("left", path)
            if path in log.downloads and not self._takes_downloads(path):
                log.drop("downloads", path)
            return True
        if os.path.dirname(path) == log.folder or self._places.is_ignored(path):
            return False
        if is_under(path, [os.path.dirname(log.folder), *log.stores]):
            raise Refusal(f"it was about to change {path}, where its files' originals are kept")
        if self._takes_downloads(path) and not look_at(path):
            log.put("downloads", path, True)
        elif not self._places.scratch_root(path):
            self._claim(path)
        self._originals.record(path)
        return True

    def _takes_downloads(self, path: str) -> bool:
        if not self._places.is_cache(path) or self._has_reached(READ_BACK_FILE):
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


def _is_writable(path: str, status: os.stat_result) -> bool:
    return stat.S_ISREG(status.st_mode) and os.access(path, os.W_OK)


def _may_change_name(path: str) -> bool:
    return os.access(os.path.dirname(path) + os.sep, os.W_OK | os.X_OK)


def _may_remove(path: str, status: os.stat_result, is_folder: bool) -> bool:
    if stat.S_ISDIR(status.st_mode) != is_folder or not _may_change_name(path):
        return False
    if is_folder:
        with contextlib.suppress(PermissionError), os.scandir(path) as entries:
            return not any(entries)
    return True


def _renames(path: str, new_path: str, exchanges: bool) -> bool:
    status, replaced = look_at(path), look_at(new_path)
    if not status or not _may_change_name(path) or not _may_change_name(new_path):
        return False
    # The folders' devices, since on an overlay a file may have that of its layer.
    if len({os.stat(os.path.dirname(each)).st_dev for each in (path, new_path)}) > 1:
        return False
    if is_under(new_path, [path]) or is_under(path, [new_path]):
        return False
    if not replaced:
        return not exchanges
    if os.path.samestat(status, replaced) and status.st_nlink > 1:  # two names of one file
        return False
    return exchanges or _may_remove(new_path, replaced, stat.S_ISDIR(status.st_mode))


def _tree(top: str) -> Iterator[str]:
    """What follows `top` in the paths of all that lies in it, after an empty text for itself."""
    yield ""
    folders = [top] if stat.S_ISDIR(os.lstat(top).st_mode) else []
    for folder in folders:
        for entry in list(os.scandir(folder)):
            if stat.S_ISDIR(entry.stat(follow_symlinks=False).st_mode):
                folders.append(entry.path)
            yield entry.path[len(top) :]
