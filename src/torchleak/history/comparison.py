"""What differs between two releases on one machine."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

from torchleak.history.change import Change, Kind
from torchleak.history.entries import by_series
from torchleak.history.machine import Machine
from torchleak.history.observation import Metric
from torchleak.history.series import ReleaseSeries
from torchleak.history.timed import TimedSeries
from torchleak.records.model import Timing
from torchleak.support.estimate import LEAST_CHANGE

_WORTH_MEASURING = ("not measured", "inconclusive", "error")

CostChanges = list[tuple[Timing, Change]]
"""Each with a timing that names its scenario, variant and device."""


@dataclass(frozen=True)
class Comparison:
    machine: Machine
    changes: dict[ReleaseSeries, Change]
    devices_not_compared: list[str]
    costs: CostChanges
    releases: tuple[str, str]

    @property
    def untimed(self) -> list[Timing]:
        """Those of the earlier release that the later one lacks, though it may well run them."""
        return list(_untimed(self.machine, *self.releases))

    def of_kind(self, *kinds: Kind) -> dict[ReleaseSeries, Change]:
        return {series: change for series, change in self.changes.items() if change.kind in kinds}

    @property
    def compared(self) -> int:
        return len(self.changes) - len(self.of_kind("not_compared"))


def compare(machine: Machine, before: str, after: str) -> Comparison:
    had, has = (machine.devices_by_release.get(release, set()) for release in (before, after))
    in_both = had & has
    return Comparison(
        machine,
        {
            series: Change(series.verdict_on(before), series.verdict_on(after))
            for series in machine.series
            if series.device in in_both
        },
        [device for device in machine.devices if device not in in_both],
        [
            (series.timings[0], change)
            for series in machine.timed_series
            for change in series.changes(before, after)
        ],
        (before, after),
    )


def _untimed(machine: Machine, before: str, after: str) -> Iterator[Timing]:
    timed = {timing.key[:3] for timing in machine.all_timings if timing.torch == after}
    devices = {device for _, _, device in timed}
    excused = {
        (series.target.name, series.variant, series.device)
        for series in machine.series
        if series.verdict_on(after).verdict == "unsupported"
    }
    for timing in machine.all_timings:
        is_lacking = timing.key[:3] not in timed and timing.key[:3] not in excused
        if timing.torch == before and timing.device in devices and is_lacking:
            yield timing


def got_worse(comparisons: list[Comparison], metric: Metric) -> bool | None:
    """None where missing or unsteady figures leave it open on every machine."""
    if metric == "leak":
        return has_new_fault(comparisons)
    answers = []
    for comparison in comparisons:
        own = [is_worse(change) for _, change in comparison.costs if change.after.metric == metric]
        is_whole = own and not any(
            t.time if metric == "time" else t.peak for t in comparison.untimed
        )
        answers.append(True if any(own) else False if is_whole and None not in own else None)
    return True if any(answers) else False if False in answers else None


def is_worse(change: Change) -> bool | None:
    """None for a time that reads higher, but is too unsteady to count."""
    if change.kind in ("began", "worsened"):
        return True
    old, new = change.before.estimate, change.after.estimate
    if not (old and new) or (old.is_steady and new.is_steady):
        return False
    return None if new.value > old.value * (1 + LEAST_CHANGE) else False


def has_new_fault(comparisons: list[Comparison]) -> bool | None:
    """None where missing verdicts leave it open on every machine."""
    if any(comparison.of_kind("began", "worsened") for comparison in comparisons):
        return True
    decisive = (
        c.compared and not any(map(may_hide_fault, c.changes.values())) for c in comparisons
    )
    return False if any(decisive) else None


def may_hide_fault(change: Change) -> bool:
    """A verdict is missing that could be had, and the other side leaves room for a new fault."""
    before, after = change.before, change.after
    if before.is_conclusive and not before.fault:
        return after.verdict in _WORTH_MEASURING
    return bool(after.fault) and before.verdict in _WORTH_MEASURING


def changes_beyond_noise(timings: Sequence[Timing]) -> CostChanges:
    """From each release to the next that was timed. `timings` has the oldest first."""
    return [
        (series.timings[0], change)
        for series in map(TimedSeries, by_series(timings))
        for before, after in pairwise(series.by_release)
        for change in series.changes(before, after)
        if change.kind != "sound"
    ]
