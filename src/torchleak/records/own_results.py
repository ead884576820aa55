"""What a user's own asv benchmarks gave: `_own/<machine>/<release>.jsonl`, a line for each."""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec
from filelock import FileLock

from torchleak.records.ownership import LOCK_FILE, refuse_foreign
from torchleak.support.files import write_atomically
from torchleak.support.progress import log

_FOLDER = "_own"  # no machine can have this name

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


class OwnResult(msgspec.Struct):
    benchmark: AsvDescription
    row: AsvRow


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
            rival = kept.get(result.benchmark.name)
            if rival is None or result.row.started_at > rival.row.started_at:
                kept[result.benchmark.name] = result
                newer += 1
    return newer


def drop_own(results: Path, machine: str, release: str, name: str) -> None:
    with _editing(results, machine, release) as kept:
        kept.pop(name, None)


@contextmanager
def _editing(results: Path, machine: str, release: str) -> Iterator[dict[str, OwnResult]]:
    refuse_foreign(results)
    path = results / _FOLDER / machine / f"{release}.jsonl"
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_name(LOCK_FILE)):
        kept, unreadable = _read(path)
        yield kept
        # Not msgspec's encoder, which would turn NaN into null: a skip into a failure.
        lines = [json.dumps(msgspec.to_builtins(kept[name])).encode() for name in sorted(kept)]
        write_atomically(path, b"".join(line + b"\n" for line in (*lines, *unreadable)))


def _read(path: Path) -> tuple[dict[str, OwnResult], list[bytes]]:
    found, unreadable = {}, []
    for line in path.read_bytes().splitlines() if path.is_file() else []:
        try:
            result = msgspec.convert(json.loads(line), OwnResult)
            found[result.benchmark.name] = result
        except (ValueError, msgspec.ValidationError, RecursionError):
            unreadable.append(line)
    return found, unreadable
