"""Pure: on which releases a time or a peak is raised.

A bisection asks which release to pin, so there any release worse than the best is affected. The
history asks what went wrong, so here a release is held only against those before it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Literal

from torchleak.history.timings import Figure
from torchleak.support.estimate import Estimate

# Less than this is what a new compiler, Python or library does to any workload.
LEAST_RISE = {"peak": 1.15, "time": 1.25}
# Beside a steep regression a slight rise is something else, but this much always counts.
_SURE_RISE = 1.5
# A rise may come in two steps. One that takes longer is drift.
_RELEASES_LOOKED_BACK = 2


@dataclass(frozen=True)
class Cost:
    release: str
    estimate: Estimate
    standing: Literal["raised", "not raised", "inconclusive"]
    baseline: "Cost | None" = None
    """The earlier release that it is held against."""

    @property
    def ratio(self) -> float:
        return ratio(self.estimate, self.baseline.estimate) if self.baseline else 1.0


@dataclass(frozen=True)
class Regression:
    """Successive releases on which the cost is raised."""

    costs: Sequence[Cost]
    before: Cost
    after: Cost | None

    @property
    def typical(self) -> Cost:
        return sorted(self.costs, key=lambda cost: cost.ratio)[len(self.costs) // 2]


def ratio(estimate: Estimate, unit: Estimate) -> float:
    return estimate.value / (unit.value or unit.high or 1)


def has_risen(estimate: Estimate, earlier: Estimate, factor: float) -> bool:
    return estimate.is_worse_than(earlier) and ratio(estimate, earlier) >= factor


def grade(figure: Figure, estimates: Mapping[str, Estimate]) -> dict[str, Cost]:
    """`estimates` are by release, oldest first."""
    if len(estimates) == 1:
        return {release: Cost(release, e, "inconclusive") for release, e in estimates.items()}
    least = LEAST_RISE[figure]
    raised = (cost for cost in _grade(estimates, least).values() if cost.standing == "raised")
    steepest = max((cost.ratio for cost in raised), default=1.0)
    return _grade(estimates, min(max(least, steepest ** (1 / 3)), _SURE_RISE))


def regressions(costs: Mapping[str, Cost]) -> list[Regression]:
    told = (cost for cost in costs.values() if cost.standing != "inconclusive")
    runs = [list(run) for _, run in groupby(told, key=lambda cost: cost.standing)]
    afters = [*(run[0] for run in runs[2:]), None]
    return [
        Regression(run, before[-1], after)
        for before, run, after in zip(runs, runs[1:], afters, strict=False)
        if run[0].standing == "raised"
    ]


def _grade(estimates: Mapping[str, Estimate], factor: float) -> dict[str, Cost]:
    costs: dict[str, Cost] = {}
    baselines: list[Cost] = []  # the latest first
    was_raised = False
    for release, estimate in estimates.items():
        latest = next(iter(baselines), None)
        if below := [cost for cost in baselines if has_risen(estimate, cost.estimate, factor)]:
            costs[release] = Cost(release, estimate, "raised", below[0])
            baselines, was_raised = below[:1], True
        elif latest and not estimate.is_steady and estimate.high >= factor * latest.estimate.value:
            costs[release] = Cost(release, estimate, "inconclusive", latest)
        else:
            costs[release] = Cost(release, estimate, "not raised", latest)
            kept = [] if was_raised else baselines[: _RELEASES_LOOKED_BACK - 1]
            baselines, was_raised = [costs[release], *kept], False
    return costs
