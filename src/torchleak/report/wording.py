"""Phrases about the history, so that the terminal and the site say the same thing."""

from collections.abc import Sequence

from torchleak.history.change import LEAST_RISE, Change, Span
from torchleak.history.machine import KnownClaim, KnownFault, Machine
from torchleak.history.observation import Observation
from torchleak.history.series import ReleaseSeries
from torchleak.records.model import Record
from torchleak.report import finding
from torchleak.report.costs import amount
from torchleak.targets.target import Target

RAISED = {"peak": "higher peak", "time": "slower"}
DEVICE_NOTES = {
    "nullcuda": "a stand-in for a GPU: PyTorch's own CUDA allocator runs, nothing is computed",
}
_MOST_NAMES = 12
_CLAIMED = {"seen": "seen on", "introduced": "introduced in", "fixed": "fixed in", "needs": "needs"}


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def times(ratio: float) -> str:
    return f"{ratio:,.{0 if ratio >= 9.95 else 1 if ratio >= 1.95 else 2}f} times"


def stretch(first: str, last: str) -> str:
    return first if first == last else f"{first} to {last}"


def machine_label(machine: Machine) -> str:
    return f"{machine.name} (your measurements)" if machine.is_yours else machine.name


def measured_on(machine: Machine) -> str:
    builds = f" and {count(len(machine.builds), 'build')}" if machine.builds else ""
    return count(len(machine.releases), "release") + builds


def kind(found: Observation) -> str:
    return RAISED[found.metric] if found.verdict == "raised" else found.verdict


def figure(found: Observation) -> str:
    if found.record:
        return finding.figure(found.record)
    return times(found.size) if found.fault else ""


def headline(found: Observation) -> str:
    return (", " if found.estimate else " ").join(filter(None, [kind(found), figure(found)]))


def detail(found: Observation) -> str:
    if not found.estimate:
        return "" if found.is_conclusive else found.reason
    if not found.baseline:
        return f"{amount(found)}, with no earlier release timed"
    return f"{amount(found)}, against {amount(found.baseline)} on {found.baseline.release}"


def caveats(series: ReleaseSeries, *shown: Observation) -> list[str]:
    """Why a fault of this series, on the releases shown, is not simply PyTorch's reported one."""
    notes = [] if series.role == "case" else [f"a {series.role}"]
    if not series.is_at_home and series.role == "case":
        notes.append(f"on {series.device} this is a control")
    if series.declared.injected:
        notes.append("injected by the scenario: not PyTorch's fault")
    if shared := [found for found in shown if series.control_shares(found)]:
        where = f"on {' and '.join(found.release for found in shared)} " * (len(shown) > 1)
        notes.append(f"{where}its control has it too, so the cause is not the one described")
    if any(series.excuse_for(found) == "api_removed" for found in shown):
        notes.append(removal(series.target))
    return notes


def removal(target: Target) -> str:
    api, release = target.upstream.get("api") or "its public API", target.upstream["removed"]
    return f"{release} removed {api}, so from there it is measured through private names"


def caveats_of(known: KnownFault) -> list[str]:
    """Where only another fault is left, they also say when the reported one ended."""
    series, found = known.series, known.found
    ends = (span.end for span in series.own_spans if span.end and span.is_relieved)
    past = [end for end in ends if known.control_has_it and series.distance(end.after, found) >= 0]
    fates = [f"the reported fault was fixed {_when(series, end)}" for end in past[-1:]]
    return [*caveats(series, found), *fates]


def extent(series: ReleaseSeries, span: Span) -> str:
    public = [r for r in span.releases if not series.lacks_public_api(r)] or span.releases
    return stretch(public[0], public[-1])


def nearest_without(known: KnownFault) -> str:
    releases = [
        other.release + (f" ({_remainder(other, known.found)})" if other.fault else "")
        for other in known.nearest_without
    ]
    return " or ".join(releases) or "none found"


def workaround_outcome(own: Observation, case: Observation) -> str:
    if own.estimate and case.estimate:
        if not case.estimate.is_worse_than(own.estimate):
            return f"does not help here: {amount(own)}"
        return f"{amount(own)}, {times(own.estimate.ratio_to(case.estimate))} the case's"
    if own.fault and not case.is_worse_than(own):
        return f"does not help here: {headline(own)}"
    return _remainder(own, case) if own.fault else headline(own)


