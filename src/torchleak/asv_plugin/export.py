"""Derives asv's JSON from the records. The same records always give the same bytes."""

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

from torchleak.asv_plugin.history import tag_of, timestamp
from torchleak.asv_plugin.noise import STATS, stats_of
from torchleak.asv_plugin.suite import Benchmark, benchmarks
from torchleak.history.entries import comparable
from torchleak.records.hardware import read_description, write_description
from torchleak.records.model import Entry, Record, Timing, best
from torchleak.records.ownership import BENCHMARKS_FILE, is_whole_json, refuse_foreign
from torchleak.records.store import RecordStore, set_aside
from torchleak.releases.table import is_release
from torchleak.support.estimate import Estimate
from torchleak.support.files import write_atomically
from torchleak.support.progress import log

ENVIRONMENT = "wheels"
"""asv's name for the one environment, which stands for each release's own."""

Rows = dict[str, dict[str, Any]]
"""One release's results: for each benchmark, its value in each of asv's columns."""

_COLUMNS = ("result", "params", "version", "started_at", *(f"stats_{name}" for name in STATS))
_FILE_FORMAT = 2


def export_results(results: Path) -> None:
    """Bring benchmarks.json and every machine's asv files up to date. Needs no torch."""
    refuse_foreign(results)
    store, suite = RecordStore(results), benchmarks()
    write_listing(results, [benchmark.describe() for benchmark in suite])
    for machine in store.machines():
        if any(map(is_release, store.releases(machine))):
            with store.lock(machine):
                store.repair(machine)
                entries = official_entries(store, machine)
                write_result_files(results / machine, entries, suite, {})
                if read_description(results / machine) is None:
                    system = max((entry.os for entry in entries), default="")
                    write_description(results / machine, {"os": system})


def official_entries(store: RecordStore, machine: str) -> list[Entry]:
    releases = filter(is_release, store.releases(machine))
    return [entry for r in releases for entry in store.load(machine, r) if entry.torch == r]


def write_listing(results: Path, described: Iterable[Mapping[str, Any]]) -> None:
    results.mkdir(parents=True, exist_ok=True)
    listing = {benchmark["name"]: benchmark for benchmark in described}
    _update(results / BENCHMARKS_FILE, {**listing, "version": _FILE_FORMAT})


def write_result_files(
    folder: Path, entries: Sequence[Entry], suite: Sequence[Benchmark], own: Mapping[str, Rows]
) -> None:
    """One for each of a machine's releases. `own` has the rows of the user's own benchmarks."""
    targets = {benchmark.target.name: benchmark.target for benchmark in suite}
    timings = {timing.key[:4]: timing for timing in comparable(entries, targets)}
    records = best(entries, Record)
    pythons = {e.torch: e.python for e in sorted(entries, key=lambda e: e.date) if e.python}
    outdated = set(folder.glob(f"v*-{ENVIRONMENT}.json"))
    for release in sorted({*own, *(entry.torch for entry in entries if entry.torch)}):
        rows: Rows = {}
        for benchmark in suite:
            keys = [request.key(release)._replace(settings="") for request in benchmark.requests()]
            is_timed = benchmark.figure.kind is Timing
            found = [timings.get(key[:4]) if is_timed else records.get(key) for key in keys]
            if any(found):
                rows[benchmark.name] = _row(benchmark, found)
        path = result_file(folder, release)
        outdated.discard(path)
        if _make_room(path):
            rows |= own.get(release, {})
            _update(path, _content(folder.name, release, pythons.get(release, ""), rows))
    for path in filter(_was_derived, outdated):
        path.unlink()


def result_file(folder: Path, release: str) -> Path:
    return folder / f"{tag_of(release)}-{ENVIRONMENT}.json"


def _content(machine: str, release: str, python: str, rows: Rows) -> dict[str, Any]:
    columns = list(dict.fromkeys([*_COLUMNS, *(name for row in rows.values() for name in row)]))
    used = {name: columns[: max(map(columns.index, row)) + 1] for name, row in rows.items()}
    return {
        "commit_hash": tag_of(release),
        "env_name": ENVIRONMENT,
        "date": timestamp(release),
        # asv draws a line for each set of params, so Python and the system stay out of them.
        "params": {"machine": machine},
        "python": python,
        "requirements": {},
        "env_vars": {},
        "result_columns": columns,
        "results": {name: list(map(row.get, used[name])) for name, row in rows.items()},
        "version": _FILE_FORMAT,
    }


def _row(benchmark: Benchmark, entries: Sequence[Entry | None]) -> dict[str, Any]:
    found = list(map(benchmark.value, entries))
    row = {
        "result": [_short(each.value if isinstance(each, Estimate) else each) for each in found],
        "params": benchmark.describe()["params"],
        "version": benchmark.version,
        "started_at": max(_milliseconds(entry.date) for entry in entries if entry),
    }
    if any(stats := [stats_of(each) if isinstance(each, Estimate) else {} for each in found]):
        row |= {f"stats_{name}": [_short(each.get(name)) for each in stats] for name in STATS}
    return row


def _short(value: Any) -> Any:
    return float(f"{value:.4g}") if isinstance(value, float) else value


def _milliseconds(date: str) -> int:
    try:
        return round(datetime.fromisoformat(date.replace("Z", "+00:00")).timestamp() * 1000)
    except ValueError:
        return 0


def _update(path: Path, fields: dict[str, Any]) -> None:
    content = json.dumps(fields, separators=(",", ":")).encode() + b"\n"
    if not path.exists() or path.read_bytes() != content:
        write_atomically(path, content)


def _make_room(path: Path) -> bool:
    if not os.path.lexists(path) or _was_derived(path):
        return True
    if path.is_file() and not is_whole_json(path.read_bytes()):
        set_aside(path)
        return True
    log.info(
        f"{path} was not written by torchleak. It is left as it is, so asv lacks that release."
    )
    return False


def _was_derived(path: Path) -> bool:
    try:
        return bool(json.loads(path.read_bytes())["env_name"] == ENVIRONMENT)
    except (OSError, ValueError, TypeError, KeyError, RecursionError):
        return False
