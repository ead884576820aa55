"""Which steps a time or a peak is about."""

import dataclasses
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from torchleak.measuring.measurer import Measurer
from torchleak.measuring.request import Request
from torchleak.support.estimate import Unmeasured
from torchleak.trace.counters import Resource
from torchleak.trace.model import Limits
from torchleak.trace.steps import Identity, StepKind

_SHORT_CHECK = Limits(budget=3.0, max_steps=32)


@dataclass(frozen=True)
class Stepping:
    step_kind: StepKind | None
    """None for a program that has no step, and cannot be repeated in one process."""
    process: Identity
    steps: int
    """It makes at least so many."""
    device: str
    processes: int = 1
    notes: tuple[str, ...] = ()
    """About the device."""
    ran_out_on: str | None = None
    """The device whose memory it ran out of, after those steps."""


_found: WeakKeyDictionary[Measurer, dict[object, Stepping | Unmeasured]] = WeakKeyDictionary()


def at_timing_size(request: Request) -> Request:
    """Unless a size was asked for."""
    has_one = request.target.uses_timing_size(request.device) and request.size is None
    return dataclasses.replace(request, size="timing") if has_one else request


def memory_of(device: str) -> tuple[Resource, ...]:
    """A Mac's GPU takes the host's memory, and reaches the memory cap before Metal refuses."""
    return ("host",) if device == "cpu" else ("host", "device") if device == "mps" else ("device",)


def find_stepping(measurer: Measurer, request: Request) -> Stepping | Unmeasured:
    """A program's step is the one that a short verdict on it takes."""
    if request.target.kind == "scenario":
        return Stepping(StepKind("scenario"), Identity(), request.limits.max_steps, request.device)
    known = _found.setdefault(measurer, {})
    if (key := request.key(None)) not in known:
        known[key] = _find_by_short_check(measurer, request)
    return known[key]


def _find_by_short_check(measurer: Measurer, request: Request) -> Stepping | Unmeasured:
    result = measurer.verdict(
        dataclasses.replace(request, limits=_SHORT_CHECK, timeout=request.step_timeout)
    )
    record, subject = result.record, result.subject
    if record.verdict == "unsupported":
        return Unmeasured("unsupported", record.reason, "api" if record.is_settled else None)
    is_named = request.target.step.source not in (None, "run")
    ran_out_on = record.device if result.ran_out_of in memory_of(record.device) else None
    if record.verdict == "error" or subject is None or (is_named and not record.steps):
        return Unmeasured("error", record.reason, ran_out_on=ran_out_on)
    sources = [process["step_source"] for process in record.details.get("processes", ())]
    return Stepping(
        subject.step_kind if record.steps else None,
        subject.process,
        record.steps,
        record.device,
        max(1, sources.count(subject.step_kind.source)),
        tuple(record.details.get("device_notes", ())),
        ran_out_on,
    )
