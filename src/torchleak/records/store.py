"""A results folder: `<machine>/<release>.jsonl`, appended to under a lock."""

import hashlib
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

import msgspec
from filelock import BaseFileLock, FileLock

from torchleak.records.model import FORMAT, Entry, Record, Timing
from torchleak.records.ownership import (
    LOCK_FILE,
    RELEASE,
    record_files,
    refuse_foreign,
    refuse_foreign_machine,
)
from torchleak.records.privacy import anonymous
from torchleak.support.files import write_atomically
from torchleak.support.masking import Mask
from torchleak.support.progress import OnceLog, log

_DECODER = msgspec.json.Decoder(Record | Timing)


class _Versioned(msgspec.Struct):
    format: int
    kind: str


class RecordStore:
    """Reading writes nothing, and what somebody else wrote in the folder is never touched."""

    def __init__(self, root: Path, *, shares_root: bool = False) -> None:
        """With `shares_root`, machines may be added among somebody else's folders."""
        self.root = root
        self._shares_root = shares_root
        self._log = OnceLog()

    def machines(self) -> list[str]:
        return sorted(folder.name for folder in self.root.glob("*") if record_files(folder))

    def releases(self, machine: str) -> list[str]:
        """The stems of the machine's files, in no useful order."""
        return [path.stem for path in record_files(self.root / machine)]

    def refuse_foreign(self, machine: str) -> None:
        if not self._shares_root:
            refuse_foreign(self.root)
        refuse_foreign_machine(self.root / machine)

    def lock(self, machine: str) -> BaseFileLock:
        """Held by whoever writes in the machine's folder. One thread may take it twice."""
        self.refuse_foreign(machine)
        folder = self.root / machine
        folder.mkdir(parents=True, exist_ok=True)
        return FileLock(folder / LOCK_FILE, is_singleton=True)

    def load(self, machine: str, release: str | None = None) -> list[Entry]:
        """The entries of one release, or of all. What is damaged is named and skipped."""
        paths = record_files(self.root / machine, release)
        return [entry for path in paths for entry in self._load(path)]

    def repair(self, machine: str) -> None:
        """Set aside the files with damaged lines, and keep their sound records in use."""
        with self.lock(machine):
            for path in record_files(self.root / machine):
                _, sound, damaged = read_records(path)
                if damaged:
                    set_aside(path, sound)

    def append(self, machine: str, entries: Iterable[Entry]) -> None:
        by_release: dict[str, list[bytes]] = {}
        mask = Mask()
        for entry in entries:
            release = entry.torch if entry.torch and RELEASE.fullmatch(entry.torch) else "unknown"
            by_release.setdefault(release, []).append(msgspec.json.encode(anonymous(entry, mask)))
        with self.lock(machine):
            for release, lines in by_release.items():
                _append_lines(self.root / machine / f"{release}.jsonl", lines)

    def _load(self, path: Path) -> list[Entry]:
        entries, sound, damaged = read_records(path)
        if count := len(damaged):
            self._log.say(f"{path}: skipped {count} unreadable line(s); the rest was loaded.")
        if len(sound) > len(entries):
            advice = "upgrade torchleak to use them"
            self._log.say(f"{path}: some records are of a newer format; {advice}.")
        return entries


def read_records(path: Path) -> tuple[list[Entry], list[bytes], list[bytes]]:
    """The entries, the lines worth keeping, and the lines that are no records."""
    entries: list[Entry] = []
    sound, damaged = [], []
    lines = path.read_bytes().removeprefix(b"\xef\xbb\xbf").splitlines() if path.is_file() else []
    for line in filter(bytes.strip, lines):
        try:
            if msgspec.json.decode(line, type=_Versioned).format <= FORMAT:
                entries.append(_DECODER.decode(line))
            sound.append(line)
        except (msgspec.DecodeError, UnicodeError, RecursionError):
            damaged.append(line)
    return entries, sound, damaged


def set_aside(path: Path, sound: Sequence[bytes] = ()) -> None:
    """Keep a damaged file of ours under another name, and leave only its sound lines in place."""
    original = path.read_bytes()
    aside = path.with_name(f"{path.name}.{hashlib.sha256(original).hexdigest()[:6]}.damaged")
    write_atomically(aside, original)
    if sound:
        write_atomically(path, b"\n".join(sound) + b"\n")
    else:
        path.unlink()
    rest = f", and its {len(sound)} sound record(s) stay in use" if sound else ""
    log.info(f"{path} is damaged. It was set aside as {aside.name}{rest}.")


def _append_lines(path: Path, lines: list[bytes]) -> None:
    with path.open("a+b", buffering=0) as stream:
        size = stream.seek(0, os.SEEK_END)
        unfinished = size and os.pread(stream.fileno(), 1, size - 1) != b"\n"
        data = (b"\n" if unfinished else b"") + b"\n".join(lines) + b"\n"
        try:
            while data:
                data = data[stream.write(data) :]
        except OSError as error:
            stream.truncate(size)  # a full disk must not leave half a line
            error.filename = str(path)
            raise
