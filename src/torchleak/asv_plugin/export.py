"""Derives asv's JSON from the records. The same records always give the same bytes."""

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any

from torchleak.asv_plugin.history import tag_of, timestamp
from torchleak.asv_plugin.noise import STATS, stats_of
from torchleak.asv_plugin.suite import Benchmark, benchmarks
from torchleak.history.entries import Place, comparable
from torchleak.records.hardware import read_description, write_description
from torchleak.records.model import Entry, Key, Record, Timing, best
from torchleak.records.own_results import MatrixEntry
from torchleak.records.ownership import BENCHMARKS_FILE, is_whole_json, refuse_foreign
from torchleak.records.store import RecordStore, set_aside
from torchleak.releases.builds import is_named_rightly
from torchleak.releases.table import is_release
from torchleak.support.estimate import Estimate
from torchleak.support.files import write_atomically
from torchleak.support.progress import log

ENVIRONMENT = MatrixEntry().name

Rows = dict[str, dict[str, Any]]
"""One release's results: for each benchmark, its value in each of asv's columns."""

_COLUMNS = ("result", "params", "version", "started_at", *(f"stats_{name}" for name in STATS))
_FILE_FORMAT = 2


def export_results(results: Path, only: str | None = None) -> None:
    """Bring benchmarks.json and the asv files of every machine, or of `only` one, up to date."""
    refuse_foreign(results)
    store, suite = RecordStore(results), Suite()
    write_listing(results, suite.listing.values())
    for machine in store.machines():
        if only in (None, machine) and any(map(is_release, store.releases(machine))):
            with store.lock(machine):
                store.repair(machine)
                entries = [e for e in stored_entries(store, machine) if is_release(e.torch or "")]
                _write_result_files(results / machine, MachineRows(entries, suite))
                if read_description(results / machine) is None:
                    system = max((entry.os for entry in entries), default="")
                    write_description(results / machine, {"os": system})


def stored_entries(store: RecordStore, machine: str) -> list[Entry]:
    """Of official releases, and of other builds."""
    return [e for e in store.load(machine) if is_named_rightly(e.torch or "", e.build_id)]


class Suite:
    """What is the same for every release, worked out once."""

    def __init__(self) -> None:
        self.benchmarks = benchmarks()
        self.listing = {benchmark.name: benchmark.describe() for benchmark in self.benchmarks}
        self.keys: dict[str, list[Key]] = {}
        shared: dict[object, list[Key]] = {}  # most figures of a scenario have the same
        for benchmark in self.benchmarks:
            if (axes := (benchmark.target.name, *benchmark.devices)) not in shared:
                keys = (request.key(None) for request in benchmark.requests())
                shared[axes] = [key._replace(settings="") for key in keys]
            self.keys[benchmark.name] = shared[axes]


class MachineRows:
    """One machine's entries, as asv's rows."""

    def __init__(self, entries: Sequence[Entry], suite: Suite) -> None:
        self._entries, self._suite = entries, suite
        self.releases = {entry.torch for entry in entries if entry.torch}

    def python(self, release: str) -> str:
        known = (entry for entry in self._entries if entry.torch == release and entry.python)
        return max(((entry.date, entry.python or "") for entry in known), default=("", ""))[1]

    def rows(self, release: str) -> Rows:
        own = best((entry for entry in self._entries if entry.torch == release), Record)
        records = {key._replace(torch=None): record for key, record in own.items()}
        rows: Rows = {}
        for benchmark in self._suite.benchmarks:
            keys = self._suite.keys[name := benchmark.name]
            found: list[Entry | None] = (
                [self._timings.get((*key[:3], release)) for key in keys]
                if benchmark.figure.kind is Timing
                else list(map(records.get, keys))
            )
            if any(found):
                rows[name] = _row(benchmark, self._suite.listing[name], found)
        return rows

    @cached_property
    def _timings(self) -> dict[Place, Timing]:
        targets = {benchmark.target.name: benchmark.target for benchmark in self._suite.benchmarks}
        timings = (entry for entry in self._entries if isinstance(entry, Timing))
        return {timing.key[:4]: timing for timing in comparable(timings, targets)}


def write_listing(results: Path, described: Iterable[Mapping[str, Any]]) -> None:
    results.mkdir(parents=True, exist_ok=True)
    listing = {benchmark["name"]: benchmark for benchmark in described}
    _update(results / BENCHMARKS_FILE, {**listing, "version": _FILE_FORMAT})


def _write_result_files(folder: Path, machine: MachineRows) -> None:
    outdated = set(folder.glob(f"v*-{ENVIRONMENT}.json"))
    for release in sorted(machine.releases):
        path = folder / result_name(tag_of(release), ENVIRONMENT)
        outdated.discard(path)
        if _make_room(path):
            rows = machine.rows(release)
            _update(path, file_content(folder.name, release, machine.python(release), rows))
    for path in filter(_was_derived, outdated):
        path.unlink()


def result_name(tag: str, environment: str) -> str:
    """asv's own has only eight characters of a tag, which builds have in common."""
    return f"{tag}-{environment}.json"


def file_content(
    machine: str, release: str, python: str, rows: Rows, matrix: MatrixEntry | None = None
) -> dict[str, Any]:
    matrix = matrix or MatrixEntry()
    columns = list(dict.fromkeys([*_COLUMNS, *(name for row in rows.values() for name in row)]))
    used = {name: columns[: max(map(columns.index, row)) + 1] for name, row in rows.items()}
    return {
        "commit_hash": tag_of(release),
        "env_name": matrix.name,
        "date": timestamp(release),
        # asv draws a line for each set of params, so Python and the system stay out of them.
        "params": {**matrix.requirements, "machine": machine},
        "python": python,
        "requirements": matrix.requirements,
        "env_vars": matrix.variables,
        "result_columns": columns,
        "results": {name: list(map(row.get, used[name])) for name, row in rows.items()},
        "version": _FILE_FORMAT,
    }


def _row(
    benchmark: Benchmark, described: Mapping[str, Any], entries: Sequence[Entry | None]
) -> dict[str, Any]:
    found = list(map(benchmark.value, entries))
    row = {
        "result": [_short(each.value if isinstance(each, Estimate) else each) for each in found],
        "params": described["params"],
        "version": described["version"],
        "started_at": max(milliseconds(entry.date) for entry in entries if entry),
    }
    if any(stats := [stats_of(each) if isinstance(each, Estimate) else {} for each in found]):
        row |= {f"stats_{name}": [_short(each.get(name)) for each in stats] for name in STATS}
    return row


def _short(value: Any) -> Any:
    return float(f"{value:.4g}") if isinstance(value, float) else value


def milliseconds(date: str) -> int:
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
