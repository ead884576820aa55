"""A release's peak, and its time. Neither is stored: a time means nothing outside its turns."""

from contextlib import AbstractContextManager, ExitStack

from torchleak.bisection.axis import PreparedRelease
from torchleak.bisection.gauge import MeasuredRelease, Metric, extras_of
from torchleak.bisection.levels import Level
from torchleak.history.fault import Reading
from torchleak.measuring.measurer import Measurer
from torchleak.measuring.peaks import measure_peak
from torchleak.measuring.request import Request
from torchleak.measuring.stepping import Stepping, at_timing_size, find_stepping
from torchleak.measuring.turns import time_in_turns
from torchleak.support.estimate import Estimate, Unmeasured

Side = tuple[Measurer, Request]

# A smaller change may be one process's luck, and among many releases one will have it.
_SURE_RATIO = 1.5


class PeakGauge:
    metric: Metric = "peak"

    def is_stored(self, candidate: PreparedRelease) -> bool:
        return False

    def measure(self, candidate: PreparedRelease) -> MeasuredRelease:
        with candidate.measurer() as measurer:
            side = measurer, candidate.request
            return _trial(self.metric, side, measure_peak(*side))

    def measure_both(
        self, one: PreparedRelease, other: PreparedRelease
    ) -> tuple[MeasuredRelease, MeasuredRelease]:
        return self.measure(one), self.measure(other)


class TimeGauge(AbstractContextManager["TimeGauge"]):
    """Every release takes turns with the first that ran, so a machine's drift cancels."""

    metric: Metric = "time"

    def __init__(self) -> None:
        self._held = ExitStack()
        self._reference: tuple[Side, float] | None = None

    def __exit__(self, *error: object) -> None:
        self._held.close()

    def is_stored(self, candidate: PreparedRelease) -> bool:
        return False

    def measure(self, candidate: PreparedRelease) -> MeasuredRelease:
        with ExitStack() as held:
            side = held.enter_context(candidate.measurer()), candidate.request
            if self._reference:
                return _trial(self.metric, side, _against(*self._reference, side))
            (found,) = time_in_turns([side])
            if isinstance(found, Estimate):
                self._reference = side, found.value
                self._held.enter_context(held.pop_all())
                found = _unit(found.value)
            return _trial(self.metric, side, found)

    def measure_both(
        self, one: PreparedRelease, other: PreparedRelease
    ) -> tuple[MeasuredRelease, MeasuredRelease]:
        with one.measurer() as first, other.measurer() as second:
            sides = [(first, one.request), (second, other.request)]
            timed = zip(sides, time_in_turns(sides), strict=True)
            older, newer = (_trial(self.metric, *pair) for pair in timed)
        return older, newer


def _unit(seconds: float) -> Estimate:
    """The noise of each pair is in the other's interval."""
    return Estimate(seconds, seconds, seconds)


def _against(reference: Side, seconds: float, side: Side) -> Estimate | Unmeasured:
    """On the scale where the reference takes `seconds`. A small change must show twice."""
    takes: list[Estimate] = []
    for _ in range(2):
        unit, own = time_in_turns([reference, side])
        if isinstance(own, Unmeasured):
            return own
        if isinstance(unit, Unmeasured):
            return Unmeasured(
                "error", f"the release that it is timed against failed: {unit.reason}"
            )
        takes.append(own := own.scaled(seconds / unit.value))
        differs = own.is_worse_than(_unit(seconds)) or _unit(seconds).is_worse_than(own)
        if not differs or not 1 / _SURE_RATIO < own.value / seconds < _SURE_RATIO:
            break
    return min(takes, key=lambda take: abs(take.value - seconds))


def _trial(metric: Metric, side: Side, found: Estimate | Unmeasured) -> MeasuredRelease:
    if isinstance(found, Unmeasured):
        extras = extras_of(*side) if found.verdict == "error" else {}
        return MeasuredRelease(Reading(found.verdict, reason=found.reason), packages=extras)
    stepping = find_stepping(side[0], at_timing_size(side[1]))  # known by now
    assert isinstance(stepping, Stepping)
    return MeasuredRelease(
        Level("unaffected", metric=metric, figure=found),
        packages=extras_of(*side),
        device=stepping.device,
        device_notes=stepping.notes,
    )
