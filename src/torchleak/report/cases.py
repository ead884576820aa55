"""A case's history in words, in one shape whether its fault is a leak or a raised cost."""

from collections.abc import Sequence
from dataclasses import dataclass

from torchleak.history.fault import is_fault
from torchleak.history.machine import KnownClaim, KnownFault, KnownRegression, Machine
from torchleak.history.regressions import Regression
from torchleak.history.series import Episode, ReleaseSeries
from torchleak.records.model import Record
from torchleak.report import regressions, wording
from torchleak.report.finding import figure
from torchleak.targets.target import Target


@dataclass(frozen=True)
class Outcome:
    kind: str
    """A verdict, or what a time or a peak has in its place."""
    headline: str
    detail: str = ""


@dataclass(frozen=True)
class Spell:
    """Releases in a row that have the fault."""

    series: ReleaseSeries
    outcome: Outcome
    span: str
    introduced: str
    fixed: str
    is_over: bool


@dataclass(frozen=True)
class Known:
    """A fault of one release."""

    series: ReleaseSeries
    outcome: Outcome
    caveats: Sequence[str]
    nearest_without: str
    workarounds: Sequence[tuple[ReleaseSeries, str]]


def outcome_on(series: ReleaseSeries, release: str) -> Outcome:
    kind, record = series.standing_on(release), series.records.get(release)
    if record and kind == record.verdict and (is_fault(record) or release not in series.costs):
        return Outcome(kind, wording.outcome(record), "" if record.has_value else record.reason)
    if cost := series.costs.get(release):
        detail = regressions.detail(series, cost)
        if kind == "raised":
            return Outcome(
                regressions.RAISED[series.figure], regressions.headline(series, cost), detail
            )
        return Outcome(kind, kind, detail)
    return Outcome(kind, kind)


def outcome_of(record: Record | None) -> Outcome:
    return Outcome(record.verdict if record else "not measured", wording.outcome(record))


def at_worst(series: ReleaseSeries) -> str:
    if ratios := [cost.ratio for spell in series.regressions for cost in spell.costs]:
        return regressions.factor(max(ratios))
    return figure(series.worst) if series.worst else ""


def status(series: ReleaseSeries) -> str:
    """The last thing that happened to the series, in a few words."""
    if series.regressions:
        last = series.regressions[-1]
        if last.after:
            return (
                f"fixed {wording.briefly_when(series, last.costs[-1].release, last.after.release)}"
            )
        return f"began {wording.briefly_when(series, last.before.release, last.costs[0].release)}"
    if series.is_about_cost and not series.episodes:
        if not series.costs:
            return "not timed"
        return "no rise seen" if len(series.costs) > 1 else "timed once"
    return wording.status(series)


def spells(series: ReleaseSeries) -> list[Spell]:
    raised = (_raised_spell(series, regression) for regression in series.regressions)
    return [*raised, *(_leaking_spell(series, episode) for episode in series.episodes)]


def known_in(machine: Machine, release: str) -> list[Known]:
    """What a scenario injects comes last."""
    found = [*map(_fault, machine.faults(release)), *map(_regression, machine.regressions(release))]
    return sorted(found, key=lambda known: known.series.is_injected)


def unknown_because(why: str) -> str:
    doubt = (
        "it is not known if the cost is raised" if why == "not timed" else "not known to be clean"
    )
    return f"{why.capitalize()}, so {doubt}"


def measured_beside(known: KnownClaim, release: str) -> str:
    """What the devices that were measured show of a claim about another."""
    outcomes = {f"{outcome_on(s, release).kind} on {s.device}": None for s in known.measured}
    return ", ".join(outcomes) or "nothing"


def claimed_releases(target: Target) -> str:
    upstream = target.upstream
    words = {
        "seen": "seen on",
        "introduced": "introduced in",
        "fixed": "fixed in",
        "needs": "needs",
    }
    return ", ".join(f"{said} {upstream[key]}" for key, said in words.items() if upstream.get(key))


def _leaking_spell(series: ReleaseSeries, episode: Episode) -> Spell:
    return Spell(
        series,
        outcome_of(wording.typical(episode)),
        wording.span(episode),
        wording.introduced(series, episode),
        wording.fixed(series, episode),
        series.was_relieved(episode),
    )


def _raised_spell(series: ReleaseSeries, regression: Regression) -> Spell:
    first, last = regression.costs[0].release, regression.costs[-1].release
    fixed = f"still in {last}, the newest release timed"
    if regression.after:
        fixed = wording.when(series, last, regression.after.release)
    return Spell(
        series,
        outcome_on(series, regression.typical.release),
        first if first == last else f"{first} to {last}",
        wording.when(series, regression.before.release, first),
        fixed + regressions.remainder(series, regression),
        regression.after is not None,
    )


def _fault(fault: KnownFault) -> Known:
    return Known(
        fault.series,
        outcome_of(fault.record),
        wording.fault_caveats(fault),
        wording.nearest_without(fault),
        [(s, wording.workaround_outcome(record, fault.record)) for s, record in fault.workarounds],
    )


def _regression(known: KnownRegression) -> Known:
    return Known(
        known.series,
        outcome_on(known.series, known.cost.release),
        wording.fault_caveats(known),
        " or ".join(cost.release for cost in known.nearest_without),
        [(s, regressions.workaround_outcome(known, cost)) for s, cost in known.workarounds],
    )
