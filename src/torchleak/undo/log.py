"""The journal's tables. Each change is on disk before it takes effect, so a kill loses none."""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
from typing import Any

LOG_FILE, RESERVE_FILE = "log", "reserve"
RESERVED_BYTES, _BYTES_FREED_AT_ONCE = 128 << 10, 8 << 10
"""Held back, so that a disk that the program has filled still takes the restore's records."""


class Tables:
    """Paths are absolute, with no symbolic link before their last part."""

    def __init__(self, folder: str) -> None:
        self.folder = folder
        self.path = os.path.join(folder, LOG_FILE)
        self.about: dict[str, Any] = {}
        self.originals: dict[str, Any] = {}
        """Path: what was there before the program first touched it, or None."""
        self.links: dict[str, str] = {}
        """Inode: another name for it, in a store. It may be listed just before it exists."""
        self.copies: dict[str, str] = {}
        """Inode: a copy of its content, in a store."""
        self.appended: dict[str, bool] = {}
        """Inodes that the program has opened to append to."""
        self.left: dict[str, Any] = {}
        """Path: its fingerprint when the program was done with it. Not listed while in use."""
        self.foreign: dict[str, bool] = {}
        """Paths that another process has written since the program did."""
        self.superseded: dict[str, str | None] = {}
        """Path: its first original in a store, once another process's version has that role."""
        self.downloads: dict[str, bool] = {}
        """New paths that stay."""
        self.stores: dict[str, bool] = {}
        """Our folders on other file systems than the journal's."""
        self._read_up_to = 0

    def catch_up(self) -> None:
        with open(self.path, "rb") as file:
            file.seek(self._read_up_to)
            lines = file.read().split(b"\n")[:-1]
        for line in lines:
            self._read_up_to += len(line) + 1
            with contextlib.suppress(ValueError):  # cut short by a full disk
                self._apply(*json.loads(line))

    def _apply(self, table: str, key: str, *value: object) -> None:
        if value:
            getattr(self, table)[key] = value[0]
        else:
            getattr(self, table).pop(key, None)


class Log(Tables):
    """One process at a time writes it, and this waits for its turn."""

    def __init__(self, folder: str) -> None:
        super().__init__(folder)
        self._file = os.open(self.path, os.O_WRONLY | os.O_APPEND)
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX)
            self.catch_up()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        os.close(self._file)

    def put(self, table: str, key: str, value: object) -> None:
        self._append(table, key, value)

    def drop(self, table: str, key: str) -> None:
        if key in getattr(self, table):
            self._append(table, key)

    def put_if_room(self, table: str, key: str, *value: object) -> None:
        """For what is true whether or not the disk takes it. With no value, the key is dropped."""
        try:
            with contextlib.suppress(OSError):
                self._append(table, key, *value)
                return
            reserve = os.path.join(self.folder, RESERVE_FILE)
            os.truncate(reserve, max(0, os.path.getsize(reserve) - _BYTES_FREED_AT_ONCE))
            self._append(table, key, *value)
        except OSError:
            self._apply(table, key, *value)

    def beat(self) -> None:
        """After a crash, the log's time tells the program's writes from later ones."""
        with contextlib.suppress(OSError):
            os.utime(self._file)

    def _append(self, *record: Any) -> None:
        data = f"\n{json.dumps(record)}\n".encode()
        while data:
            data = data[os.write(self._file, data) :]
        self._apply(*record)
