"""What stays in one counter from pass to pass, where memory is let go or comes in jumps."""

from __future__ import annotations

from dataclasses import dataclass, replace
from itertools import accumulate
from statistics import median
from typing import Literal, Sequence

from torchleak.trace.counters import COUNTERS, CounterSpec, Samples, live_bytes
from torchleak.verdict import thresholds as limit
from torchleak.verdict.trend import Shape, Trend, assess, deepest_fall


@dataclass(frozen=True)
class Kept:
    trend: Trend
    evidence: Literal["steady", "passes", "jumps"] = "steady"
    rows: Sequence[int] = ()
    """The readings that show it, if not all do."""
    last_gain: int = 0
    """Of the last pass or jump."""


def find_troughs(samples: Samples) -> list[int]:
    """The readings after which a long, even climb was let go, if the run is made of such climbs."""
    live, steps = live_bytes(samples), samples["step"]
    rises = [later - earlier for earlier, later in zip(live, live[1:])]
    is_rise = [rise >= COUNTERS["heap"].floor for rise in rises]
    falls = [row + 1 for row in range(3, len(rises)) if -rises[row] > limit.NOTICEABLE]
    troughs = [
        row
        for row in falls
        if row > 4
        and all(is_rise[row - 4 : row - 1])
        and -rises[row - 1] > limit.FALL_OVER_RISE * max(rises[row - 4 : row - 1])
    ]
    if _are_regular([steps[row] for row in falls]):  # short teeth, with few readings in each
        troughs = falls
    elif not troughs or sum(is_rise) < limit.RISING_SHARE * len(rises):
        return []
    ends = [0, *(steps[row] for row in troughs)]
    longest = max(later - earlier for earlier, later in zip(ends, ends[1:]))
    return troughs if steps[-1] - ends[-1] <= limit.LONGEST_TOOTH * longest else []


def _are_regular(steps: list[int]) -> bool:
    gaps = [later - earlier for earlier, later in zip(steps, steps[1:])]
    usual = median(gaps or [0])
    alike = sum(abs(gap - usual) <= usual * limit.REGULAR_WITHIN for gap in gaps)
    return min(len(gaps), usual) >= limit.MIN_STEPS and alike >= limit.REGULAR_SHARE * len(gaps)


def usual_fall(values: Sequence[int], troughs: Sequence[int]) -> int:
    return round(median([values[row - 1] - values[row] for row in troughs] or [0]))


def kept_in_troughs(
    steps: Sequence[int], values: Sequence[int], scale: CounterSpec, troughs: list[int]
) -> Kept | None:
    """None for a counter that takes no part in the sawtooth."""
    starts = [limit.WARM_UP_STEPS, *troughs]
    climbs = [values[end - 1] - values[start] for start, end in zip(starts, troughs)]
    if not troughs or usual_fall(values, troughs) <= limit.LEAST_FALL_SHARE * max(0, *climbs):
        return None
    if len(troughs) > limit.MIN_STEPS:
        rows = [0, 1, 2, *troughs[1:]]  # the first trough was met by chance, and late
        return Kept(assess(_pick(steps, rows), _pick(values, rows), scale), rows=rows)
    rows = [0, 1, 2, *troughs]
    if len(troughs) > 1:
        return kept_between(steps, values, scale, troughs[-3:], rows)
    # What the first pass left behind includes its warm-up, so it proves no leak.
    left = values[troughs[0]] - values[limit.WARM_UP_STEPS]
    is_much = left > max(limit.SIZEABLE, scale.evidence, limit.FIRST_PASS_SHARE * climbs[0])
    unseen = max(limit.NOTICEABLE, left) / steps[troughs[0]]
    return Kept(Trend(Shape.UNSURE if is_much else Shape.FLAT, unseen), "passes", rows, left)


def kept_between(
    steps: Sequence[int],
    values: Sequence[int],
    scale: CounterSpec,
    ends: Sequence[int],
    rows: Sequence[int] = (),
    evidence: Literal["passes", "jumps"] = "passes",
) -> Kept:
    """From readings at the `ends` of too few passes for a trend. Each stands for many steps."""
    spans = [max(1, steps[later] - steps[earlier]) for earlier, later in zip(ends, ends[1:])]
    gains = [values[later] - values[earlier] for earlier, later in zip(ends, ends[1:])]
    rates = [gain / span for gain, span in zip(gains, spans)]
    enough = max(scale.evidence, limit.NOTICEABLE * scale.is_bytes)
    unseen = max(scale.floor, limit.NOTICEABLE / spans[-1])
    are_alike = len(rates) > 1 and min(rates) > max(scale.floor, limit.LIKE_GAINS * max(rates))
    if are_alike and min(gains) >= enough:
        trend = Trend(Shape.GROWING, unseen, median(rates))
    elif gains[-1] >= max(limit.SIZEABLE, enough) and rates[-1] > scale.floor:
        trend = Trend(Shape.UNSURE, unseen, rates[-1])
    else:
        trend = Trend(Shape.FLAT, max(unseen, rates[-1]))
    return Kept(trend, evidence, rows, gains[-1])


def kept_in_jumps(
    steps: Sequence[int], values: Sequence[int], scale: CounterSpec, *, goes_on: bool
) -> Kept | None:
    """Three like jumps are a leak. Fewer are a doubt, while the next one is not yet overdue."""
    # The floor from each reading on, so that a jump that is let go again is none.
    floors = list(accumulate(reversed(values), min))[::-1]
    least = max(limit.SIZEABLE, scale.evidence)
    jumps = [row for row in range(4, len(values)) if floors[row] - floors[row - 1] >= least][-5:]
    if not jumps or any(later - earlier < 3 for earlier, later in zip(jumps, jumps[1:])):
        return None  # a ramp, which the trend describes
    last, before = steps[jumps[-1]], steps[jumps[-2]] if len(jumps) > 1 else 0
    if steps[-1] - last > limit.OVERDUE * (last - before):
        return None
    if len(lasting := [row for row in jumps if row < len(values) - 1]) >= 3:
        kept = kept_between(steps, values, scale, lasting, [0, 1, 2, *lasting], "jumps")
        if kept.trend.shape is Shape.GROWING:
            return kept
    gain = floors[jumps[-1]] - floors[jumps[-1] - 1]
    noise = deepest_fall(values[len(values) // 2 :])
    if not goes_on or gain < limit.JUMP_OVER_NOISE * noise:
        return None
    return Kept(Trend(Shape.UNSURE, scale.floor, gain / max(1, last - before)), "jumps", (), gain)


def without_a_last_jump(kept: Kept, values: Sequence[int]) -> Kept:
    """For a program that has ended: one jump, as for a last batch of another size, was its last."""
    late = values[len(values) // 2 :]
    jump = max(later - earlier for earlier, later in zip(late, late[1:]))
    is_one_jump = 0 < limit.ALL_IN_ONE * (late[-1] - late[0]) <= jump <= 2 * (late[-1] - late[0])
    if kept.trend.shape is not Shape.UNSURE or not is_one_jump:
        return kept
    return Kept(replace(kept.trend, shape=Shape.SETTLED, rate=0.0))


def _pick(values: Sequence[int], rows: Sequence[int]) -> list[int]:
    return [values[row] for row in rows]


def select(samples: Samples, rows: Sequence[int]) -> Samples:
    return {name: _pick(column, rows) for name, column in samples.items()} if rows else samples
