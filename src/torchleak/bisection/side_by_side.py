"""The leak, the peak and the time of one program on two torches."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace

from torchleak.bisection.axis import PreparedRelease
from torchleak.bisection.metrics import (
    LeakMeasurer,
    MeasuredRelease,
    MetricMeasurer,
    PeakMeasurer,
    TimeMeasurer,
)
from torchleak.history.change import Change, against_best
from torchleak.history.comparison import is_worse
from torchleak.history.observation import Metric, Observation
from torchleak.measuring.archive import Archive
from torchleak.measuring.measurer import Torch
from torchleak.measuring.request import Request
from torchleak.support.errors import Unavailable
from torchleak.support.progress import log


@dataclass(frozen=True)
class SideBySide:
    request: Request
    names: tuple[str, str]
    measured: Mapping[Metric, Sequence[MeasuredRelease]]
    """Before and after."""

    @property
    def device(self) -> str:
        devices = (each.device for sides in self.measured.values() for each in sides)
        return next(filter(None, devices), self.request.device)

    def change(self, metric: Metric) -> Change:
        sides = self.measured[metric]
        found = [replace(s.found, release=name) for s, name in zip(sides, self.names, strict=True)]
        if len({side.device for side in sides if side.device}) > 1:
            why = f"one ran on {sides[0].device}, the other on {sides[1].device}; name a --device"
            found = [replace(each, verdict="inconclusive", reason=why) for each in found]
        elif metric != "leak":
            found = list(against_best(dict(zip("AB", found, strict=True))).values())
        return Change(*found)

    def is_worse(self, metric: Metric) -> bool | None:
        """None where the run could not tell."""
        change = self.change(metric)
        both_ran_out = change.before.ran_out and change.after.ran_out
        return None if change.kind == "not_compared" or both_ran_out else is_worse(change)


def measure_side_by_side(
    request: Request, torches: Sequence[Torch], archive: Archive
) -> SideBySide:
    measured: dict[Metric, list[MeasuredRelease]] = {}
    names = list(map(str, torches))
    with ExitStack() as held:
        for measurer in (LeakMeasurer(archive, reuse=False), PeakMeasurer(), TimeMeasurer(held)):
            leaks = measured.get("leak", ())
            if leaks and all(each.found.verdict == "unsupported" for each in leaks):
                measured[measurer.metric] = measured["leak"]
            else:
                measured[measurer.metric] = [_measure(measurer, request, t) for t in torches]
    records = (each.found.record for each in measured["leak"])
    before, after = ((r and r.torch) or name for r, name in zip(records, names, strict=True))
    return SideBySide(request, (before, after), measured)


def _measure(measurer: MetricMeasurer, request: Request, torch: Torch) -> MeasuredRelease:
    if not (measurer.metric == "time" and request.device == "nullcuda"):
        log.info(f"Measuring the {measurer.metric} on {torch}")
    try:
        return measurer.measure(PreparedRelease(torch, request))
    except Unavailable as error:
        return MeasuredRelease(Observation("unsupported", reason=str(error)))
