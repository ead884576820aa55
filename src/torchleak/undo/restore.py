"""Puts back what a journal kept. It can be cut short at any point, and begun again."""

from __future__ import annotations

import contextlib
import functools
import os
import shutil
import stat
from dataclasses import dataclass, field
from typing import Callable, Iterable, Iterator

from torchleak.undo.files import (
    Original,
    allow_owner,
    copy_content,
    differences,
    inode_of,
    look_at,
    set_attributes,
    write_back,
)
from torchleak.undo.log import Log
from torchleak.undo.places import Places
from torchleak.undo.processes import inodes_being_written
from torchleak.undo.shelf import Shelf
from torchleak.undo.writers import fingerprint, was_changed_by_others

# How long a killed program's last write may come after the log's last beat.
_SLACK_NANOSECONDS = 250_000_000


@dataclass
class Outcome:
    put_back: list[str] = field(default_factory=list)
    taken_away: list[str] = field(default_factory=list)
    set_aside_in: list[str] = field(default_factory=list)
    dropped: list[str] = field(default_factory=list)
    """Taken away, with no room to set them aside."""
    left_to_others: dict[str, str | None] = field(default_factory=dict)
    """Another process wrote these too. With each, where its original now is, if there is one."""
    failures: dict[str, str] = field(default_factory=dict)


def restore(log: Log, shelf: Shelf, *, after_crash: bool) -> Outcome:
    """No process of the program may be running."""
    return _Restoration(log, shelf).run(after_crash)


