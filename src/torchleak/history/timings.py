"""Which of a machine's timings can be set against each other, and what differs beyond noise."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

import msgspec

from torchleak.records.model import TIMING_METHOD, Entry, Timing, best
from torchleak.support.estimate import Estimate, scatter
from torchleak.targets.target import Target

_FIRST_METHOD = 1

Figure = Literal["time", "peak"]
Place = tuple[str, str | None, str, str | None]
"""How a Key begins: scenario, variant, device and release."""


@dataclass(frozen=True)
class TimeScale:
    """A series' times are ratios to `anchor`, multiplied by the `seconds` that it first took."""

    anchor: str
    seconds: float


@dataclass(frozen=True)
class CostChange:
    figure: Figure
    before: Timing
    after: Timing
    old: Estimate
    new: Estimate
    margin: float = 0.0
    """The scatter of the series, by which the two intervals must be apart."""

    @property
    def kind(self) -> Literal["worse", "better", "within_noise"]:
        if self.new.is_worse_than(self.old, gap=self.margin):
            return "worse"
        return "better" if self.old.is_worse_than(self.new, gap=self.margin) else "within_noise"

    @property
    def ratio(self) -> float | None:
        return self.new.value / self.old.value if self.old.value else None

    @property
    def is_steady(self) -> bool:
        return self.old.is_steady and self.new.is_steady


def is_current(timing: Timing, target: Target) -> bool:
    """Of today's workload, at the size that its own method has for it."""
    sizes = {
        TIMING_METHOD: target.timed_size(timing.device),
        _FIRST_METHOD: target.default_size(timing.device),
    }
    return timing.workload == target.version and timing.size == sizes.get(timing.method)


def comparable(entries: Iterable[Entry], targets: Mapping[str, Target]) -> list[Timing]:
    """One machine's, with at most one for each release of a series, and each series on one scale.

    A scenario's timings by the first method stand only until it has one taken in turns.
    """
    timings = [
        timing
        for timing in entries
        if isinstance(timing, Timing) and not timing.settings and timing.build != "external"
        if timing.scenario in targets and is_current(timing, targets[timing.scenario])
    ]
    renewed = {timing.scenario for timing in timings if timing.time}
    standing = (t for t in timings if t.method == TIMING_METHOD or t.scenario not in renewed)
    chosen: list[Timing] = []
    for members in _by_series(standing):
        scale = scale_of(members)
        on_it = (t for t in members if not (scale and t.time) or t.anchor == scale.anchor)
        by_release = best((_rescaled(timing, scale) for timing in on_it), Timing).values()
        # A failure by one method must not stand beside a value by the other.
        ordered = sorted(by_release, key=lambda timing: (timing.has_value, timing.date))
        chosen += {timing.torch: timing for timing in ordered}.values()
    return chosen


def scale_of(series: Iterable[Timing]) -> TimeScale | None:
    """The anchor that the most releases were timed against; of equals, the latest."""
    timings = sorted(series, key=lambda timing: timing.date)
    scales = [(t, TimeScale(t.anchor, t.anchor_seconds)) for t in timings if t.anchor and t.time]
    releases = Counter(anchor for anchor, _ in {(t.anchor, t.torch) for t, _ in scales})
    latest_first = [scale.anchor for _, scale in reversed(scales)]
    anchor = max(latest_first, key=releases.__getitem__, default=None)
    return next((scale for _, scale in scales if scale.anchor == anchor), None)


def cost_changes(timings: Sequence[Timing], before: str, after: str) -> list[CostChange]:
    """Every figure that both releases have with an interval.

    `timings` are `comparable`, and have the oldest release first.
    """
    changes: list[CostChange] = []
    for series in _by_series(timings):
        by_release = {timing.torch: timing for timing in series}
        if before in by_release and after in by_release:
            changes += _changes(by_release[before], by_release[after], series)
    return changes


def changes_beyond_noise(timings: Sequence[Timing]) -> list[CostChange]:
    """From each release to the next that was timed. `timings` has the oldest first."""
    return [
        change
        for series in _by_series(timings)
        for before, after in pairwise(series)
        for change in _changes(before, after, series)
        if change.kind != "within_noise"
    ]


def _by_series(timings: Iterable[Timing]) -> Iterable[list[Timing]]:
    series = defaultdict(list)
    for timing in timings:
        series[timing.key[:3]].append(timing)
    return series.values()


def _changes(before: Timing, after: Timing, series: Sequence[Timing]) -> Iterator[CostChange]:
    if before.time and after.time:
        margin = scatter([time.value for timing in series if (time := timing.time)])
        yield CostChange("time", before, after, before.time, after.time, margin)
    # The import does no work, so its whole process stands for it.
    if (old := before.work_peak or before.resident_peak) and (
        new := after.work_peak or after.resident_peak
    ):
        yield CostChange("peak", before, after, old, new)


def _rescaled(timing: Timing, scale: TimeScale | None) -> Timing:
    """Shards that were merged each began a scale of their own."""
    if not scale or not timing.time or timing.anchor_seconds == scale.seconds:
        return timing
    time = timing.time.scaled(scale.seconds / timing.anchor_seconds)
    return msgspec.structs.replace(timing, **Timing.fields_of(time), anchor_seconds=scale.seconds)
