"""A measured figure with its noise, and the one rule for when one is worse than another."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import median
from typing import Literal

from torchleak.support.units import MIB

LEAST_CHANGE = 0.05
"""Two builds of the same code differ by a few percent, by where it happens to lie in memory."""
STEADY = 0.05
"""A time whose `spread` is wider than this is marked as unsteady."""
RESIDENT_NOISE = 16 * MIB
"""How far malloc's free lists and late imports move a peak that is read from resident memory."""
# Turns within one process cannot show what differs from one process to the next.
_LEAST_SPREAD = 0.01
_CHANCE_OF_MISSING = 0.05
_ENOUGH_FOR_SCATTER = 8


@dataclass(frozen=True)
class Estimate:
    """Seconds or bytes."""

    value: float
    low: float
    high: float
    is_steady: bool = True
    samples: tuple[float, ...] = field(default=(), compare=False, repr=False)

    @staticmethod
    def around(value: float, noise: float) -> "Estimate":
        return Estimate(value, max(0, value - noise), value + noise)

    @property
    def spread(self) -> float:
        """Half of the interval, as a share of the value."""
        return (self.high - self.low) / (2 * self.value) if self.value else 0.0

    @property
    def has_known_noise(self) -> bool:
        return math.isfinite(self.high)

    def is_worse_than(
        self, other: "Estimate", factor: float = 1 + LEAST_CHANGE, gap: float = 0.0
    ) -> bool:
        """Over `factor` times as large, with an interval that lies `gap` (a share) above."""
        return self.value > other.value * factor and self.low > other.high + abs(other.high) * gap

    def differs_from(
        self, other: "Estimate", factor: float = 1 + LEAST_CHANGE, gap: float = 0.0
    ) -> bool:
        return self.is_worse_than(other, factor, gap) or other.is_worse_than(self, factor, gap)

    def ratio_to(self, unit: "Estimate") -> float:
        """Against a figure of zero, its noise is the unit."""
        return self.value / (unit.value or unit.high or 1)

    def scaled(self, factor: float) -> "Estimate":
        samples = tuple(sample * factor for sample in self.samples)
        return Estimate(
            self.value * factor, self.low * factor, self.high * factor, self.is_steady, samples
        )


@dataclass(frozen=True)
class Unmeasured:
    """Why there is no Estimate."""

    verdict: Literal["unsupported", "error"]
    reason: str
    lack: Literal["api", "device"] | None = None
    ran_out_on: str | None = None
    """The device whose memory it ran out of."""


def scatter(times: Sequence[float]) -> float:
    """How far nine in ten neighbours of a series differ by chance; 0 for too short a series.

    One timing's interval cannot show this: it comes from one minute and three interpreters.
    """
    if len(times) < _ENOUGH_FOR_SCATTER:
        return 0.0
    return 2.5 * median(abs(a - b) / (max(a, b) or 1) for a, b in pairwise(times))


def estimate_median(samples: Sequence[float]) -> Estimate:
    """With the sign test's 95% interval, which assumes nothing about the shape of the noise."""
    ordered, middle = sorted(samples), median(samples)
    outside = _ranks_outside(len(ordered))
    low = min(ordered[max(outside, 0)], middle * (1 - _LEAST_SPREAD))
    high = max(ordered[-1 - max(outside, 0)], middle * (1 + _LEAST_SPREAD))
    is_steady = outside >= 0 and high - low <= 2 * STEADY * middle
    return Estimate(middle, low, high, is_steady, tuple(samples))


def estimate_in_turns(turns: Sequence[Sequence[float]]) -> list[Estimate]:
    """Each side's seconds, round by round. What slows a whole round cancels in its ratios.

    The first side is the unit, so the noise of each pair is in the other's interval.
    """
    first = turns[0]
    if len(turns) == 1:
        return [estimate_median(first)]
    ratios = ([own / unit for own, unit in zip(side, first, strict=True)] for side in turns)
    return [estimate_median(side).scaled(median(first)) for side in ratios]


def _ranks_outside(count: int) -> int:
    """How many samples at each end lie outside the interval; -1 if even all are too few."""
    tail = 0
    for rank in range(count):
        tail += math.comb(count, rank)
        if 2 * tail / 2**count > _CHANCE_OF_MISSING:
            break
    return rank - 1
