"""Keeps a series over a run of any length in little memory: dense of late, and sparse long ago."""

from torchleak.trace.counters import COUNTERS
from torchleak.trace.model import Series
from torchleak.verdict.watching import merge_readings

_FIRST_THINNING = 512
# Merged readings span at most this share of their age.
_SHARE_OF_ITS_AGE = 1 / 128


class Thinner:
    def __init__(self, series: Series) -> None:
        self._series, self._most_rows = series, _FIRST_THINNING
        self._tops: dict[str, int] = {}
        self._falls: dict[tuple[str, int], int] = {}

    def after_reading(self) -> None:
        self._note_falls()
        series = self._series
        if len(series.times) < self._most_rows:
            return
        edges, now = [0], series.times[-1]
        for row, time in enumerate(series.times):
            if time - series.times[edges[-1]] > (now - time) * _SHARE_OF_ITS_AGE:
                edges.append(row)
        merged = merge_readings(series, [*edges, len(series.times)])
        series.samples, series.times = merged.samples, merged.times
        self._most_rows = len(edges) + _FIRST_THINNING // 2

    def _note_falls(self) -> None:
        """What is let go now and then. One that does not recur is forgotten as the steps double."""
        samples, era = self._series.samples, self._series.steps.bit_length()
        for name in COUNTERS.keys() & samples.keys():
            *before, value = samples[name][-2:]
            if not before or value >= before[0]:
                self._tops[name] = value
            else:
                fall = self._tops.get(name, before[0]) - value
                self._falls[name, era] = max(self._falls.get((name, era), 0), fall)
            recent = (self._falls.get((name, each), 0) for each in (era - 1, era))
            self._series.deepest_falls[name] = max(recent)
