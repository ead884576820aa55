"""Which files in a results folder are torchleak's. Many projects have a results/ of their own."""

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Literal

import msgspec

from torchleak.support.errors import UsageError

BENCHMARKS_FILE = "benchmarks.json"
LOCK_FILE = ".records.lock"
RELEASE = re.compile(r"\d[A-Za-z0-9.+]{0,63}|unknown")

_OFFICIAL = re.compile(r"\d+\.\d+\.\d+")
_ONLY_OURS = re.compile(rf"{re.escape(LOCK_FILE)}|v{_OFFICIAL.pattern}-wheels\.json")
_USUAL = re.compile(
    rf"\..*|(machine\.json|{_OFFICIAL.pattern}\.jsonl|{_ONLY_OURS.pattern})(\.\w+\.damaged)?"
)
_OUR_BENCHMARK = re.compile(rb"\.track_leaked_bytes_per_step|import_torch\.time_import")
# A user's file may be of any size.
_READ_AT_MOST = 1 << 20


class _RecordHeader(msgspec.Struct):
    format: int
    kind: Literal["verdict", "timing"]


def record_files(folder: Path, release: str | None = None) -> list[Path]:
    """torchleak's files in a machine's folder. Somebody else's folder has none."""
    if not is_machine(folder):
        return []
    named = (path for path in _named_for_releases(folder) if release in (None, path.stem))
    return [path for path in named if _holds_records(path) or _is_damaged_record_file(path)]


def is_machine(folder: Path) -> bool:
    """It holds a record, or only our lock and derived files, as after a run stopped early."""
    names = [path.name for path in _children(folder)]
    return any(map(_holds_records, _named_for_releases(folder))) or (
        any(map(_ONLY_OURS.fullmatch, names)) and all(map(_USUAL.fullmatch, names))
    )


def lists_our_benchmarks(root: Path) -> bool:
    return bool(_OUR_BENCHMARK.search(_head(root / BENCHMARKS_FILE)))


def is_whole_json(content: bytes) -> bool:
    """A file with one of our names that is not valid JSON is taken to be ours, and damaged."""
    return _decodes(content, msgspec.Raw)


def is_foreign(root: Path) -> bool:
    """Whether torchleak has no claim on the folder at all."""
    if not os.path.isdir(root):
        return os.path.lexists(root)
    # Another process may just have made a machine's folder, which is then empty.
    filled = [p for p in _children(root) if not p.name.startswith(".") and not _is_empty(p)]
    return bool(filled) and not lists_our_benchmarks(root) and not any(map(is_machine, filled))


def refuse_foreign(root: Path) -> None:
    if is_foreign(root):
        raise ForeignResults(root)
    if os.path.lexists(root / BENCHMARKS_FILE) and not lists_our_benchmarks(root):
        raise ForeignResults(root / BENCHMARKS_FILE)


def refuse_foreign_machine(folder: Path) -> None:
    """Passes if a record of any release can be added here without touching another's file."""
    if os.path.lexists(folder) and not _is_empty(folder) and not is_machine(folder):
        raise ForeignResults(folder)
    for path in _children(folder):
        is_in_the_way = path.suffix == ".jsonl" and _OFFICIAL.fullmatch(path.stem)
        if is_in_the_way and not _holds_records(path) and not _is_damaged_record_file(path):
            raise ForeignResults(path)


class ForeignResults(UsageError):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.cause = f"{path} was not written by torchleak"

    def __str__(self) -> str:
        return f"{self.cause}, so it is left as it is. Name another folder with --results FOLDER."


def _named_for_releases(folder: Path) -> list[Path]:
    return [p for p in _children(folder) if p.suffix == ".jsonl" and RELEASE.fullmatch(p.stem)]


def _holds_records(path: Path) -> bool:
    return any(_decodes(line, _RecordHeader) for line in _head(path).splitlines())


def _is_damaged_record_file(path: Path) -> bool:
    is_ours_by_name = _OFFICIAL.fullmatch(path.stem) and os.path.isfile(path)
    return bool(is_ours_by_name) and not any(map(is_whole_json, _head(path).splitlines()))


def _decodes(content: bytes, form: type) -> bool:
    with suppress(msgspec.DecodeError, UnicodeError, RecursionError):
        msgspec.json.decode(content, type=form)
        return True
    return False


def _head(path: Path) -> bytes:
    if os.path.isfile(path):  # a pipe would never end
        with suppress(OSError), path.open("rb") as stream:
            return stream.read(_READ_AT_MOST).removeprefix(b"\xef\xbb\xbf")
    return b""


def _children(folder: Path) -> list[Path]:
    with suppress(OSError):
        return sorted(folder.iterdir())
    return []


def _is_empty(folder: Path) -> bool:
    with suppress(OSError):
        return not os.listdir(folder)
    return False
