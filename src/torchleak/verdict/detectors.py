"""The faults that are no growth of a counter. Each detector looks at the readings on its own."""

from __future__ import annotations

from bisect import bisect_left
from statistics import median
from typing import Iterator

from torchleak.trace.counters import COLLECTED, Samples
from torchleak.trace.model import Exhaustion, Series
from torchleak.trace.steps import StepKind
from torchleak.verdict import thresholds as limit
from torchleak.verdict.model import Fault, Plateau


def find_cycles(series: Series) -> Iterator[Fault]:
    """What collections free in the second half of the run, if they keep finding it."""
    samples, steps = series.samples, series.samples["step"]
    start = max(limit.WARM_UP_STEPS, min(bisect_left(steps, steps[-1] / 2), len(steps) - 3))

    def rate(freed: list[int]) -> float:
        # No single collection may carry the mean: cap each at the largest that recurs.
        cap = median(sorted(freed)[-5:]) if len(freed) > 2 else min(freed)
        return sum(min(amount, cap) for amount in freed) / max(1, steps[-1] - steps[start - 1])

    for counter in COLLECTED:
        freed = unusual = samples.get(f"freed_{counter}", [])[start:]
        if counter == "heap" and "ordinary" in samples and not series.step_kind.is_repeated:
            # Python's objects set the collector off by their number. A tensor's bytes do not.
            unusual = [max(0, a - b) for a, b in zip(freed, samples["ordinary"][start:])]
        if len(freed) > 1 and rate(unusual) >= limit.CYCLE_BYTES:
            yield Fault("cycle", counter, "garbage", series.step_kind, rate(freed))


def is_uncollected_garbage(samples: Samples, counter: str, rate: float) -> bool:
    """With the collector off, the first readings still collect, and so show what piles up."""
    freed, objects = samples.get(f"freed_{counter}"), samples.get("garbage_objects", ())
    if not freed or not samples.get("collector_off", [0])[-1]:
        return False
    steps = samples["step"]
    finds = [i for i in range(limit.WARM_UP_STEPS + 1, len(steps)) if objects[i] > objects[i - 1]]
    span = steps[finds[-1]] - steps[finds[0] - 1] if len(finds) >= 3 else 0
    return bool(span) and sum(freed[i] for i in finds) >= rate * span / 2


def stranded_bytes(samples: Samples) -> int | None:
    has_cache = "device_reserved" in samples
    last = limit.STRANDED_READINGS_WITH_CACHE if has_cache else limit.STRANDED_READINGS
    return min(samples["stranded"][-last:]) if "stranded" in samples else None


def find_stranded(series: Series, exhaustion: Exhaustion | None) -> Iterator[Fault]:
    stranded = stranded_bytes(series.samples)
    if exhaustion:
        yield from find_shortfall(series.step_kind, exhaustion)
    # On mps there is no `held`: its stranded bytes include the framework's own memory.
    elif (
        (held := series.samples.get("held"))
        and stranded
        and stranded >= max(limit.STRANDED_BYTES, held[-1])
    ):
        yield Fault("fragmentation", "device_reserved", "stranded", series.step_kind, size=stranded)


def find_shortfall(step_kind: StepKind, exhaustion: Exhaustion) -> Iterator[Fault]:
    """An allocation failed for want of less than was stranded."""
    if 0 < (exhaustion.shortfall or 0) <= (stranded := exhaustion.stranded):
        yield Fault("fragmentation", "device_reserved", "shortfall", step_kind, size=stranded)


def readings_until_full(samples: Samples, refusals: int) -> int | None:
    """Where the program caught out-of-memory errors and the device stayed full: when it filled."""
    counts = samples.get("refusals", ())
    first = next((row for row, count in enumerate(counts) if count), 0)
    if first <= limit.WARM_UP_STEPS:
        return None
    in_use = [sum(pair) for pair in zip(samples["device_allocated"], samples["device_driver"])]
    goes_on_well = refusals == counts[first] and len(counts) - first > limit.MIN_STEPS
    return None if goes_on_well or in_use[-1] < limit.STILL_FULL * max(in_use) else first


def cached_bytes(samples: Samples) -> list[int]:
    return [reserved - held for reserved, held in zip(samples["device_reserved"], samples["held"])]


def find_growing_cache(samples: Samples) -> Plateau | None:
    """Cached blocks that are never reused: alarming in `nvidia-smi`, but given back at need."""
    if "device_reserved" not in samples or len(samples["step"]) <= limit.MIN_STEPS:
        return None
    steps, cached = samples["step"], cached_bytes(samples)
    late = [i for i in range(limit.WARM_UP_STEPS + 1, len(steps)) if steps[i] > steps[-1] / 2]
    risen = sum(max(0, cached[i] - cached[i - 1]) for i in late)
    records = sum(cached[i] > max(cached[:i]) for i in late)
    was_flushed = samples["flushes"][-1] > samples["flushes"][late[0] - 1]
    if risen < limit.STRANDED_BYTES or not (
        was_flushed or records >= limit.RISES_OF_A_GROWING_CACHE
    ):
        return None
    rate = risen / (steps[-1] - steps[late[0] - 1])
    return Plateau("device_reserved", max(samples["device_reserved"]), rate)
