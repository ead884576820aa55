"""Pure: which steps of a second run to compare, going by the curve of the first."""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate, pairwise

from torchleak.support.units import KIB, MIB
from torchleak.trace.counters import BYTE_COUNTERS, Samples
from torchleak.verdict.model import BuildUp
from torchleak.verdict.thresholds import WARM_UP_STEPS

WINDOWS = 4
# Round numbers, so that each window holds a periodic task equally often.
_STRIDES = (1, 2, 5, 10, 20, 50, 100, 200, 400, 500, 1000)
_TOLERANCE = 0.1
# Enough for a window's growth to stand out from a few stray blocks.
_WANTED_STEPS, _WANTED_BYTES = 10, 8 * KIB
_MOST_BYTES = 64 * MIB


def growth_curve(samples: Samples, counter: str, *, cycle: bool) -> list[int]:
    """The counter at each reading; for a cycle, as it would stand with the collector off."""
    if not cycle:
        return list(samples[counter])
    freed = accumulate(samples[f"freed_{counter}"])
    return [live + garbage for live, garbage in zip(samples[counter], freed, strict=True)]


def plan_marks(samples: Samples, counter: str, rate: float, *, cycle: bool = False) -> list[int]:
    """The earliest windows that each grew at the final rate: by then the caches are full."""
    steps, values = samples["step"], growth_curve(samples, counter, cycle=cycle)
    end = steps[-1]
    if troughs := troughs_of(samples):
        plans: list[Sequence[int]] = [troughs[first:][:3] for first in range(len(troughs) - 2)]
        return _earliest_steady(plans, steps, values, rate) or troughs[-3:]
    wanted = max(_WANTED_STEPS, _WANTED_BYTES / rate if counter in BYTE_COUNTERS else 0)
    # A run with few steps had slow or large ones.
    wanted = min(wanted, end / (4 * WINDOWS), _MOST_BYTES / rate)
    shortest = max((stride for stride in _STRIDES if stride <= wanted), default=1)
    plans = [
        range(start, start + WINDOWS * stride + 1, stride)
        for stride in _STRIDES
        if stride >= shortest
        for start in steps
        if start > WARM_UP_STEPS and start + WINDOWS * stride <= end
    ]
    return _earliest_steady(plans, steps, values, rate) or last_marks(end)


def marks_within(climb: BuildUp) -> list[int]:
    """Early in the pass, after its first steps have replaced what the last one left."""
    first = climb.first_step + WARM_UP_STEPS
    stride = min(_WANTED_STEPS, (climb.last_step - first) // WINDOWS, _MOST_BYTES // climb.rate)
    return list(range(first, climb.last_step + 1, max(1, int(stride))))[: WINDOWS + 1]


def troughs_of(samples: Samples) -> list[int]:
    """The steps at which each pass had freed its memory, if the verdict rests on those alone.

    Between them memory climbs by design, so no other steps can be compared.
    """
    later = [step for step in samples["step"] if step > WARM_UP_STEPS]
    return later if len(later) > 2 and later[0] > WARM_UP_STEPS + 1 else []


def last_marks(end: int) -> list[int]:
    """The second half of a run, on which the verdict rests."""
    stride = max(1, end // (2 * WINDOWS))
    first = max(end - WINDOWS * stride, min(WARM_UP_STEPS, end - 2), 0)
    return list(range(first, end + 1, stride))


def census_marks(marks: Sequence[int]) -> list[int]:
    """A census is slow, and three tell steady growth from a jump."""
    return sorted({marks[0], marks[len(marks) // 2], marks[-1]})


def _earliest_steady(
    plans: Sequence[Sequence[int]], steps: Sequence[int], values: Sequence[int], rate: float
) -> list[int] | None:
    for plan in sorted(plans, key=lambda plan: plan[-1]):
        points = pairwise((step, _value_at(step, steps, values)) for step in plan)
        if all(abs((b - a) / (t - s) / rate - 1) <= _TOLERANCE for (s, a), (t, b) in points):
            return list(plan)
    return None


def _value_at(step: int, steps: Sequence[int], values: Sequence[int]) -> float:
    after = bisect_left(steps, step)
    if steps[after] == step:
        return values[after]
    part = (step - steps[after - 1]) / (steps[after] - steps[after - 1])
    return values[after - 1] + part * (values[after] - values[after - 1])
