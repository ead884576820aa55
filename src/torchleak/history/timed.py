"""The times and peaks of one variant on one device, across releases and builds."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from torchleak.history.change import Change, Timeline, estimates_in
from torchleak.history.entries import cost_timeline
from torchleak.history.observation import Metric, Observation
from torchleak.records.model import Timing
from torchleak.releases.table import is_release
from torchleak.support.estimate import scatter

COSTS: tuple[Metric, ...] = ("time", "peak")


@dataclass(frozen=True, eq=False)
class TimedSeries:
    timings: Sequence[Timing]
    """Oldest first."""

    @cached_property
    def place(self) -> tuple[str, str | None, str]:
        """Scenario, variant and device."""
        return self.timings[0].key[:3]

    @cached_property
    def by_release(self) -> dict[str, Timing]:
        return {timing.torch or "": timing for timing in self.timings}

    @cached_property
    def timelines(self) -> dict[Metric, Timeline]:
        """No figure is raised until it is held against a lower one."""
        return {
            metric: {r: o.held_against([]) for r, o in cost_timeline(self.timings, metric).items()}
            for metric in COSTS
        }

    @cached_property
    def _scatter(self) -> float:
        times = estimates_in(self.timelines["time"]).items()
        return scatter([time.value for name, time in times if is_release(name)])

    def changes(self, before: str, after: str) -> list[Change]:
        """Of each figure that both have."""
        return [
            Change(self._held(timeline[before], new), self._held(new, timeline[before]))
            for timeline in self.timelines.values()
            if before in timeline and (new := timeline.get(after))
        ]

    def latest_change(self, release: str, metric: Metric) -> Change | None:
        """From the official release that was timed before it; from itself, if there is none."""
        names = list(timeline := self.timelines[metric])
        if release not in timeline:
            return None
        before = next(filter(is_release, reversed(names[: names.index(release)])), release)
        return next(c for c in self.changes(before, release) if c.after.metric == metric)

    def _held(self, own: Observation, other: Observation) -> Observation:
        mine, theirs = own.estimate, other.estimate
        gap = self._scatter if own.metric == "time" else 0.0
        is_raised = mine and theirs and mine.is_worse_than(theirs, gap=gap)
        return own.held_against([other], gap=gap) if is_raised else own
