"""Derives asv's JSON from the records. The same records always give the same bytes."""

import json
import os
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from itertools import chain
from pathlib import Path
from typing import Any

from asv_runner.statistics import compute_stats

from torchleak.asv_plugin.history import is_release, tag_of, timestamp
from torchleak.asv_plugin.noise import STATS, stats_of
from torchleak.asv_plugin.suite import Benchmark, benchmarks
from torchleak.history.timings import Place, comparable
from torchleak.records.hardware import read_description, write_description
from torchleak.records.model import TIMING_METHOD, Entry, Record, Timing, best
from torchleak.records.ownership import BENCHMARKS_FILE, is_whole_json, refuse_foreign
from torchleak.records.store import Store, set_aside
from torchleak.support.estimate import Estimate
from torchleak.support.files import write_atomically
from torchleak.support.progress import log
from torchleak.verdict.judge import METHOD

ENVIRONMENT = "wheels"
"""asv's name for the one environment, which stands for each release's own."""

_COLUMNS = ("result", "params", "version", "started_at", *(f"stats_{name}" for name in STATS))
_FILE_FORMAT = 2

_Row = Callable[[Benchmark, Sequence[Entry | None]], list[Any]]


def export_results(results: Path, *, to_be_shown: bool = False) -> None:
    """Bring benchmarks.json and every machine's asv files up to date. Needs no torch.

    Rows that 0.1 could write stay as it did. A copy `to_be_shown` by asv gets their noise too.
    """
    refuse_foreign(results)
    store, suite = Store(results), benchmarks()
    described = {benchmark.name: benchmark.describe() for benchmark in suite}
    results.mkdir(parents=True, exist_ok=True)
    _update(results / BENCHMARKS_FILE, {**described, "version": _FILE_FORMAT})
    for machine in store.machines():
        if any(map(is_release, store.releases(machine))):
            with store.lock(machine):
                store.repair(machine)
                _export_machine(store, machine, suite, _shown_row if to_be_shown else _stored_row)


def _export_machine(store: Store, machine: str, suite: Sequence[Benchmark], row: _Row) -> None:
    folder = store.root / machine
    outdated, system = set(folder.glob(f"v*-{ENVIRONMENT}.json")), ""
    stored = {r: store.load(machine, r) for r in filter(is_release, store.releases(machine))}
    targets = {benchmark.target.name: benchmark.target for benchmark in suite}
    timings = {t.key[:4]: t for t in comparable(chain(*stored.values()), targets)}
    for release, entries in stored.items():
        if entries:
            path = folder / f"{tag_of(release)}-{ENVIRONMENT}.json"
            outdated.discard(path)
            if _make_room(path):
                _update(path, _result_file(machine, release, entries, timings, suite, row))
            system = max(system, *(entry.os for entry in entries))
    for path in filter(_was_derived, outdated):
        path.unlink()
    if read_description(folder) is None:
        write_description(folder, {"os": system})


def _result_file(
    machine: str,
    release: str,
    entries: list[Entry],
    timings: Mapping[Place, Timing],
    suite: Sequence[Benchmark],
    row: _Row,
) -> dict[str, Any]:
    entries = sorted(entries, key=lambda entry: entry.date)
    records = best(entries, Record)
    rows = {}
    for benchmark in suite:
        keys = [request.key(release)._replace(settings="") for request in benchmark.requests()]
        is_timed = benchmark.figure.kind is Timing
        found = [timings.get(key[:4]) if is_timed else records.get(key) for key in keys]
        # The first method of timing had no such figure, and a row of skips would list it.
        if any(e and (not e.has_value or benchmark.figure.read(e) or not is_timed) for e in found):
            rows[benchmark.name] = row(benchmark, found)
    python = next((entry.python for entry in reversed(entries) if entry.python), "")
    return {
        "commit_hash": tag_of(release),
        "env_name": ENVIRONMENT,
        "date": timestamp(release),
        # asv draws a line for each set of params, so Python and the system stay out of them.
        "params": {"machine": machine},
        "python": python,
        "requirements": {},
        "env_vars": {},
        "result_columns": _COLUMNS,
        "results": rows,
        "version": _FILE_FORMAT,
    }


def _shown_row(benchmark: Benchmark, entries: Sequence[Entry | None]) -> list[Any]:
    found = map(benchmark.value, entries)
    stats = [stats_of(each) if isinstance(each, Estimate) else {} for each in found]
    # asv shows a result of no version, and drops one of another.
    return _row(benchmark, entries, None if _are_old(entries) else benchmark.version, stats)


def _stored_row(benchmark: Benchmark, entries: Sequence[Entry | None]) -> list[Any]:
    if benchmark.figure.kind is Timing and not _are_old(entries):
        return _shown_row(benchmark, entries)
    is_time = benchmark.figure.asv_type == "time"
    samples = (entry.seconds if is_time and isinstance(entry, Timing) else [] for entry in entries)
    stats = [compute_stats(each, 1)[1] or {} for each in samples]
    return _row(benchmark, entries, f"{benchmark.target.version}.{METHOD}", stats)


def _are_old(entries: Sequence[Entry | None]) -> bool:
    return any(isinstance(entry, Timing) and entry.method != TIMING_METHOD for entry in entries)


def _row(
    benchmark: Benchmark,
    entries: Sequence[Entry | None],
    version: str | None,
    stats: Sequence[Mapping[str, float]],
) -> list[Any]:
    found = map(benchmark.value, entries)
    values = [_short(each.value if isinstance(each, Estimate) else each) for each in found]
    started = max(_milliseconds(entry.date) for entry in entries if entry is not None)
    row = [values, benchmark.describe()["params"], version, started]
    if any(stats):
        row += [[_short(spread.get(name)) for spread in stats] for name in STATS]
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
