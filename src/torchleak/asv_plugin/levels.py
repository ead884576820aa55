"""Pure: where a line changes beyond its noise. asv's list and Regressions page are built on this.

asv's own fit judges by scatter and ignores intervals. On a few dozen releases it finds steps
within the noise, and on a few it finds none at all.
"""

import math
from collections.abc import Mapping, Sequence
from statistics import median, median_high, median_low
from typing import NamedTuple

from torchleak.support.estimate import Estimate, scatter

_LONE_NOISE = {"time": 0.2, "leak": 0.5}
"""The extra noise, as a share, of a level that only one release has. A bad memory layout can slow
one process that much, and a hash table that grows just as a run ends can double a small rate."""
_SCATTERS = 1.5
"""One pair in ten exceeds the scatter by chance, and a history has over a thousand pairs."""

_Point = tuple[int, Estimate]


class AsvStep(NamedTuple):
    """In asv's form. `right` is one past its last revision."""

    left: int
    right: int
    value: float
    least: float
    error: float


def steps_of(
    points: Mapping[int, Estimate], threshold: float, metric: str = "peak"
) -> list[AsvStep]:
    """The two releases at each step's edge have intervals that are `threshold` apart.

    So the change outlasts the noise of measuring them again. A release that fits the levels on
    both sides belongs to neither.
    """
    kept = list(points.items())
    if metric == "time":
        threshold = max(threshold, _SCATTERS * scatter([point.value for _, point in kept]))
    levels = _levels(kept, threshold)
    while metric == "time" and (outlier := _first_outlier(levels)):
        kept.remove(outlier)
        levels = _levels(kept, threshold)
    *earlier, last = (_step(level, threshold, _LONE_NOISE.get(metric, 0)) for level in levels)
    # A rise can end in a fall too small to be a step, so the newest release must show it as well.
    fall = max(0.0, last.value - kept[-1][1].value)
    return [*earlier, last._replace(error=last.error + fall)]


def _levels(points: Sequence[_Point], threshold: float) -> list[list[_Point]]:
    levels = [[points[0]]]
    for revision, point in points[1:]:
        if point.differs_from(_typical(levels[-1]), 1, threshold):
            while levels[-1][1:] and not point.differs_from(levels[-1][-1][1], 1, threshold):
                levels[-1].pop()
            levels.append([])
        levels[-1].append((revision, point))
    return levels


def _first_outlier(levels: Sequence[Sequence[_Point]]) -> _Point | None:
    """A release alone between two levels, unless it is a large part of the way between them."""
    for earlier, level, later in zip(levels, levels[1:], levels[2:], strict=False):
        before, own, after = (_typical(each).value for each in (earlier, level, later))
        factor = 1 + _LONE_NOISE["time"]
        is_on_the_way = before * factor < own < after or before / factor > own > after
        if len(level) == 1 and not is_on_the_way:
            return level[0]
    return None


def _typical(level: Sequence[_Point]) -> Estimate:
    """One unsteady release does not blur a level that has others."""
    values, lows, highs = zip(*((p.value, p.low, p.high) for _, p in level), strict=True)
    return Estimate(median(values), median_high(lows), median_low(highs))


def _step(level: Sequence[_Point], threshold: float, lone_noise: float) -> AsvStep:
    """asv lists a rise that exceeds `error`, so whole levels are held to the rule of the edges."""
    typical, least = _typical(level), min(point.value for _, point in level)
    share = 1 - typical.low / (typical.high * (1 + threshold)) if 0 < typical.high < math.inf else 0
    error = typical.value * max(share, lone_noise if len(level) == 1 else 0)
    return AsvStep(level[0][0], level[-1][0] + 1, typical.value, least, error)
