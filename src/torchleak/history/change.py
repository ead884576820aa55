"""Pure: how two releases differ, and the spans of releases that share a fault.

`list`, `compare`, `bisect` and the site all use these, for leaks, times and peaks alike.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from torchleak.history.observation import Observation, ObservedFault, most_severe
from torchleak.support.estimate import LEAST_CHANGE, Estimate

Timeline = Mapping[str, Observation]
"""By release, oldest first."""
Kind = Literal["began", "worsened", "ceased", "eased", "persists", "sound", "not_compared"]

# Less than this is what a new compiler, Python or library does to any workload.
LEAST_RISE = {"peak": 1.15, "time": 1.25}
# Beside a steep regression a slight rise has another cause, so the bar goes up to the cube root of
# the steepest ratio, but never above this.
_SURE_RISE = 1.5
# A rise may come in two steps. One that takes longer is drift.
_RELEASES_LOOKED_BACK = 2
CANNOT_TELL = "memory that nullcuda cannot see may outweigh the difference from another release"


@dataclass(slots=True)
class Change:
    """Slotted and judged at once, because the site makes one for every pair of releases."""

    before: Observation
    after: Observation
    kind: Kind = field(init=False)

    def __post_init__(self) -> None:
        self.kind = self._kind()

    def _kind(self) -> Kind:
        before, after = self.before, self.after
        if not (before.fault or after.fault):
            return "sound" if before.is_conclusive and after.is_conclusive else "not_compared"
        if not before.is_comparable_with(after):
            return "not_compared"
        if before.is_worse_than(after):
            return "eased" if after.fault else "ceased"
        if not after.fault:
            return "sound"
        if before.has_same_fault_as(after):
            return "persists"
        return "worsened" if before.fault else "began"


@dataclass(frozen=True)
class Span:
    """Releases in a row with one fault, between the nearest that were measured without it."""

    releases: Sequence[str]
    before: str | None
    after: str | None
    timeline: Timeline = field(default_factory=dict, compare=False, repr=False)

    @property
    def first(self) -> str:
        return self.releases[0]

    @property
    def last(self) -> str:
        return self.releases[-1]

    @property
    def start(self) -> Change | None:
        return Change(self.timeline[self.before], self.members[0]) if self.before else None

    @property
    def end(self) -> Change | None:
        return Change(self.members[-1], self.timeline[self.after]) if self.after else None

    @property
    def members(self) -> list[Observation]:
        return [self.timeline[release] for release in self.releases]

    @property
    def typical(self) -> Observation:
        return sorted(self.members, key=lambda member: member.size)[len(self.releases) // 2]

    @property
    def worst_fault(self) -> ObservedFault:
        fault = most_severe(fault for member in self.members for fault in member.faults)
        assert fault
        return fault

    @property
    def is_relieved(self) -> bool:
        return self.end is not None and self.end.kind in ("ceased", "eased")


def find_spans(
    timeline: Timeline, are_alike: Callable[[str, str], bool] | None = None
) -> list[Span]:
    """Oldest first. A release without a verdict does not interrupt a span."""
    are_alike = are_alike or (lambda one, other: timeline[one].has_same_fault_as(timeline[other]))
    runs: list[list[str]] = []
    for release in (r for r, found in timeline.items() if found.is_conclusive):
        if runs and are_alike(runs[-1][-1], release):
            runs[-1].append(release)
        else:
            runs.append([release])
    befores, afters = [None, *(run[-1] for run in runs)], [*(run[0] for run in runs[1:]), None]
    spans = (Span(*each, timeline) for each in zip(runs, befores, afters, strict=False))
    return [span for span in spans if timeline[span.first].fault]


def estimates_in(timeline: Timeline) -> dict[str, Estimate]:
    return {release: found.estimate for release, found in timeline.items() if found.estimate}


def against_best(timeline: Timeline) -> dict[str, Observation]:
    """For a bisection, which asks what to pin: any time or peak above the best is raised."""
    estimates, graded = estimates_in(timeline), dict(timeline)
    estimates = {
        release: own for release, own in estimates.items() if not timeline[release].ran_out
    }
    best_first = sorted(estimates, key=lambda release: estimates[release].value)
    baselines = [timeline[release] for release in best_first]
    for release, found in timeline.items():
        if found.ran_out:
            compared = found.held_against(baselines)
            graded[release] = compared if compared.fault else found
    for release, own in estimates.items():
        found = graded[release] = timeline[release].held_against(baselines)
        bar = estimates[best_first[0]].value * (1 + LEAST_CHANGE)
        if not found.fault and not own.is_steady and own.value > bar:
            reason = "too unsteady to tell from the best release; raise --budget"
            graded[release] = replace(found, verdict="inconclusive", reason=reason)
    if any(timeline[release].has_unseen_memory for release in estimates):
        for release in _in_doubt(estimates, graded):
            graded[release] = replace(graded[release], verdict="inconclusive", reason=CANNOT_TELL)
    return graded


def _in_doubt(estimates: Mapping[str, Estimate], graded: Timeline) -> list[str]:
    """The releases that may be worse than another, and are not surely below a raised one."""
    raised = [found for found in graded.values() if found.fault]
    return [
        release
        for release, own in estimates.items()
        if not graded[release].fault
        and any(own.high > e.low * (1 + LEAST_CHANGE) for r, e in estimates.items() if r != release)
        and not any(f.ran_out or (f.estimate and f.estimate.is_worse_than(own)) for f in raised)
    ]


def against_earlier(timeline: Timeline, least_rise: float) -> Timeline:
    """For the history, which asks what went wrong: only a rise above earlier releases counts."""
    if len(timeline) == 1:
        return timeline
    raised = (found for found in _against_earlier(timeline, least_rise).values() if found.fault)
    steepest = max((found.size for found in raised), default=1.0)
    return _against_earlier(timeline, min(max(least_rise, steepest ** (1 / 3)), _SURE_RISE))


def _against_earlier(timeline: Timeline, factor: float) -> Timeline:
    estimates, graded = estimates_in(timeline), {}
    baselines: list[Observation] = []  # the latest first
    was_raised = False
    for release, own in estimates.items():
        found = graded[release] = timeline[release].held_against(baselines, factor)
        latest = estimates[baselines[0].release] if baselines else None
        if found.fault and found.baseline:
            baselines, was_raised = [found.baseline], True
        elif latest and not own.is_steady and own.high >= factor * latest.value:
            graded[release] = replace(found, verdict="inconclusive")
        else:
            kept = [] if was_raised else baselines[: _RELEASES_LOOKED_BACK - 1]
            baselines, was_raised = [found, *kept], False
    return graded
