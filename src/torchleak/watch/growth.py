"""A leak that the verdict code has found: how long it has lasted, and how long it can go on."""

from bisect import bisect_right
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise

from torchleak.measuring.process_tree import Room
from torchleak.verdict.judge import BYTE_COUNTERS
from torchleak.verdict.process import Judgement
from torchleak.verdict.series import Series

# Growth in stairs may be cut anywhere.
_SHARE_OF_ITS_RATE, _SHARE_IN_EACH_PART = 0.75, 0.3
_PARTS, _LONG = 6, 3


@dataclass(frozen=True)
class Deadline:
    place: str
    """`host`, `cgroup` or `device`."""
    seconds: float
    room_bytes: int


@dataclass(frozen=True)
class Growth:
    judgement: Judgement
    series: Series

    @property
    def counter(self) -> str:
        return self.judgement.finding.counter or ""

    @property
    def seconds(self) -> float:
        return self.series.times[-1] - self.series.times[0]

    @property
    def late_bytes(self) -> float | None:
        """Over the second half of the series. None where a count grows, and no bytes."""
        rate = self.judgement.finding.growth[self.counter]
        return rate * self.series.steps / 2 if self.counter in BYTE_COUNTERS else None

    @property
    def host_bytes_per_second(self) -> float:
        rates = self.judgement.finding.growth
        own = max(rates.get("heap", 0), rates.get("resident", 0))
        return (own + rates.get("children", 0)) * self._steps_per_second()

    def has_lasted(self, seconds: float) -> bool:
        """A verdict speaks of the end of a series, and a brief climb there may be a warm-up."""
        times, steps = self.series.times, self.series.samples["step"]
        start = bisect_right(times, times[-1] - max(seconds, self.seconds / 2)) - 1
        if start < 0:
            return False
        values, steps = self.series.samples[self.counter][start:], steps[start:]
        floors = list(accumulate(reversed(values), min))[::-1]
        rate = self.judgement.finding.growth[self.counter]

        def slope(first: int, last: int) -> float:
            return (floors[last] - floors[first]) / max(1, steps[last] - steps[first])

        # Only a long series is allowed pauses, as between the stairs of epochs.
        parts = _PARTS if self.seconds < _LONG * seconds else 1
        edges = [(len(steps) - 1) * part // parts for part in range(parts + 1)]
        slopes = [slope(first, last) for first, last in pairwise(edges) if last > first]
        is_even = bool(slopes) and min(slopes) >= _SHARE_IN_EACH_PART * max(slopes)
        return is_even and slope(0, -1) >= _SHARE_OF_ITS_RATE * rate

    def deadline(self, host: Room, device_room: int | None, others: float = 0.0) -> Deadline | None:
        """`others` is the bytes a second that the job's other processes take of the host."""
        deadlines = []
        if own := self.host_bytes_per_second:
            deadlines.append(Deadline(host.place, host.free / (own + others), host.free))
        rate = self.judgement.finding.growth.get("device_allocated", 0) * self._steps_per_second()
        if rate and device_room is not None:
            deadlines.append(Deadline("device", device_room / rate, device_room))
        return min(deadlines, key=lambda deadline: deadline.seconds, default=None)

    def _steps_per_second(self) -> float:
        times, steps = self.series.times, self.series.samples["step"]
        half = max(0, min(bisect_right(steps, steps[-1] / 2), len(steps) - 1) - 1)
        return (steps[-1] - steps[half]) / max(1e-6, times[-1] - times[half])


def naming_live_bytes(judgement: Judgement) -> Judgement:
    """Kept blocks pin more pages than they fill. `check` gives the blocks, and so does this."""
    finding = judgement.finding
    heap = finding.growth.get("heap", 0)
    if finding.counter != "resident" or heap <= finding.growth.get("resident", 0) / 10:
        return judgement
    return replace(judgement, finding=replace(finding, counter="heap", bytes_per_step=round(heap)))
