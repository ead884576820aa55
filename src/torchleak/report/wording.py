"""Phrases about the history, so that the terminal and the site say the same thing."""

from collections.abc import Sequence

from torchleak.history.fault import fault_size, is_fault, is_milder
from torchleak.history.machine import KnownFault, KnownRegression, Machine
from torchleak.history.series import Episode, ReleaseSeries
from torchleak.records.model import Record
from torchleak.report.finding import figure

_MOST_NAMES = 12

DEVICE_NOTES = {
    "nullcuda": "a stand-in for a GPU: PyTorch's own CUDA allocator runs, nothing is computed",
}


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def machine_label(machine: Machine) -> str:
    return f"{machine.name} (your measurements)" if machine.is_yours else machine.name


def outcome(record: Record | None) -> str:
    return f"{record.verdict} {figure(record)}".strip() if record else "not measured"


def caveats(series: ReleaseSeries) -> list[str]:
    """Why a fault in this series is not simply PyTorch's reported one."""
    notes = [] if series.role == "case" else [f"a {series.role}"]
    if not series.is_at_home and series.role == "case":
        notes.append(f"on {series.device} this is a control")
    if series.is_injected:
        notes.append("injected by the scenario: not PyTorch's fault")
    return notes


def fault_caveats(fault: KnownFault | KnownRegression) -> list[str]:
    shared = ["its control has it too, so the cause is not the one described"]
    return caveats(fault.series) + (shared if fault.control_has_it else [])


def remainder(record: Record, fault: Record) -> str:
    """What a release that is without `fault` has in its place."""
    if not is_fault(record):
        return ""
    if record.verdict == fault.verdict:
        return f"a much smaller {record.verdict} remains, {figure(record)}"
    return f"{outcome(record)} instead"


def nearest_without(fault: KnownFault) -> str:
    releases = [
        f"{record.torch} ({left})" if (left := remainder(record, fault.record)) else record.torch
        for record in fault.nearest_without
    ]
    return " or ".join(map(str, releases)) or "none found"


def workaround_outcome(record: Record | None, fault: Record) -> str:
    if record and is_fault(record):
        helps = is_milder(record, fault)
        return remainder(record, fault) if helps else f"does not help here: {outcome(record)}"
    return outcome(record)


def shared_notes(variants: Sequence[ReleaseSeries], record: Record) -> list[str]:
    """The record's notes that every variant has on that release, and so need saying once."""
    others = [other for s in variants if (other := s.records.get(record.torch or ""))]
    return [note for note in record.notes if all(note in other.notes for other in others)]


def span(episode: Episode) -> str:
    first, last = episode.records[0].torch, episode.records[-1].torch
    return f"{first}" if first == last else f"{first} to {last}"


def typical(episode: Episode) -> Record:
    return sorted(episode.records, key=fault_size)[len(episode.records) // 2]


def introduced(series: ReleaseSeries, episode: Episode) -> str:
    first, before = episode.records[0], episode.before
    if before is None:
        return f"already in {first.torch}, the oldest release with a verdict"
    began = when(series, before.torch, first.torch)
    return f"{began}, in place of {outcome(before)}" if is_fault(before) else began


def fixed(series: ReleaseSeries, episode: Episode) -> str:
    last, after = episode.records[-1], episode.after
    if after is None:
        return f"still in {last.torch}, the newest release with a verdict"
    ended = when(series, last.torch, after.torch)
    if not series.was_relieved(episode):
        return f"no: it got worse {ended}"
    return f"{ended}; {remainder(after, last)}" if is_fault(after) else ended


def status(series: ReleaseSeries) -> str:
    """The last thing that happened to the series, in a few words."""
    if not series.episodes:
        return "none seen" if series.conclusive else "no verdict"
    if series.is_injected:
        return "injected"
    episode = series.episodes[-1]
    first, last = episode.records[0], episode.records[-1]
    if episode.after:
        return f"fixed {briefly_when(series, last.torch, episode.after.torch)}"
    if episode.before is None:
        return "wherever measured"
    began = briefly_when(series, episode.before.torch, first.torch)
    if is_milder(first, episode.before):
        return f"eased {began}"
    return f"{'worse' if is_fault(episode.before) else 'began'} {began}"


def names_by_device(series: Sequence[ReleaseSeries], machine: Machine) -> str:
    """A device of which every case is meant is named in place of them all."""
    parts = []
    for device in machine.devices:
        here = [s for s in series if s.device == device]
        cases = sum(s.device == device and s.role == "case" for s in machine.series)
        if here and len(here) == cases:
            parts.append(f"everything on {device}")
        elif here:
            names = dict.fromkeys(_shortest_name(s, here, machine) for s in here)
            listed = ", ".join(names) if len(names) <= _MOST_NAMES else count(len(here), "case")
            parts.append(f"{listed} on {device}")
    return "; ".join(parts)


def _shortest_name(series: ReleaseSeries, among: Sequence[ReleaseSeries], machine: Machine) -> str:
    cases = [s for s in machine.variants(series.target, series.device) if s.role == "case"]
    return series.target.name if all(case in among for case in cases) else series.name


def when(series: ReleaseSeries, older: str | None, newer: str | None) -> str:
    return f"in {newer}" if series.are_neighbours(older, newer) else f"after {older}, by {newer}"


def briefly_when(series: ReleaseSeries, older: str | None, newer: str | None) -> str:
    return f"{'in' if series.are_neighbours(older, newer) else 'by'} {newer}"