def shared_notes(variants: Sequence[ReleaseSeries], record: Record) -> list[str]:
    """The record's notes that every variant has on that release, and so need saying once."""
    others = [other for s in variants if (other := s.records.get(record.torch or ""))]
    return [note for note in record.notes if all(note in other.notes for other in others)]


def introduced(series: ReleaseSeries, span: Span) -> str:
    if not (start := span.start):
        return f"already in {span.first}, the oldest release with a verdict"
    replaced = f", in place of {headline(start.before)}" if start.before.fault else ""
    return _when(series, start) + replaced


def fixed(series: ReleaseSeries, span: Span) -> str:
    if not span.end and series.lacks_public_api(span.last):
        return f"no, but {removal(series.target)}"
    if not (end := span.end):
        which = "timed" if span.typical.estimate else "with a verdict"
        return f"still in {span.last}, the newest release {which}"
    if not span.is_relieved:
        return f"no: it got worse {_when(series, end)}"
    if series.control_shares(end.after):
        return f"{_when(series, end)}; another fault is left, which its control has too"
    if end.after.fault:
        return f"{_when(series, end)}; {_remainder(end.after, end.before)}"
    base = span.members[0].baseline
    if base and (left := end.after.held_against([base], LEAST_RISE[base.metric])).fault:
        return f"{_when(series, end)}; still {times(left.size)} that of {base.release}"
    return _when(series, end)


def at_worst(series: ReleaseSeries) -> str:
    ratios = [found.size for found in series.costs.values() if found.fault]
    return times(max(ratios)) if ratios else figure(series.worst) if series.worst else ""


def status(series: ReleaseSeries) -> str:
    """The last thing that happened to the series, in a few words."""
    if not series.spans and series.metric != "leak":
        return {0: "not timed", 1: "timed once"}.get(len(series.costs), "no rise seen")
    if not series.spans:
        return "none seen" if series.conclusive else "no verdict"
    if series.declared.injected:
        return "injected"
    if not series.own_spans:
        return "control has it too"
    span = series.own_spans[-1]
    if not span.end and series.role == "case" and series.lacks_public_api(span.last):
        return f"API removed in {series.target.upstream['removed']}"
    if not (change := span.end or span.start):
        return "wherever measured"
    begun = {"eased": "eased", "began": "began"}.get(change.kind, "worse")
    event = "fixed" if span.end else "began" if series.control_shares(change.before) else begun
    is_exact = series.distance(change.before, change.after) == 1
    return f"{event} {'in' if is_exact else 'by'} {change.after.release}"


def unknown_because(why: str) -> str:
    is_cost = why == "not timed"
    doubt = "it is not known if the cost is raised" if is_cost else "not known to be clean"
    return f"{why.capitalize()}, so {doubt}"


def measured_beside(known: KnownClaim, release: str) -> str:
    """What the devices that were measured show of a claim about another."""
    shown = ((series, series.on(release)) for series in known.measured)
    outcomes = dict.fromkeys(
        f"{'another fault' if series.control_shares(found) else kind(found)} on {series.device}"
        for series, found in shown
    )
    return ", ".join(outcomes) or "nothing"


def claimed_releases(target: Target) -> str:
    said = target.upstream
    return ", ".join(f"{words} {said[key]}" for key, words in _CLAIMED.items() if said.get(key))


def names_by_device(series: Sequence[ReleaseSeries], machine: Machine) -> str:
    """A device or a scenario of which every case is meant is named in place of them all."""
    parts = []
    for device in machine.devices:
        here = [s for s in series if s.device == device]
        others = {s.target.name for s in machine.cases(device=device) if s not in here}
        names = dict.fromkeys(s.name if s.target.name in others else s.target.name for s in here)
        listed = ", ".join(names) if len(names) <= _MOST_NAMES else count(len(here), "case")
        if here:
            parts.append(f"{listed if others else 'everything'} on {device}")
    return "; ".join(parts)


def _remainder(milder: Observation, faulty: Observation) -> str:
    if milder.verdict == faulty.verdict:
        return f"a much smaller {milder.verdict} remains, {figure(milder)}"
    return f"{headline(milder)} instead"


def _when(series: ReleaseSeries, change: Change) -> str:
    older, newer = change.before.release, change.after.release
    is_exact = series.distance(change.before, change.after) == 1
    return f"in {newer}" if is_exact else f"after {older}, by {newer}"
