"""Drives a search: measures the releases that it asks for, then confirms each boundary."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from torchleak.bisection.answer import BisectionAnswer, Confirmation
from torchleak.bisection.axis import Axis
from torchleak.bisection.gauge import Gauge, MeasuredRelease
from torchleak.bisection.levels import graded
from torchleak.bisection.search import ReleaseSearch
from torchleak.history.fault import Reading
from torchleak.measuring.request import Request
from torchleak.support.errors import Unavailable, UsageError
from torchleak.support.progress import log


class Bisection:
    def __init__(
        self, axis: Axis, gauge: Gauge, on_trial: Callable[[str, MeasuredRelease], None]
    ) -> None:
        """`on_trial` is told of each release's measurement as it arrives."""
        self._axis, self._gauge, self._on_trial = axis, gauge, on_trial
        self._trials: dict[str, MeasuredRelease] = {}

    def run(self, search: ReleaseSearch, request: Request) -> BisectionAnswer:
        axis = self._axis
        self._follow(search)
        trials = _graded({r: self._trials[r] for r in search.releases if r in self._trials})
        answer = BisectionAnswer(
            search, request, trials, axis.known, self._gauge.metric, axis.package, axis.held_torch
        )
        if answer.outcome != "found":
            return answer
        boundaries = answer.evidence.boundaries()
        return replace(answer, confirmations=[self._confirm(*sides) for sides in boundaries])

    @property
    def _readings(self) -> dict[str, Reading]:
        return {release: trial.reading for release, trial in self._trials.items()}

    def _follow(self, search: ReleaseSearch) -> None:
        axis, gauge = self._axis, self._gauge
        foreseen = {release: axis.foreseen(release) for release in search.releases}
        stored = {r: c for r, c in foreseen.items() if c and gauge.is_stored(c)}
        while True:
            search = replace(search, stored=frozenset(stored), installed=axis.installed())
            if not (release := search.next_release(self._readings)):
                return
            trial = (
                gauge.measure(stored[release]) if release in stored else self._try(search, release)
            )
            self._trials[release] = trial
            self._on_trial(release, trial)
            if not any(map(axis.may_run, search.releases)):
                return  # such as an absent device, which is worth saying only once

    def _try(self, search: ReleaseSearch, release: str) -> MeasuredRelease:
        if self._axis.may_run(release):
            log.info(f"Measuring {self._axis.package} {release}")
        try:
            with self._axis.prepare(release, self._upcoming(search, release)) as candidate:
                return replace(self._gauge.measure(candidate), moved=candidate.moved)
        except Unavailable as error:
            return MeasuredRelease(Reading("unsupported", reason=str(error)))
        except UsageError as error:
            if not any(reading.is_conclusive for reading in self._readings.values()):
                raise
            # It was right for another release: this one lacks the console script, say.
            return MeasuredRelease(Reading("unsupported", reason=str(error)))

    def _upcoming(self, search: ReleaseSearch, release: str) -> Iterator[str]:
        if self._gauge.metric != "time":  # which an install alongside would disturb
            for guess in search.likely_after(release, self._readings):
                if guess not in search.stored | search.installed and self._axis.may_run(guess):
                    yield guess

    def _confirm(self, older: str, newer: str) -> Confirmation:
        if not (pair := self._axis.pair(older, newer)):
            return Confirmation(older, newer, None, {})
        setup, one, other = pair
        log.info(f"Confirming {older} against {newer}")
        try:
            both = self._gauge.measure_both(one, other)
        except Unavailable as error:
            both = (MeasuredRelease(Reading("unsupported", reason=str(error))),) * 2
        trials = _graded(dict(zip((older, newer), both, strict=True)))
        for release, trial in trials.items():
            self._on_trial(release, trial)
        return Confirmation(older, newer, setup, trials)


def _graded(trials: dict[str, MeasuredRelease]) -> dict[str, MeasuredRelease]:
    readings = graded({release: trial.reading for release, trial in trials.items()})
    return {release: replace(trial, reading=readings[release]) for release, trial in trials.items()}
