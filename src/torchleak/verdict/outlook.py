"""What growth means for a longer run: how fast it takes memory, and when that runs out."""

from __future__ import annotations

from bisect import bisect_right
from dataclasses import dataclass
from typing import Iterator

from torchleak.trace.counters import HOST_BYTES, Samples
from torchleak.trace.model import Room, Series, Trace
from torchleak.verdict import thresholds as limit
from torchleak.verdict.model import Verdict
from torchleak.verdict.stages import Stage
from torchleak.verdict.trend import keeps_rising, late_rate


@dataclass(frozen=True)
class Deadline:
    room: Room
    steps: float
    seconds: float


def steps_per_second(series: Series) -> float:
    """Over the second half."""
    times, steps = series.times, series.samples["step"]
    half = max(0, min(bisect_right(steps, steps[-1] / 2), len(steps) - 1) - 1)
    return (steps[-1] - steps[half]) / max(1e-6, times[-1] - times[half])


def host_rate(verdict: Verdict) -> float:
    """Bytes a step. `resident` sees the heap's memory too, so only the larger of them counts."""
    rates = {name: rate for name, rate in verdict.growth.items() if name in HOST_BYTES}
    return max(rates.pop("heap", 0), rates.pop("resident", 0)) + sum(rates.values())


def find_deadline(trace: Trace, verdict: Verdict, others: float = 0.0) -> Deadline | None:
    """`others` is the bytes a second that the job's other processes take of the host."""
    if not verdict.series or not (pace := steps_per_second(verdict.series)):
        return None
    deadlines = (
        Deadline(room, room.free / rate, room.free / rate / pace)
        for room, rate in _what_fills(trace, verdict, verdict.series.samples, others / pace)
        if rate > 0
    )
    return min(deadlines, key=lambda deadline: deadline.steps, default=None)


def _what_fills(
    trace: Trace, verdict: Verdict, samples: Samples, others: float
) -> Iterator[tuple[Room, float]]:
    steps = samples["step"]
    if rate := host_rate(verdict):
        free = trace.room.free - _headroom(samples, "host_peak", "resident")
        yield Room(max(0, free), trace.room.place), rate + others
        taken = [-free for free in samples.get("shared_room", ())]
        if taken and keeps_rising(steps, taken, limit.RESIDENT):  # a container's is often small
            free = samples["shared_room"][0 if trace.policy.observer != "watch" else -1]
            yield Room(free, "shared memory"), late_rate(steps, taken)
    on_device = ("device_allocated", "device_driver", "device_used")
    rate = max(verdict.growth.get(name, 0) for name in on_device)
    if "device_room" in samples:
        free = samples["device_room"][-1] - _headroom(samples, "device_peak", "device_allocated")
        # What is kept may also strand the rest of each segment that it lands in.
        split = samples.get("device_split")
        if rate and split and keeps_rising(steps, split, limit.RESIDENT):
            free, rate = free - (split[-1] - split[1]), rate + late_rate(steps, split)
        yield Room(max(0, free), "device"), rate
    elif verdict.process and verdict.process.device_free_bytes is not None:
        yield Room(verdict.process.device_free_bytes, "device"), rate


def _headroom(samples: Samples, peak: str, level: str) -> int:
    """What a step needs for a moment. A peak that does not rise with the leak was set-up's."""
    peaks = samples.get(peak)
    if not peaks or level not in samples or peaks[-1] <= peaks[len(peaks) // 2]:
        return 0
    return max(0, peaks[-1] - samples[level][-1])


def fits_until_it_ends(trace: Trace, stage: Stage, verdict: Verdict) -> bool:
    """True too for a loop whose length is not known."""
    deadline, left = find_deadline(trace, verdict), stage.seconds_left
    return deadline is None or left is None or left < deadline.seconds
