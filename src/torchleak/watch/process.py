"""One watched process: its verdict so far, and whether its growth is sure enough for a warning."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace

from torchleak.measuring.process_tree import Room
from torchleak.protocol.jobs import Identity
from torchleak.protocol.watching import Sighting
from torchleak.support.units import format_bytes
from torchleak.verdict.judge import BYTE_COUNTERS, COUNTERS, MIN_STEPS, Exhaustion, Finding, Limits
from torchleak.verdict.passes import judge_series
from torchleak.verdict.process import Judgement, ProcessReadings, only_loops
from torchleak.verdict.series import TRAINING, Clock, Series
from torchleak.verdict.tolerance import tolerated
from torchleak.watch.allowance import SIZEABLE, without_ordinary_growth
from torchleak.watch.growth import Growth, naming_live_bytes
from torchleak.watch.track import Track

# In budgets: the shortest stretch that is judged, and the wait for a first epoch to end.
_SHORTEST_WINDOW, _WAIT_FOR_AN_END = 1 / 8, 1.5
# Growth cannot be followed any longer when memory will be full within this many budgets, and
# within this many times what has been seen of it.
_URGENT_BUDGETS, _URGENT_WINDOWS = 2, 10
_NO_EPOCH_ENDED = "No epoch has ended yet, so what is let go at an epoch's end would look the same."


@dataclass(frozen=True)
class Rules:
    budget: float = 30.0
    """The seconds for which growth must have lasted."""
    tolerate: int | None = None
    is_told: bool = False


class WatchedProcess:
    def __init__(self, rules: Rules) -> None:
        self._rules = rules
        self.tracks: dict[Clock, Track] = {}
        self.latest: Sighting | None = None
        self.judgement: Judgement | None = None
        self.sure: Growth | None = None
        self.only_prepares = False
        self.has_news = False

    @property
    def identity(self) -> Identity:
        return self.latest.process if self.latest else Identity()

    def add(self, sighting: Sighting) -> None:
        if sighting.clock not in self.tracks:
            self.tracks[sighting.clock] = Track(sighting.clock)
        self.tracks[sighting.clock].add(sighting.values, sighting.time)
        self.latest, self.has_news = sighting, True

    def appraise(self, room: Room) -> None:
        """While it runs, growth is a leak only once it is sure."""
        self.has_news = False
        readings, whole = self._judge_whole_run()
        found = self._growths(readings, whole)
        if sure := next((g for g in found if self._is_sure(g, readings, room)), None):
            self.sure = sure
        elif self.sure and self.latest:  # growth in stairs is not seen at every moment
            pause = self.latest.time - self.sure.series.times[-1]
            if pause > max(self._rules.budget, self.sure.seconds / 8):
                self.sure = None
        if self.sure:
            self.judgement = self._as_leak(self.sure, readings)
        elif whole and whole.finding.verdict in ("leak", "inconclusive"):
            self.judgement = replace(whole, finding=_too_early(whole.finding), notes=())
        else:
            self.judgement = whole

    def conclude(self, room: Room, exhaustion: Exhaustion | None, *, was_killed: bool) -> None:
        """No more will be seen. The run counts as in `check`; its last stretch if that is sure."""
        readings, self.judgement = self._judge_whole_run()
        in_trouble = self.sure or exhaustion or was_killed
        for growth in self._growths(readings, self.judgement):
            is_whole_run = self.judgement and self.judgement.finding.verdict == "leak"
            if is_whole_run or in_trouble or self._is_sure(growth, readings, room):
                self.judgement = self._as_leak(growth, readings)
                return
        self.sure = None
        if exhaustion:
            self.judgement = readings.judge("ended", exhaustion)

    def _judge_whole_run(self) -> tuple[ProcessReadings, Judgement | None]:
        readings = ProcessReadings(Limits(max_steps=sys.maxsize), is_told=self._rules.is_told)
        hidden = {}
        for clock, track in self.tracks.items():
            if _has_enough_readings(series := track.whole()):
                readings.series[clock], hidden[clock] = without_ordinary_growth(series, track)
        if self.latest:
            readings.latest = max(readings.series.values(), key=lambda s: s.times[-1], default=None)
            readings.running = self.latest.running
        self.only_prepares = readings.only_prepares()
        whole = readings.judge("ended")
        if whole is None:
            return readings, None
        finding = _with_limit(naming_live_bytes(whole).finding, round(hidden[whole.clock]))
        return readings, replace(whole, finding=tolerated(finding, self._rules.tolerate))

    def _growths(self, readings: ProcessReadings, whole: Judgement | None) -> Iterator[Growth]:
        """In the whole run, then in ever shorter last stretches: growth may begin hours in."""
        if whole and whole.finding.verdict == "leak":
            yield Growth(whole, readings.series[whole.clock])
        if not (current := _current_series(readings)):
            return
        track, seconds = self.tracks[current.clock], self._rules.budget * _SHORTEST_WINDOW
        lengths = []
        while seconds < current.times[-1] - current.times[0]:
            lengths.append(seconds)
            seconds *= 2
        for length in reversed(lengths):
            series, _ = without_ordinary_growth(track.since(current.times[-1] - length), track)
            if all(min(column) == max(column) for column in _counters(series)):
                continue  # as in most jobs, and judging is dear
            if not _has_enough_readings(series):
                continue
            finding, samples = judge_series(series.samples, "ended")
            judgement = naming_live_bytes(Judgement(finding, current.clock, samples))
            if tolerated(judgement.finding, self._rules.tolerate).verdict == "leak":
                yield Growth(judgement, series)

    def _is_sure(self, growth: Growth, readings: ProcessReadings, room: Room) -> bool:
        budget, size = self._rules.budget, growth.late_bytes
        if self.latest is None or (size is not None and size < SIZEABLE):
            return False
        deadline = growth.deadline(room, self.latest.device_room)
        left = deadline.seconds if deadline else float("inf")
        clock = growth.series.clock
        stage = readings.stages().get(clock.outermost, [])
        may_end_well = self._is_in_first_pass(readings)
        if clock.outermost and not self._rules.is_told and clock.source not in TRAINING:
            ends_in = [p.seconds_left for p in readings.running if p.loop == clock.outermost]
            gathers = any(series.clock.loop and series.clock.loop.gathers for series in stage)
            if gathers and (not ends_in or (ends_in[0] is not None and ends_in[0] < left)):
                return False  # it loads data or gathers results, and they fit
            may_end_well |= gathers or (clock.outermost.has_sequel and only_loops(stage))
        if left < min(_URGENT_BUDGETS * budget, _URGENT_WINDOWS * growth.seconds):
            return True
        return growth.has_lasted(budget * (_WAIT_FOR_AN_END if may_end_well else 1))

    def _is_in_first_pass(self, readings: ProcessReadings) -> bool:
        lead = readings.lead()
        return bool(lead and lead.passes == 1 and readings.current_pass())

    def _as_leak(self, growth: Growth, readings: ProcessReadings) -> Judgement:
        """With the steps of the whole run, whichever stretch showed it."""
        judgement, counter = growth.judgement, growth.counter
        whole = self.tracks[judgement.clock].whole()
        rate = judgement.finding.growth[counter]
        amount = format_bytes(rate) if counter in BYTE_COUNTERS else f"{rate:.3g}"
        stretch = (
            f"the last {growth.series.steps:,} of " if growth.series.steps < whole.steps else ""
        )
        reason = (
            f"{counter} grew by {amount} a step over {stretch}{whole.steps:,} steps (a cache "
            "larger than this would look the same)"
        )
        finding = replace(judgement.finding, reason=reason, steps=whole.steps)
        notes = (_NO_EPOCH_ENDED,) if self._is_in_first_pass(readings) else ()
        return Judgement(finding, judgement.clock, whole.samples, notes)


def _has_enough_readings(series: Series) -> bool:
    """The verdict code counts on a reading for each of the first steps, and some may be lost."""
    return len(series.times) > min(series.steps, MIN_STEPS)


def _counters(series: Series) -> Iterator[list[int]]:
    return (column for name, column in series.samples.items() if name in COUNTERS)


def _current_series(readings: ProcessReadings) -> Series | None:
    """The best of the present stage. A phase, such as validation, once it outlasts the rest."""
    if readings.latest is None:
        return None
    stage = readings.stages().get(readings.latest.clock.outermost, [])
    now = readings.latest.times[-1]
    midway = (min((series.times[0] for series in stage), default=now) + now) / 2
    return next((s for s in stage if s.times[-1] >= midway and s.steps >= MIN_STEPS), None)


def _with_limit(finding: Finding, limit: int) -> Finding:
    if finding.verdict not in ("clean", "bounded") or limit <= (finding.detection_limit_bytes or 0):
        return finding
    if finding.verdict == "clean":
        reason = (
            f"what grew in {finding.steps:,} steps, {format_bytes(limit)} a step at most, is no "
            "more than logs, uncollected garbage and memory that is let go again account for"
        )
        finding = replace(finding, reason=reason)
    return replace(finding, detection_limit_bytes=limit)


def _too_early(finding: Finding) -> Finding:
    what = f"{finding.counter} is rising, but " if finding.counter else ""
    reason = f"{what}after {finding.steps:,} steps it is too early to tell a leak from warm-up"
    return Finding("inconclusive", reason, finding.steps, None, finding.counter)
