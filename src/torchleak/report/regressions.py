"""Phrases about a raised time or peak, for the terminal and the site."""

from typing import Any

from torchleak.history.machine import KnownRegression
from torchleak.history.regressions import LEAST_RISE, Cost, Regression, has_risen, ratio
from torchleak.history.series import ReleaseSeries
from torchleak.report.costs import amount

RAISED = {"peak": "higher peak", "time": "slower"}


def factor(number: float) -> str:
    return f"{number:,.{0 if number >= 9.95 else 1 if number >= 1.95 else 2}f} times"


def headline(series: ReleaseSeries, cost: Cost) -> str:
    return f"{RAISED[series.figure]}, {factor(cost.ratio)}"


def detail(series: ReleaseSeries, cost: Cost) -> str:
    own = amount(series.figure, cost.estimate)
    if cost.baseline is None:
        return f"{own}, with no earlier release timed"
    earlier = amount(series.figure, cost.baseline.estimate)
    return f"{own}, against {earlier} on {cost.baseline.release}"


def remainder(series: ReleaseSeries, regression: Regression) -> str:
    """What a fix has left of the rise."""
    after, baseline = regression.after, regression.costs[0].baseline
    if (
        after
        and baseline
        and has_risen(after.estimate, baseline.estimate, LEAST_RISE[series.figure])
    ):
        return f"; still {factor(after.ratio)} that of {baseline.release}"
    return ""


def workaround_outcome(known: KnownRegression, cost: Cost | None) -> str:
    if cost is None:
        return "not timed"
    own = amount(known.series.figure, cost.estimate)
    if not known.cost.estimate.is_worse_than(cost.estimate):
        return f"does not help here: {own}"
    return f"{own}, {factor(ratio(cost.estimate, known.cost.estimate))} the case's"


def cost_json(cost: Cost | None) -> dict[str, Any] | None:
    if cost is None:
        return None
    estimate = cost.estimate
    figures = {"value": estimate.value, "low": estimate.low, "high": estimate.high}
    return {"torch": cost.release, **figures, "steady": estimate.is_steady}
