"""Pure: where a line changes beyond its noise. asv's list and Regressions page are built on this.

asv's own fit judges by scatter and ignores intervals. On a few dozen releases it finds steps
within the noise, and on a few it finds none at all.
"""

import math
from collections.abc import Mapping, Sequence
from statistics import median, median_high, median_low
from typing import NamedTuple

from torchleak.verdict.estimate import Estimate

LONE_TIME_NOISE = 0.2
"""Of a time that no neighbouring release bears out: one pair of processes can be that unlucky."""

_Point = tuple[int, Estimate]


class Step(NamedTuple):
    """In asv's form. `right` is one past its last revision."""

    left: int
    right: int
    value: float
    least: float
    error: float


def steps_of(points: Mapping[int, Estimate], threshold: float, lone_noise: float = 0) -> list[Step]:
    """The two releases at each step's edge have intervals that are `threshold` apart.

    So the change outlasts the noise of measuring them again. A release that fits the levels on
    both sides belongs to neither.
    """
    # Times by the first method have no interval, so they never make a step.
    bounded = [point for point in points.items() if math.isfinite(point[1].high)]
    first, *others = bounded or list(points.items())[-1:]
    levels = [[first]]
    for revision, point in others:
        if _are_apart(_typical(levels[-1]), point, threshold):
            while levels[-1][1:] and not _are_apart(levels[-1][-1][1], point, threshold):
                levels[-1].pop()
            levels.append([(revision, point)])
        else:
            levels[-1].append((revision, point))
    return [_step(level, lone_noise) for level in levels]


def _are_apart(one: Estimate, other: Estimate, threshold: float) -> bool:
    lower, higher = sorted((one, other), key=lambda estimate: estimate.value)
    return higher.low > lower.high + abs(lower.high) * threshold


def _typical(level: Sequence[_Point]) -> Estimate:
    """One unsteady release does not blur a level that has others."""
    values, lows, highs = zip(*((p.value, p.low, p.high) for _, p in level), strict=True)
    return Estimate(median(values), median_high(lows), median_low(highs))


def _step(level: Sequence[_Point], lone_noise: float) -> Step:
    value, least = _typical(level).value, min(point.value for _, point in level)
    return Step(level[0][0], level[-1][0] + 1, value, least, 0 if level[1:] else value * lone_noise)
