"""A process that is followed from outside takes no steps, so its answer is given in seconds."""

from collections.abc import Iterator
from dataclasses import replace

from torchleak.support.units import format_bytes, format_duration
from torchleak.trace.counters import BYTE_COUNTERS
from torchleak.trace.steps import TICKS_PER_SECOND
from torchleak.verdict.model import Verdict

_NAMES = {
    "resident": "resident memory",
    "device_used": "device memory",
    "processes": "the number of its processes",
}


def is_by_the_clock(verdict: Verdict) -> bool:
    return bool(verdict.series and verdict.series.step_kind.is_by_the_clock)


def as_told(verdict: Verdict) -> Verdict:
    """The judge counts ticks. In an answer, a second stands in for the step."""
    if not is_by_the_clock(verdict):
        return verdict
    return replace(
        verdict,
        faults=tuple(
            replace(f, rate=f.rate * TICKS_PER_SECOND, detection_limit=_scaled(f.detection_limit))
            for f in verdict.faults
        ),
        allowances=tuple(replace(a, rate=a.rate * TICKS_PER_SECOND) for a in verdict.allowances),
        detection_limit=_scaled(verdict.detection_limit),
        steps=round(verdict.steps / TICKS_PER_SECOND),
    )


def _scaled(rate: float | None) -> float | None:
    return rate and rate * TICKS_PER_SECOND


def _grew(counter: str, rate: float) -> str:
    size = format_bytes(rate) if counter in BYTE_COUNTERS else f"{rate:.3g}"
    return f"{_NAMES.get(counter, counter)} grew by {size} a second"


def reason_by_the_clock(verdict: Verdict) -> str:
    assert verdict.series
    told, whole = as_told(verdict), format_duration(verdict.steps / TICKS_PER_SECOND)
    if told.faults:
        seen = format_duration(verdict.series.steps / TICKS_PER_SECOND)
        stretch = whole if seen == whole else f"the last {seen} of {whole}"
        return f"{_grew(told.faults[0].counter, told.faults[0].rate)} over {stretch}"
    if told.doubts:
        name = _NAMES.get(told.doubts[0].counter or "")
        what = f"{name} is rising, but " if name else ""
        return f"{what}after {whole} it is too early to tell a leak from warm-up"
    if told.plateau:
        name, size = _NAMES.get(told.plateau.counter), told.plateau.size
        grown = format_bytes(size) if told.plateau.counter in BYTE_COUNTERS else f"{size:.3g}"
        return f"{name} grew by {grown} and had stopped after {whole}"
    if tolerated := next((a for a in told.allowances if a.cause == "tolerated"), None):
        return f"{_grew(tolerated.counter, tolerated.rate)}, as is tolerated"
    return f"no growth above {format_bytes(told.detection_limit or 0)} a second in {whole}"


def notes_by_the_clock(verdict: Verdict) -> Iterator[str]:
    for fault in as_told(verdict).faults[1:]:
        yield f"Also: {_grew(fault.counter, fault.rate)}."
    if verdict.faults:
        yield "It is followed from outside, where what an allocator caches counts as in use."
    else:
        yield "It is followed from outside, with its descendants: small growth is not seen."