class _Restoration:
    def __init__(self, log: Log, shelf: Shelf) -> None:
        self._log, self._shelf = log, shelf
        self._places = Places(*log.about["places"])
        self._originals = {
            path: fields and Original(*fields) for path, fields in sorted(log.originals.items())
        }
        self._paths: dict[str, list[str]] = {}
        """Inode: the paths whose original it is."""
        for path, original in self._originals.items():
            if original and not stat.S_ISDIR(original.mode):
                self._paths.setdefault(original.inode, []).append(path)
        self._outcome = Outcome()
        self._put_back: set[str] = set()
        self._foreign: set[str] = set()
        self._shared: set[str] = set()
        """Inodes that another process has written, under whatever name."""

    def run(self, after_crash: bool) -> Outcome:
        self._each(self._open_folder, self._originals)
        self._seal(after_crash)
        self._each(self._look_for_others, self._originals)
        paths = [path for path in self._originals if path not in self._foreign]
        self._undo(paths)
        if self._outcome.failures:  # on a full disk, one file may have made room for another
            self._outcome.failures = {}
            self._each(self._open_folder, paths)
            self._undo([path for path in paths if path not in self._foreign])
        self._each(self._leave_to_others, sorted({*self._foreign, *self._log.superseded}))
        self._outcome.put_back = sorted(self._put_back)
        self._outcome.set_aside_in = self._shelf.used
        return self._outcome

    def _undo(self, paths: list[str]) -> None:
        self._each(self._take_away, reversed(paths))
        self._each(self._put_name_back, paths)
        self._each(self._put_content_back, paths)
        self._each(self._put_attributes_back, reversed(paths))

    def _each(self, act: Callable[[str], None], paths: Iterable[str]) -> None:
        for path in paths:
            try:
                if path not in self._outcome.failures:
                    act(path)
            except OSError as error:
                self._outcome.failures[path] = error.strerror or str(error)

    def _seal(self, after_crash: bool) -> None:
        """Whatever changes from here on is not the program's doing."""
        log = self._log
        if after_crash and "ended" not in log.about:  # the records below change the log's time
            log.put_if_room("about", "ended", os.stat(log.path).st_mtime_ns + _SLACK_NANOSECONDS)
        for path in self._originals:
            status, left = _look_at(path), log.left.get(path)
            if left is not None and (len(left) > 1 or not status or stat.S_ISDIR(status.st_mode)):
                continue
            if after_crash and status and not stat.S_ISDIR(status.st_mode):
                changed = status.st_ctime_ns if left is None else status.st_mtime_ns
                if changed > log.about["ended"]:
                    log.put_if_room("foreign", path, True)
            if not was_changed_by_others(log, path):
                log.put_if_room("left", path, fingerprint(path) if status else ["absent"])
        log.put_if_room("about", "ended")

    @functools.cached_property
    def _being_written(self) -> set[str]:
        return inodes_being_written()

    def _look_for_others(self, path: str) -> None:
        """Where nothing is left, putting the original back overwrites nothing."""
        status, original = _look_at(path), self._originals[path]
        if status is None or path in self._log.downloads:
            return
        # With no copy to compare it with, a file may have been written for all we can see.
        if original and self._is_original(path, status, original):
            is_known = original.inode in self._log.copies or not stat.S_ISREG(original.mode)
            if is_known and not self._content_differs(path, status, original):
                return
        if was_changed_by_others(self._log, path) or inode_of(status) in self._being_written:
            self._foreign.add(path)
            self._shared.add(inode_of(status))

    def _open_folder(self, path: str) -> None:
        status = _look_at(path)
        if status and stat.S_ISDIR(status.st_mode):
            with contextlib.suppress(PermissionError):
                allow_owner(path, stat.S_IRWXU)

    def _is_original(self, path: str, status: os.stat_result, original: Original) -> bool:
        if stat.S_IFMT(status.st_mode) != stat.S_IFMT(original.mode):
            return False
        if stat.S_ISLNK(status.st_mode) and os.readlink(path) != original.target:
            return False
        # One that was not kept never lost its name, whatever number the file system now gives it.
        return status.st_ino == original.number or not self._kept(original)

    def _kept(self, original: Original) -> str | None:
        names = (table.get(original.inode) for table in (self._log.links, self._log.copies))
        kept = (name for name in names if name and os.path.lexists(name))
        return None if stat.S_ISDIR(original.mode) else next(kept, None)

    def _content_differs(self, path: str, status: os.stat_result, original: Original) -> bool:
        if not stat.S_ISREG(status.st_mode):
            return False
        copy = self._log.copies.get(original.inode)
        if copy is None:
            return status.st_size > original.size and original.inode in self._log.appended
        try:
            return status.st_size != original.size or any(differences(copy, path, original.size))
        except PermissionError:
            return True

    def _take_away(self, path: str) -> None:
        status, original = _look_at(path), self._originals[path]
        if status is None or (original and self._is_original(path, status, original)):
            return
        is_an_original = not stat.S_ISDIR(status.st_mode) and inode_of(status) in self._paths
        is_kept = is_an_original and os.path.lexists(self._log.links.get(inode_of(status), ""))
        if path in self._log.downloads and not is_an_original:
            return
        scratch = self._places.scratch_root(path)
        is_scratch = scratch in self._originals and not self._originals[scratch]
        if stat.S_ISDIR(status.st_mode):
            if original is None and os.listdir(path):  # downloads, or another process's files
                return
            os.rmdir(path)
        elif is_kept or is_scratch or not stat.S_ISREG(status.st_mode):
            os.unlink(path)
        elif not self._shelf.set_aside(path):
            self._outcome.dropped.append(path)
        if original is None and not is_scratch:
            self._outcome.taken_away.append(path)

    def _put_name_back(self, path: str) -> None:
        original = self._originals[path]
        if original is None or _look_at(path):
            return
        os.makedirs(os.path.dirname(path), exist_ok=True)
        if os.path.realpath(os.path.dirname(path)) != os.path.dirname(path):
            raise OSError(0, "another process has put a link in place of its folder")
        kept = self._kept(original)
        if stat.S_ISREG(original.mode) and kept is None:
            twins = (each for each in self._paths[original.inode] if each in self._put_back)
            if (kept := next(twins, None)) is None:  # the program did not remove it
                return
        with self._writing([path]):
            self._make(path, original, kept)
        self._put_back.add(path)

    def _make(self, path: str, original: Original, kept: str | None) -> None:
        if stat.S_ISDIR(original.mode):
            os.mkdir(path, 0o700)
        elif kept is None and stat.S_ISLNK(original.mode):
            os.symlink(original.target, path)
        elif kept is None:
            os.mknod(path, original.mode)
        elif kept != self._log.links.get(original.inode):
            copy_content(kept, path, self._log.beat)
        else:
            try:
                os.link(kept, path, follow_symlinks=False)
            except OSError:
                os.rename(kept, path)

    def _put_content_back(self, path: str) -> None:
        status, original = _look_at(path), self._originals[path]
        if not status or not original or not self._content_differs(path, status, original):
            return
        if inode_of(status) in self._shared or inode_of(status) in self._being_written:
            self._foreign.add(path)
            self._shared.add(inode_of(status))
            return
        with self._writing(self._paths[original.inode]):
            allow_owner(path, stat.S_IRUSR | stat.S_IWUSR)
            self._shelf.set_copy_aside(path)
            self._log.beat()
            write_back(self._log.copies.get(original.inode), path, original.size, self._log.beat)
        self._put_back.add(path)

    @contextlib.contextmanager
    def _writing(self, paths: list[str]) -> Iterator[None]:
        """If we are killed in it, the next try must not take our writes for another process's."""
        paths = [path for path in paths if path not in self._foreign]
        for path in paths:
            self._log.put_if_room("left", path)
        try:
            yield
        finally:
            for path in paths:
                self._log.put_if_room("left", path, fingerprint(path))

    def _put_attributes_back(self, path: str) -> None:
        status, original = _look_at(path), self._originals[path]
        if not status or not original or inode_of(status) in self._shared:
            return
        if stat.S_ISDIR(status.st_mode) and path not in self._put_back:
            original = original._replace(modified=status.st_mtime_ns)  # others' files count too
        elif stat.S_ISREG(status.st_mode) and status.st_size != original.size:
            return  # another process has written it
        with self._writing(self._paths.get(original.inode, [])):
            if set_attributes(path, original):
                self._put_back.add(path)

    def _leave_to_others(self, path: str) -> None:
        original = self._originals[path]
        kept = original and (self._log.copies.get(original.inode) or self._kept(original))
        if path in self._log.superseded:
            kept = self._log.superseded[path]
        if self._places.scratch_root(path) and original is None:
            return
        place = self._shelf.place_for_original(path, kept) if kept else None
        if kept and place and os.path.lexists(kept):
            try:
                # Another name of it may still have to be put back.
                os.link(kept, place, follow_symlinks=False)
            except OSError:
                shutil.move(kept, place)
        self._outcome.left_to_others[path] = place


def _look_at(path: str) -> os.stat_result | None:
    """Never through a link that the program has put in place of a folder."""
    folder = os.path.dirname(path)
    status = look_at(path)  # first, since most of a loader's many segments are gone by now
    return status if status and os.path.realpath(folder) == folder else None
