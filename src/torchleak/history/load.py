"""Reads ./results and the shipped results, and keeps the records that are current."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from torchleak.history.machine import Machine
from torchleak.history.series import ReleaseSeries
from torchleak.history.timings import comparable, is_current
from torchleak.records.hardware import read_description
from torchleak.records.machine import machine_name
from torchleak.records.model import TIMING_METHOD, Entry, Record, Timing, best
from torchleak.records.ownership import is_foreign
from torchleak.records.store import Store
from torchleak.releases.table import all_releases, version_key
from torchleak.support.errors import UsageError
from torchleak.support.paths import results_dir, suite_dir
from torchleak.targets.catalogue import IMPORT_TORCH, catalogue
from torchleak.targets.target import DEVICES, Target
from torchleak.verdict.judge import METHOD

_OFFICIAL = re.compile(r"[0-9]{1,4}\.[0-9]{1,4}\.[0-9]{1,4}")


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
    yours = Store(results or own or results_dir())
    shipped = Store(results or suite_dir() / "results")
    stores = [yours] if yours.root.resolve() == shipped.root.resolve() else [shipped, yours]
    targets = {target.name: target for target in catalogue()}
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
        current, left_out = _sift([entry for part in loaded for entry in part], targets)
        if left_out:
            why = "; ".join(f"{count:,} {reason}" for reason, count in left_out.items())
            notes.append(f"{name}: records left out: {why}. `torchleak run` measures afresh.")
        if current:
            is_yours = name == this_machine or name not in shipped_names
            described = (read_description(s.root / name) for s in stores if s.releases(name))
            hardware = next(filter(None, described), {})
            machines.append(Machine(name, is_yours, hardware, *_arrange(current, targets)))
            timed = {e.key[:4] for e in current if isinstance(e, Timing) and e.has_value}
            if apart := timed - {timing.key[:4] for timing in machines[-1].timings}:
                notes.append(
                    f"{name}: {len(apart):,} timings do not compare with the newer ones, and are "
                    "left out. `torchleak run --timings-only` takes them again."
                )
    machines.sort(key=lambda machine: (machine.is_yours, -len(machine.records)))
    return History(list(targets.values()), machines, notes)


def _sift(entries: list[Entry], targets: Mapping[str, Target]) -> tuple[list[Entry], Counter[str]]:
    judged = [(entry, _why_left_out(entry, targets)) for entry in entries]
    current = [entry for entry, reason in judged if not reason]
    # One that has since been measured again is not missed.
    replaced = {(type(entry), entry.key[:4]) for entry in current}
    left_out = Counter(
        reason
        for entry, reason in judged
        if reason and (type(entry), entry.key[:4]) not in replaced
    )
    return current, left_out


def _why_left_out(entry: Entry, targets: Mapping[str, Target]) -> str | None:
    if entry.settings or entry.build == "external" or not _OFFICIAL.fullmatch(entry.torch or ""):
        return "not of an official release under the standard settings"
    if entry.method not in (METHOD, TIMING_METHOD if isinstance(entry, Timing) else METHOD):
        return "stale, from another measuring method"
    is_import = isinstance(entry, Timing) and entry.scenario == IMPORT_TORCH.name
    target = IMPORT_TORCH if is_import else targets.get(entry.scenario)
    if target and entry.workload != target.version:
        return "stale, from another version of their scenario"
    if target and not _has_its_size(entry, target):
        return "stale, from another size of their scenario"
    if (
        not target
        or entry.variant not in (target.variants or [None])
        or entry.device not in DEVICES
        or not target.role_on(entry.device)
    ):
        return "of a scenario, variant or device that the catalogue lacks"
    return None


def _has_its_size(entry: Entry, target: Target) -> bool:
    if isinstance(entry, Timing):
        return is_current(entry, target)
    return entry.size == target.default_size(entry.device)


def _arrange(
    entries: list[Entry], targets: Mapping[str, Target]
) -> tuple[list[ReleaseSeries], list[Timing]]:
    entries = sorted(entries, key=lambda entry: version_key(entry.torch or ""))
    known = {release.version for release in all_releases()} | {e.torch or "" for e in entries}
    positions = {release: n for n, release in enumerate(sorted(known, key=version_key))}
    grouped: defaultdict[tuple[str, str | None, str], dict[str, Record]] = defaultdict(dict)
    for key, record in best(entries, Record).items():
        grouped[key.scenario, key.variant, key.device][key.torch or ""] = record
    timings = comparable(entries, {**targets, IMPORT_TORCH.name: IMPORT_TORCH})
    timings = [timing for timing in timings if timing.has_value and timing.device != "nullcuda"]
    timings.sort(key=lambda timing: positions[timing.torch or ""])
    timed: defaultdict[tuple[str, str | None, str], list[Timing]] = defaultdict(list)
    for timing in timings:
        timed[timing.key[:3]].append(timing)
    used = {device for _, _, device in grouped}
    used |= {device for name, _, device in timed if name in targets and _has_cost(targets[name])}
    series = [
        ReleaseSeries(target, variant, device, grouped[key], positions, timed[key])
        for device in DEVICES
        if device in used
        for target in targets.values()
        if target.role_on(device)
        for variant in list[str | None](target.variants) or [None]
        for key in [(target.name, variant, device)]
    ]
    return series, timings


def _has_cost(target: Target) -> bool:
    return any(variant.figure != "leak" for variant in target.variants.values())
