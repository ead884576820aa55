"""How one release is measured: for a leak, here; for its peak or its time, in `cost_gauges.py`."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, Protocol

import msgspec

from torchleak.bisection.axis import Moves, PreparedRelease
from torchleak.history.fault import Reading, read
from torchleak.measuring.archive import Archive
from torchleak.measuring.measurer import Measurer
from torchleak.measuring.reading import Result
from torchleak.measuring.request import Request
from torchleak.records.model import Record

Metric = Literal["leak", "peak", "time"]


@dataclass(frozen=True)
class MeasuredRelease:
    """One release's measurement."""

    reading: Reading
    result: Result | None = None
    """Of a search for a leak."""
    packages: Mapping[str, str] = field(default_factory=dict)
    """What was installed beside torch."""
    moved: Moves = field(default_factory=dict)
    device: str | None = None
    """The one that it ran on, if it ran."""
    device_notes: tuple[str, ...] = ()

    @property
    def record(self) -> Record | None:
        return self.result.record if self.result else None

    @property
    def is_reused(self) -> bool:
        return bool(self.result and self.result.reused)


class Gauge(Protocol):
    metric: Metric

    def is_stored(self, candidate: PreparedRelease) -> bool: ...

    def measure(self, candidate: PreparedRelease) -> MeasuredRelease:
        """Raises Unavailable where the release cannot be had."""

    def measure_both(
        self, one: PreparedRelease, other: PreparedRelease
    ) -> tuple[MeasuredRelease, MeasuredRelease]: ...


class LeakGauge:
    metric: Metric = "leak"

    def __init__(self, archive: Archive, *, reuse: bool) -> None:
        self._archive, self._reuse = archive, reuse

    def is_stored(self, candidate: PreparedRelease) -> bool:
        return self._stored(candidate, {}) is not None

    def measure(self, candidate: PreparedRelease) -> MeasuredRelease:
        request = candidate.request
        with candidate.measurer() as measurer:
            extras = extras_of(measurer, request)
            if record := self._stored(candidate, extras):
                return _trial(record, Result(record, reused=True), extras)
            result = measurer.verdict(request)
        record = result.record
        if candidate.is_repeat and measurer.release:
            settings = request.settings(**_departures(candidate))
            record = msgspec.structs.replace(record, settings=settings)
        self._archive.keep(record)
        return _trial(record, result, extras)

    def measure_both(
        self, one: PreparedRelease, other: PreparedRelease
    ) -> tuple[MeasuredRelease, MeasuredRelease]:
        return self.measure(one), self.measure(other)

    def _stored(self, candidate: PreparedRelease, extras: Mapping[str, str]) -> Record | None:
        if not self._reuse or not isinstance(candidate.torch, str):
            return None
        departures = _departures(candidate)
        return self._archive.stored(candidate.request, candidate.torch, extras, **departures)


def _trial(record: Record, result: Result, extras: Mapping[str, str]) -> MeasuredRelease:
    notes = tuple(record.details.get("device_notes", ()))
    return MeasuredRelease(read(record), result, extras, device=record.device, device_notes=notes)


def extras_of(measurer: Measurer, request: Request) -> Mapping[str, str]:
    """Only an install tells which versions the requirements come to today."""
    return measurer.interpreter(request).extras if request.target.requirements else {}


def _departures(candidate: PreparedRelease) -> dict[str, str | None]:
    repeat = "repeat" if candidate.is_repeat else None
    return {"python": candidate.python, "numpy": candidate.numpy, "repeat": repeat}
