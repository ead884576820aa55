"""What a user's own asv benchmarks gave: `_own/<machine>/<release>.jsonl`, a line for each."""

import hashlib
import json
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec
from filelock import FileLock

from torchleak.records.ownership import LOCK_FILE, refuse_foreign
from torchleak.support.files import write_atomically
from torchleak.support.progress import log

_FOLDER = "_own"  # no machine can have this name
_LONGEST_NAME = 100  # it is part of a file's name

Numbers = list[bool | int | float | None] | None
"""One for each set of parameters. NaN was skipped, and None failed."""


class AsvDescription(msgspec.Struct, omit_defaults=True):
    """An entry of asv's benchmarks.json."""

    name: str
    code: str
    type: str
    unit: str
    version: str
    param_names: list[str]
    params: list[list[str]]
    pretty_name: str | None = None


class AsvRow(msgspec.Struct, omit_defaults=True):
    """The columns of asv's result files."""

    started_at: int
    duration: float
    result: Numbers = None
    stats_ci_99_a: Numbers = None
    stats_ci_99_b: Numbers = None
    stats_q_25: Numbers = None
    stats_q_75: Numbers = None
    stats_number: Numbers = None
    stats_repeat: Numbers = None
    samples: list[list[float] | None] | None = None


class MatrixEntry(msgspec.Struct, frozen=True, omit_defaults=True):
    """One combination of asv's `matrix`, as written there."""

    requirements: dict[str, str] = {}
    variables: dict[str, str] = {}

    @property
    def name(self) -> str:
        """asv's name for the environment, which stands for that of every release."""
        pairs = (*sorted(self.requirements.items()), *sorted(self.variables.items()))
        name = "-".join(["wheels", *map("".join, pairs)])
        plain = re.sub(r"[^A-Za-z0-9.+_-]", "_", name)[:_LONGEST_NAME]
        digest = hashlib.sha256(ascii(name).encode()).hexdigest()[:6]
        return name if plain == name else f"{plain}-{digest}"


class OwnResult(msgspec.Struct, omit_defaults=True):
    benchmark: AsvDescription
    row: AsvRow
    matrix: MatrixEntry = MatrixEntry()
    packages: dict[str, str] = {}
    """The version of each that the matrix named or brought in."""
    build_id: str = ""

    @property
    def key(self) -> tuple[str, str, str]:
        return self.benchmark.name, self.matrix.name, self.build_id


_ByKey = dict[tuple[str, str, str], OwnResult]


def own_results(results: Path) -> Iterator[tuple[str, str, list[OwnResult]]]:
    """Each machine and release that has some."""
    for path in sorted((results / _FOLDER).glob("*/*.jsonl")):
        found, unreadable = _read(path)
        if unreadable:
            log.info(f"{path}: skipped {len(unreadable)} unreadable line(s); the rest was loaded.")
        if found:
            yield path.parent.name, path.stem, list(found.values())


def keep_own(results: Path, machine: str, release: str, offered: Iterable[OwnResult]) -> int:
    """How many of them were newer than what was kept."""
    newer = 0
    with _editing(results, machine, release) as kept:
        for result in offered:
            rival = kept.get(result.key)
            if rival is None or result.row.started_at > rival.row.started_at:
                kept[result.key] = result
                newer += 1
    return newer


def drop_own(results: Path, machine: str, release: str, result: OwnResult) -> None:
    with _editing(results, machine, release) as kept:
        kept.pop(result.key, None)


@contextmanager
def _editing(results: Path, machine: str, release: str) -> Iterator[_ByKey]:
    refuse_foreign(results)
    path = results / _FOLDER / machine / f"{release}.jsonl"
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_name(LOCK_FILE)):
        kept, unreadable = _read(path)
        yield kept
        # Not msgspec's encoder, which would turn NaN into null: a skip into a failure.
        lines = [json.dumps(msgspec.to_builtins(kept[key])).encode() for key in sorted(kept)]
        write_atomically(path, b"".join(line + b"\n" for line in (*lines, *unreadable)))


def _read(path: Path) -> tuple[_ByKey, list[bytes]]:
    found, unreadable = {}, []
    for line in path.read_bytes().splitlines() if path.is_file() else []:
        try:
            result = msgspec.convert(json.loads(line), OwnResult)
            found[result.key] = result
        except (ValueError, msgspec.ValidationError, RecursionError):
            unreadable.append(line)
    return found, unreadable
