"""Reads ./results and the shipped results, and keeps the records that are current."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from torchleak.history.entries import comparable, converted, why_left_out
from torchleak.history.machine import Machine
from torchleak.history.series import ReleaseSeries
from torchleak.records.hardware import read_description
from torchleak.records.machine import machine_name
from torchleak.records.model import Entry, Record, Timing, best, of_latest_builds
from torchleak.records.ownership import is_foreign
from torchleak.records.store import RecordStore
from torchleak.releases.table import all_releases, version_order
from torchleak.support.errors import UsageError
from torchleak.support.paths import results_dir, suite_dir
from torchleak.targets.catalogue import IMPORT_TORCH, catalogue
from torchleak.targets.target import DEVICES, Target


@dataclass(frozen=True)
class History:
    targets: Sequence[Target]
    machines: Sequence[Machine]
    """Those that others measured, the fullest first; then the user's own."""
    notes: Sequence[str]
    """What was left out or joined, for the user to be told."""

    def choose(self, name: str | None) -> list[Machine]:
        chosen = [machine for machine in self.machines if name in (None, machine.name)]
        if name is not None and not chosen:
            known = ", ".join(machine.name for machine in self.machines) or "none"
            raise UsageError(f"no results come from a machine named {name!r}; there are: {known}")
        return chosen


def load_history(results: Path | None = None, *, own: Path | None = None) -> History:
    """From `results` alone if it is given, else from `own` (./results) and the shipped results."""
    yours = RecordStore(results or own or results_dir())
    shipped = RecordStore(results or suite_dir() / "results")
    stores = [yours] if yours.root.resolve() == shipped.root.resolve() else [shipped, yours]
    targets = {target.name: target for target in (*catalogue(), IMPORT_TORCH)}
    shipped_names, this_machine = shipped.machines(), machine_name(create=False)

    machines, notes = [], []
    if is_foreign(yours.root):
        notes.append(
            f"{yours.root} was not written by torchleak, so only the shipped results are used. "
            "--results FOLDER names another folder."
        )
    for name in sorted({*shipped_names, *yours.machines()}):
        loaded = [store.load(name) for store in stores]
        if len(loaded) > 1 and all(loaded):
            notes.append(f"{name}: your results and the shipped results share this name: joined.")
        stored = [converted(entry, targets) for part in loaded for entry in part]
        current, left_out = _sift(latest := of_latest_builds(stored), targets)
        gone = {(e.torch, e.build_id) for e in stored} - {(e.torch, e.build_id) for e in latest}
        for version in sorted({version for version, build in gone if version and build}):
            notes.append(f"{name}: of the builds called {version}, the last one measured counts.")
        if left_out:
            why = "; ".join(f"{count:,} {reason}" for reason, count in left_out.items())
            notes.append(f"{name}: records left out: {why}. `torchleak run` measures afresh.")
        if current:
            is_yours = name == this_machine or name not in shipped_names
            described = (read_description(s.root / name) for s in stores if s.releases(name))
            hardware = next(filter(None, described), {})
            series, timings = _arrange(current, targets)
            models = frozenset(t.scenario for t in timings if targets[t.scenario].is_model)
            machines.append(Machine(name, is_yours, hardware, series, timings, models))
            timed = {e.key[:4] for e in current if isinstance(e, Timing) and e.has_value}
            if apart := timed - {timing.key[:4] for timing in machines[-1].all_timings}:
                notes.append(
                    f"{name}: {len(apart):,} timings do not compare with the newer ones, and are "
                    "left out. `torchleak run --timings-only` takes them again."
                )
    machines.sort(key=lambda machine: (machine.is_yours, -len(machine.records)))
    return History([t for t in targets.values() if t is not IMPORT_TORCH], machines, notes)


def _sift(entries: list[Entry], targets: Mapping[str, Target]) -> tuple[list[Entry], Counter[str]]:
    judged = [(entry, why_left_out(entry, targets)) for entry in entries]
    current = [entry for entry, reason in judged if not reason]
    # One that has since been measured again is not missed.
    replaced = {(type(entry), entry.key[:4]) for entry in current}
    left_out = Counter(
        reason
        for entry, reason in judged
        if reason and (type(entry), entry.key[:4]) not in replaced
    )
    return current, left_out


def _arrange(
    entries: list[Entry], targets: Mapping[str, Target]
) -> tuple[list[ReleaseSeries], list[Timing]]:
    known = {release.version for release in all_releases()} | {e.torch or "" for e in entries}
    positions = {release: n for n, release in enumerate(sorted(known, key=version_order))}
    entries = sorted(entries, key=lambda entry: positions[entry.torch or ""])
    grouped: defaultdict[tuple[str, str | None, str], dict[str, Record]] = defaultdict(dict)
    for key, record in best(entries, Record).items():
        grouped[key.scenario, key.variant, key.device][key.torch or ""] = record
    timings = comparable(entries, targets)
    timings = [timing for timing in timings if timing.has_value]
    timings.sort(key=lambda timing: positions[timing.torch or ""])
    timed: defaultdict[tuple[str, str | None, str], list[Timing]] = defaultdict(list)
    for timing in timings:
        timed[timing.key[:3]].append(timing)
    used = {device for _, _, device in grouped}
    used |= {device for name, _, device in timed if _has_cost(targets[name])}
    peers: defaultdict[tuple[str, str], list[ReleaseSeries]] = defaultdict(list)
    series = [
        ReleaseSeries(target, variant, device, grouped[key], positions, timed[key], peers[key[::2]])
        for device in DEVICES
        if device in used
        for target in targets.values()
        if target.role_on(device) and target is not IMPORT_TORCH
        for variant in list[str | None](target.variants) or [None]
        for key in [(target.name, variant, device)]
    ]
    for each in series:
        peers[each.target.name, each.device].append(each)
    return series, timings


def _has_cost(target: Target) -> bool:
    return any(variant.figure != "leak" for variant in target.variants.values())
