"""How one release is measured: for a leak, for its peak or for its time."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path

import msgspec

from torchleak.bisection.axis import Moves, PreparedRelease
from torchleak.history.observation import Metric, Observation, observe
from torchleak.measuring.archive import Archive
from torchleak.measuring.measurer import Measurer
from torchleak.measuring.peaks import measure_need
from torchleak.measuring.request import Request
from torchleak.measuring.results import Result
from torchleak.measuring.stepping import Stepping, at_timing_size, find_stepping
from torchleak.measuring.turns import time_in_turns
from torchleak.protocol.peak import Doubt
from torchleak.records.model import Record
from torchleak.support.estimate import Estimate, Unmeasured

Workload = tuple[Measurer, Request]

# A smaller change of time can come from one process's memory layout, and among many releases one
# will be that unlucky. So it is timed a second time.
_SURE_RATIO = 1.5


@dataclass(frozen=True)
class MeasuredRelease:
    found: Observation
    result: Result | None = None
    """Of a search for a leak."""
    packages: Mapping[str, str] = field(default_factory=dict)
    """What was installed beside torch."""
    moved: Moves = field(default_factory=dict)
    device: str | None = None
    """The one that it ran on, if it ran."""
    device_notes: tuple[str, ...] = ()
    doubts: tuple[Doubt, ...] = ()
    """Of a peak."""

    @property
    def is_reused(self) -> bool:
        return bool(self.result and self.result.reused)


class MetricMeasurer(ABC):
    metric: Metric

    def is_stored(self, release: PreparedRelease) -> bool:
        """Only verdicts are: a time means nothing outside its turns."""
        return False

    @abstractmethod
    def measure(self, release: PreparedRelease) -> MeasuredRelease:
        """Raises Unavailable where the release cannot be had."""

    def measure_together(self, *releases: PreparedRelease) -> list[MeasuredRelease]:
        return list(map(self.measure, releases))

    def _cost(
        self,
        workload: Workload,
        found: Estimate | Unmeasured,
        stepping: Stepping | Unmeasured | None = None,
    ) -> MeasuredRelease:
        if isinstance(found, Unmeasured):
            extras = _extras(*workload) if found.verdict == "error" else {}
            return MeasuredRelease(Observation(found.verdict, reason=found.reason), packages=extras)
        stepping = stepping or find_stepping(workload[0], at_timing_size(workload[1]))  # cached
        assert isinstance(stepping, Stepping)
        cost = Observation("not raised", metric=self.metric, estimate=found)
        return MeasuredRelease(cost, None, _extras(*workload), {}, stepping.device, stepping.notes)


class LeakMeasurer(MetricMeasurer):
    metric = "leak"

    def __init__(self, archive: Archive, *, reuse: bool) -> None:
        self._archive, self._reuse = archive, reuse

    def is_stored(self, release: PreparedRelease) -> bool:
        return self._stored(release, {}) is not None

    def measure(self, release: PreparedRelease) -> MeasuredRelease:
        request = release.request
        with release.measurer() as measurer:
            extras = _extras(measurer, request)
            stored = self._stored(release, extras)
            result = Result(stored, reused=True) if stored else measurer.verdict(request)
        record = result.record
        if not stored:
            if measurer.release:
                settings = request.settings(**release.overrides)
                record = msgspec.structs.replace(record, settings=settings)
            self._archive.keep(record)
        notes = tuple(record.details.get("device_notes", ()))
        return MeasuredRelease(observe(record), result, extras, {}, record.device, notes)

    def _stored(self, release: PreparedRelease, extras: Mapping[str, str]) -> Record | None:
        if not self._reuse or isinstance(release.torch, Path):
            return None
        return self._archive.stored(
            release.request, str(release.torch), extras, **release.overrides
        )


class PeakMeasurer(MetricMeasurer):
    metric = "peak"

    def measure(self, release: PreparedRelease) -> MeasuredRelease:
        with release.measurer() as measurer:
            workload, peaks = (measurer, release.request), measure_need(measurer, release.request)
            if isinstance(peaks, Unmeasured):
                measured = self._cost(workload, peaks)
            else:
                measured = self._cost(workload, peaks.work, peaks.stepping)
                found = replace(measured.found, has_unseen_memory=peaks.unseen_bytes > 0)
                measured = replace(measured, found=found, doubts=peaks.doubts)
        if not peaks.ran_out_on:
            return measured
        found = replace(measured.found, verdict="raised", sizes={"peak": 0}, reason="")
        found = replace(found, metric="peak", ran_out=True)
        return replace(measured, found=found, device=peaks.ran_out_on)


class TimeMeasurer(MetricMeasurer):
    """Every release takes turns with the first that ran, so a machine's drift cancels."""

    metric = "time"

    def __init__(self, held: ExitStack) -> None:
        """`held` keeps that first release's processes."""
        self._held = held
        self._reference: tuple[Workload, Estimate] | None = None

    def measure(self, release: PreparedRelease) -> MeasuredRelease:
        with ExitStack() as held:
            workload = held.enter_context(release.measurer()), release.request
            if self._reference:
                return self._cost(workload, _time_against(*self._reference, workload))
            (found,) = time_in_turns([workload])
            if isinstance(found, Estimate):
                found = Estimate.around(found.value, 0)  # a pair's noise is in the other's interval
                self._reference = workload, found
                self._held.enter_context(held.pop_all())
            return self._cost(workload, found)

    def measure_together(self, *releases: PreparedRelease) -> list[MeasuredRelease]:
        with ExitStack() as held:
            workloads = [(held.enter_context(each.measurer()), each.request) for each in releases]
            return list(map(self._cost, workloads, time_in_turns(workloads)))


def _time_against(reference: Workload, unit: Estimate, workload: Workload) -> Estimate | Unmeasured:
    """On the scale where the reference takes `unit`."""
    takes: list[Estimate] = []
    for _ in range(2):
        now, own = time_in_turns([reference, workload])
        if isinstance(own, Unmeasured):
            return own
        if isinstance(now, Unmeasured):
            return Unmeasured("error", f"the release that it is timed against failed: {now.reason}")
        takes.append(own := own.scaled(unit.value / now.value))
        if not own.differs_from(unit) or own.differs_from(unit, _SURE_RATIO):
            break
    return min(takes, key=lambda take: abs(take.value - unit.value))


def _extras(measurer: Measurer, request: Request) -> Mapping[str, str]:
    """Only an install tells which versions the requirements come to today."""
    return measurer.interpreter(request).extras if request.target.requirements else {}
