"""Drives a search: measures the releases that it asks for, then confirms each boundary."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from torchleak.bisection.answer import BisectionAnswer, Confirmation
from torchleak.bisection.axis import Axis
from torchleak.bisection.metrics import MeasuredRelease, MetricMeasurer
from torchleak.bisection.search import ReleaseSearch
from torchleak.history.change import Timeline, against_best
from torchleak.history.observation import Observation
from torchleak.measuring.request import Request
from torchleak.support.errors import Unavailable, UsageError
from torchleak.support.progress import log

OnMeasured = Callable[[str, MeasuredRelease], None]


class Bisection:
    def __init__(self, axis: Axis, measurer: MetricMeasurer, on_measured: OnMeasured) -> None:
        self._axis, self._measurer, self._on_measured = axis, measurer, on_measured
        self._measured: dict[str, MeasuredRelease] = {}
        self._gpu: str | None = None
        self._has_cleared_on_cpu = False

    def run(self, search: ReleaseSearch, request: Request) -> BisectionAnswer:
        self._follow(search)
        measured = {r: self._measured[r] for r in search.releases if r in self._measured}
        answer = BisectionAnswer(search, request, measured, self._axis, self._measurer.metric)
        if answer.outcome == "found":
            confirmations = [self._confirm(*sides) for sides in answer.evidence.boundaries()]
            answer = replace(answer, confirmations=confirmations)
        if self._gpu and self._has_cleared_on_cpu:
            log.info(f"Starting over, without the releases that do not use {self._gpu}.")
            self._measured, self._has_cleared_on_cpu = {}, False
            return self.run(search, request)
        if request.probed_device == "auto":
            return replace(answer, request=replace(request, device=self._gpu or "cpu"))
        return answer

    @property
    def _timeline(self) -> Timeline:
        return {release: measured.found for release, measured in self._measured.items()}

    def _follow(self, search: ReleaseSearch) -> None:
        axis, measurer = self._axis, self._measurer
        foreseen = {release: axis.foreseen(release) for release in search.releases}
        stored = {r: each for r, each in foreseen.items() if each and measurer.is_stored(each)}
        while True:
            search = replace(search, stored=frozenset(stored), installed=axis.installed())
            if not (release := search.next_release(self._timeline)):
                return
            found = measurer.measure(stored[release]) if release in stored else None
            self._measured[release] = self._accept(release, found or self._try(search, release))
            if not any(map(axis.may_run, search.releases)):
                return  # such as an absent device, which is worth saying only once

    def _try(self, search: ReleaseSearch, release: str) -> MeasuredRelease:
        if self._axis.may_run(release):
            log.info(f"Measuring {self._axis.package} {release}")
        try:
            with self._axis.prepare(release, self._upcoming(search, release)) as prepared:
                return replace(self._measurer.measure(prepared), moved=prepared.moved)
        except (Unavailable, UsageError) as error:
            # Once the command has run on another release, this one lacks a console script, say.
            has_run = any(found.is_conclusive for found in self._timeline.values())
            if isinstance(error, UsageError) and not has_run:
                raise
            return MeasuredRelease(Observation("unsupported", reason=str(error)))

    def _upcoming(self, search: ReleaseSearch, release: str) -> Iterator[str]:
        if self._measurer.metric != "time":  # which an install alongside would disturb
            for guess in search.likely_after(release, self._timeline):
                if guess not in search.stored | search.installed and self._axis.may_run(guess):
                    yield guess

    def _confirm(self, older: str, newer: str) -> Confirmation:
        if not (pair := self._axis.pair(older, newer)):
            return Confirmation(older, newer, None, {})
        setup, *sides = pair
        log.info(f"Confirming {older} against {newer}")
        try:
            both = self._measurer.measure_together(*sides)
        except Unavailable as error:
            both = [MeasuredRelease(Observation("unsupported", reason=str(error)))] * 2
        named = zip((older, newer), both, strict=True)
        timeline = {release: self._accept(release, measured).found for release, measured in named}
        return Confirmation(older, newer, setup, against_best(timeline))

    def _accept(self, release: str, measured: MeasuredRelease) -> MeasuredRelease:
        """Keeps the search on one device: a release that cannot use the GPU would pass for a fix.

        A leak counts on cpu too, since it may have ended the run before the program got to the GPU.
        """
        if measured.device not in (None, "cpu"):
            self._gpu = measured.device
        elif measured.device and measured.found.is_conclusive and not measured.found.fault:
            if self._gpu:
                why = f"it ran on cpu, and other releases on {self._gpu}; --device cpu compares all"
                measured = replace(measured, found=Observation("unsupported", {}, why), result=None)
            else:
                self._has_cleared_on_cpu = True
        self._on_measured(release, measured)
        return measured
