"""Times each release in turns with one anchor, so that times taken days apart still compare."""

import dataclasses
import logging
from collections.abc import Sequence
from contextlib import ExitStack
from functools import cache, cached_property
from typing import Any

from torchleak.history.entries import comparable, first_on_scale
from torchleak.measuring.archive import Archive
from torchleak.measuring.measurer import Measurer
from torchleak.measuring.peaks import PeakFigures, measure_peaks, measure_peaks_with_room
from torchleak.measuring.request import Request
from torchleak.measuring.turns import time_in_turns, why_untimed
from torchleak.records.model import TIMING_METHOD, Key, Timing
from torchleak.releases.table import is_release
from torchleak.support.estimate import Estimate, Unmeasured
from torchleak.support.progress import OnceLog
from torchleak.targets.catalogue import IMPORT_TORCH
from torchleak.trace.model import Limits

_TIME = ("seconds", "interval", "unsteady", "anchor", "anchor_seconds")


class Timer(ExitStack):
    """Keeps each anchor's processes until it is closed."""

    def __init__(
        self, archive: Archive, anchor: str | None = None, budget: float = Limits.budget
    ) -> None:
        """`anchor` is for a series that has none yet; None leaves that to its first release."""
        super().__init__()
        self._archive, self._anchor, self._limits = archive, anchor, Limits(budget=budget)
        self._open_anchor = cache(lambda release: self.enter_context(Measurer(release)))
        self._pairs: dict[tuple[str | None, Key], list[Estimate | Unmeasured]] = {}
        """By anchor and request: the anchor's time, and that of a release in the same turns."""
        self._log = OnceLog()

    def timing(
        self,
        measurer: Measurer,
        request: Request,
        timed: Timing | None = None,
        others: Sequence[Measurer] = (),
    ) -> Timing:
        """Raises only UsageError: whatever else goes wrong is the timing's reason.

        With `timed`, its time is kept and only the peaks are taken. `others` join the turns, and
        their times are kept until they are asked for.
        """
        time: dict[str, Any] | Unmeasured = {name: getattr(timed, name) for name in _TIME if timed}
        if request.device == "nullcuda":
            peaks = measure_peaks_with_room(measurer, request)
        else:
            peaks = why_untimed(measurer, request) or measure_peaks(measurer, request)
            if isinstance(peaks, PeakFigures) and not timed:
                time = self._time(measurer, request, others)
        time = peaks if isinstance(peaks, Unmeasured) else time
        size = request.target.timed_size(request.device)
        fields = {**measurer.describe(request), "method": TIMING_METHOD, "size": size}
        if isinstance(time, Unmeasured):
            return Timing(**fields, reason=time.reason, lack=time.lack)
        assert not isinstance(peaks, Unmeasured)
        if request.target is not IMPORT_TORCH:
            fields["peak_work_bytes"] = round(peaks.work.value)
            fields["peak_work_noise_bytes"] = round(peaks.work.high - peaks.work.value)
        if request.device != "nullcuda":  # whose host memory is not a GPU machine's
            fields["peak_resident_bytes"] = peaks.resident_bytes
            fields["resident_at_import_bytes"] = peaks.resident_at_import
        timing = Timing(**fields, **time)
        self._known.append(timing)
        return timing

    def _time(
        self, measurer: Measurer, request: Request, others: Sequence[Measurer]
    ) -> dict[str, Any] | Unmeasured:
        scale = self._scale(request) if measurer.release else None
        wanted = scale.anchor if scale else measurer.release and self._anchor
        request = dataclasses.replace(request, limits=self._limits, timeout=request.step_timeout)
        anchor = self._open_anchor(wanted) if wanted and wanted != measurer.release else measurer
        unit, own = self._pair(anchor, measurer, request, others)
        if isinstance(unit, Unmeasured) and isinstance(own, Estimate) and anchor is not measurer:
            if scale:
                self._log.say(
                    f"This machine's timings are taken against torch {wanted}, which cannot run: "
                    f"{unit.reason}. The new ones do not compare with them; run again once it can.",
                    logging.WARNING,
                )
            anchor, scale = measurer, None
            unit, own = self._pair(anchor, measurer, request)
        if isinstance(own, Unmeasured):
            return own
        if isinstance(unit, Unmeasured):
            return unit
        seconds = scale.anchor_seconds if scale else float(f"{unit.value:.4g}")
        time = Timing.fields_of(own.scaled(seconds / unit.value))
        return {**time, "anchor": anchor.release, "anchor_seconds": seconds}

    def _pair(
        self,
        anchor: Measurer,
        measurer: Measurer,
        request: Request,
        others: Sequence[Measurer] = (),
    ) -> list[Estimate | Unmeasured]:
        """The anchor is paired with itself, unless it has just had its turns beside another."""
        if pair := self._pairs.get((anchor.release, request.key(measurer.release))):
            return pair
        others = [other for other in others if other.release != anchor.release]
        unit, own, *rest = time_in_turns([(each, request) for each in (anchor, measurer, *others)])
        if isinstance(unit, Estimate) and isinstance(own, Estimate):
            in_same_turns = dict(zip(others, rest, strict=True))
            if anchor is not measurer:
                in_same_turns[anchor] = unit
            for other, time in in_same_turns.items():
                self._pairs[anchor.release, request.key(other.release)] = [unit, time]
        return [unit, own]

    def _scale(self, request: Request) -> Timing | None:
        timings = comparable(self._known, {request.target.name: request.target})
        # A build that was timed alone cannot be had again by its name.
        anchored = (timing for timing in timings if is_release(timing.anchor or ""))
        return first_on_scale(t for t in anchored if t.key[:3] == request.key(None)[:3])

    @cached_property
    def _known(self) -> list[Timing]:
        stored = self._archive.history.load(self._archive.machine)
        return [entry for entry in stored if isinstance(entry, Timing)]
