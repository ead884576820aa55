"""How one counter moved over a run: the test of a curve's shape."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from dataclasses import dataclass
from enum import Enum
from statistics import median
from typing import Sequence

from torchleak.trace.counters import Scale
from torchleak.verdict.thresholds import WARM_UP_STEPS

# Nine floors give eight increments, or four quarters. Noise that leaves all of them in rising
# order by chance is rarer than one run in 100,000.
_BLOCKS = 9
_NOISE_MARGIN = 3
# In fewer steps a block holds too few readings for its floor to mean much, so every dip counts.
_SHORT_RUN = 250
# Growth on random steps leaves a pause this many times its usual one only by rare chance.
_LONG_PAUSES = 6
# No longer, since a run ends once it has been silent for 500 steps.
_LONGEST_PAUSE = 450


class Shape(Enum):
    FLAT = "flat"
    SETTLED = "settled"
    GROWING = "growing"
    UNSURE = "unsure"


@dataclass(frozen=True)
class Trend:
    shape: Shape
    limit: float
    """Growth per step below this would have gone unseen."""
    rate: float = 0.0
    gained: float = 0.0
    """Growth since warm-up."""


class _Window:
    """The end of a run, reduced to the lowest value in each of a few blocks.

    Work in flight only ever adds to a counter, so the floor is what was really kept.
    """

    def __init__(self, steps: Sequence[int], values: Sequence[int], first_step: float) -> None:
        # Three increments are the least that can tell a line from a jump.
        start = max(0, min(bisect_left(steps, first_step), len(steps) - 4))
        self.steps, self.values = steps[start:], values[start:]
        count = len(self.steps)
        blocks = min(_BLOCKS, count)
        edges = [-(-count * block // blocks) for block in range(blocks + 1)]
        self.starts = [self.steps[edge] for edge in edges[:-1]]
        self.floors = [min(self.values[a:b]) for a, b in zip(edges, edges[1:])]
        self.span = max(1, self.starts[-1] - self.starts[0])
        self.rise = self.floors[-1] - self.floors[0]
        self.noise = deepest_fall(self.floors)

    def limit(self, scale: Scale) -> float:
        return max(scale.floor, _NOISE_MARGIN * self.noise / self.span)

    def rises(self, scale: Scale) -> bool:
        return self.rise > self.limit(scale) * self.span

    def quarter_rates(self) -> list[float]:
        stride = 2 if len(self.floors) == _BLOCKS else 1
        points = list(zip(self.starts, self.floors))[::stride]
        return [(y1 - y0) / (x1 - x0) for (x0, y0), (x1, y1) in zip(points, points[1:])]

    def rises_steadily(self, scale: Scale) -> bool:
        if not self.rises(scale):
            return False
        rates = self.quarter_rates()
        typical = median(rates)
        # Three rises in a row come by chance too often, unless they are alike.
        least = typical / 4 if len(rates) > 3 else typical * 0.7
        return typical > scale.floor and min(rates) > least

    def slope(self) -> float:
        """Least squares: unlike a difference, it does not depend on where a stair was cut."""
        mean_step = sum(self.steps) / len(self.steps)
        offsets = [step - mean_step for step in self.steps]
        base = self.values[0]
        moment = sum(offset * (value - base) for offset, value in zip(offsets, self.values))
        return moment / sum(offset * offset for offset in offsets)


def is_quiet(steps: Sequence[int], values: Sequence[int], scale: Scale, last: int) -> bool:
    """Whether the counter has stood still, beyond doubt, over the `last` steps."""
    window = _Window(steps, values, steps[-1] - last)
    allowed = scale.floor * window.span
    fresh_jump = window.values[-1] - window.floors[-1] > max(allowed, deepest_fall(window.values))
    return max(window.floors) - min(window.floors) <= allowed and not fresh_jump


def late_rate(steps: Sequence[int], values: Sequence[int]) -> float:
    """Growth per step over the second half of the run, steady or not; 0 if it is only noise."""
    half = _Window(steps, values, steps[-1] / 2)
    return half.rise / half.span if half.rise > _NOISE_MARGIN * half.noise else 0.0


def late_gain(steps: Sequence[int], values: Sequence[int]) -> int:
    """Over the second half of the run, noise or not."""
    return min(values[-3:]) - values[max(0, bisect_right(steps, steps[-1] / 2) - 1)]


def keeps_rising(steps: Sequence[int], values: Sequence[int], scale: Scale) -> bool:
    """In every part of the second half, and by enough in all, although it may be slowing."""
    half = _Window(steps, values, steps[-1] / 2)
    return half.rises_steadily(scale) and half.rise >= scale.evidence


def assess(steps: Sequence[int], values: Sequence[int], scale: Scale) -> Trend:
    """Classify a counter at the end of a run. `steps` ascend, and there are at least two."""
    end = steps[-1]
    tail, half, whole = (_Window(steps, values, end * share) for share in (0.8, 0.5, 0.1))
    limit = half.limit(scale)
    gained = tail.floors[-1] - values[min(bisect_left(steps, WARM_UP_STEPS), len(steps) - 1)]
    pause, usual_pause = _pauses(whole, scale)
    stopped = pause > min(_LONG_PAUSES * usual_pause, _LONGEST_PAUSE)

    steady = None
    wanders = end < _SHORT_RUN and 4 * deepest_fall(whole.values) > half.rise
    if half.rises(scale) and not wanders and not _fades(whole, tail):
        if tail.rises_steadily(scale):
            steady = tail
        elif not stopped:  # stairs too long for the tail to show
            steady = next((w for w in (half, whole) if w.rises_steadily(scale)), None)
    if steady:
        enough = scale.evidence * (scale.short_run_factor if end < _SHORT_RUN else 1)
        shape = Shape.GROWING if half.rise >= enough else Shape.UNSURE
        return Trend(shape, limit, _rate(steady, whole if steady is whole else half), gained)

    if half.rises(scale) and half.rise >= scale.evidence:
        if not stopped or pause < max(end / 10, 2):
            return Trend(Shape.UNSURE, limit, half.rise / half.span, gained)
    elif tail.rises_steadily(scale) and tail.rise >= scale.evidence and _falls(whole, tail) < 2:
        # One large release hides what follows it; repeated ones are a buffer being flushed.
        return Trend(Shape.UNSURE, limit, tail.rise / tail.span, gained)
    elif half.rises(scale):
        limit = half.rise / half.span

    settled = gained > max(scale.evidence / 2, _NOISE_MARGIN * half.noise)
    return Trend(Shape.SETTLED if settled else Shape.FLAT, limit, gained=gained)


def _fades(whole: _Window, tail: _Window) -> bool:
    """A cache with random keys fills ever more slowly. A leak that outlasts one runs evenly."""
    first, second, *later = (*whole.quarter_rates(), 0, 0)
    recent = tail.quarter_rates()
    even = min(recent) >= 0.85 * max(recent)
    return second < 0.8 * first and max(later) < 0.8 * second and not even


def _rate(steady: _Window, wider: _Window) -> float:
    """The long window's slope, unless a one-off jump or a cache that filled earlier bends it."""
    rates = steady.quarter_rates()
    typical, slope = median(rates), wider.slope()
    return slope if min(rates) <= slope <= max(rates) and slope < 1.5 * typical else typical


def _pauses(window: _Window, scale: Scale) -> tuple[float, float]:
    """Steps since the counter last set a record, and the usual steps between records."""
    records = []
    peak = window.values[0]
    for before, step, value in zip(window.steps, window.steps[1:], window.values[1:]):
        if value - peak > scale.floor * (step - before):
            records.append(step)
        peak = max(peak, value)
    records = records or [window.steps[0]]
    return window.steps[-1] - records[-1], (records[-1] - records[0]) / max(1, len(records) - 1)


def _falls(window: _Window, tail: _Window) -> int:
    pairs = zip(window.values, window.values[1:])
    return sum(earlier - later > tail.rise / 2 for earlier, later in pairs)


def deepest_fall(values: Sequence[int]) -> int:
    peak, deepest = values[0], 0
    for value in values:
        peak = max(peak, value)
        deepest = max(deepest, peak - value)
    return deepest
