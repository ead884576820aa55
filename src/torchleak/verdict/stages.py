"""Which of a process's series are its steps, and which stages are the program's real work.

Everything inside one outermost loop is a stage, and so is everything outside any.
"""

from __future__ import annotations

from bisect import bisect_left
from dataclasses import dataclass
from typing import Iterable

from torchleak.trace.counters import live_bytes
from torchleak.trace.model import Census, Limits, ProcessTrace, Series, Trace
from torchleak.trace.steps import SOURCES, TRAINING, Loop, LoopProgress
from torchleak.verdict import thresholds as limit


@dataclass(frozen=True, eq=False)
class Stage:
    process: ProcessTrace
    loop: Loop | None
    series: list[Series]
    """The best for a step first."""
    is_current: bool
    """The process was in it at its last reading."""
    has_ended: bool

    @property
    def lead(self) -> Series:
        return self.series[0]

    @property
    def trains(self) -> bool:
        return self.lead.step_kind.source in TRAINING

    @property
    def only_loops(self) -> bool:
        """No model is called in it, and no DataLoader read."""
        return all(series.step_kind.source == "loop" for series in self.series)

    @property
    def seconds(self) -> float:
        return self.lead.own_time(-1) - self.lead.own_time(0)

    @property
    def seconds_left(self) -> float | None:
        return next((p.seconds_left for p in self.process.running if p.loop == self.loop), None)

    @property
    def may_be_set_up(self) -> bool:
        """It does not train, and the program has more to do after it."""
        if self.loop:
            return self.loop.has_sequel and not self.trains
        return self.lead.step_kind.source == "batch" and self.lead.passes == 1

    @property
    def gathers(self) -> bool:
        """Most of its unexplained growth is in lists and dicts that its own variables name."""
        kind, steps = self.lead.step_kind, self.lead.samples["step"]
        taken = [c for c in self.process.censuses if c.step_kind == kind and "gathered" in c.owners]
        if not taken:
            return False
        before, after = [Census(kind, 0, {}), *taken][-2:]
        gains = dict.fromkeys(("gathered", "limited", "dataset", "log", "records"), 0)
        for key, owner in after.owners.items():
            if key in before.owners or key == "gathered":
                was = before.owners[key].amounts if key in before.owners else {}
                gains[owner.cause] += sum(owner.amounts.values()) - sum(was.values())
        logged = gains["log"] * (gains["log"] <= limit.LOG_BYTES * (after.step - before.step))
        live = live_bytes(self.lead.samples)
        grown = live[bisect_left(steps, after.step)] - live[bisect_left(steps, before.step)]
        unexplained = grown - gains["limited"] - gains["dataset"] - logged
        return gains["gathered"] - logged > unexplained / 2 > 0

    def current_pass(self) -> LoopProgress | None:
        """The innermost that may be followed by another, as an epoch's batches are."""
        running, loop = self.process.running, self.lead.step_kind.loop
        found = next((p for p in reversed(running) if p.loop is None or p.loop.around), None)
        return found or (LoopProgress(loop, 0.0) if loop and loop.around and running else None)


def stages_of(trace: Trace, process: ProcessTrace) -> list[Stage]:
    """In the order in which they began."""
    if not process.series:
        return []
    is_named = trace.policy.is_step_named
    of_torch = [series for series in process.series if series.step_kind.source != "loop"]
    has_model_steps = any(series.steps >= limit.MIN_STEPS for series in of_torch)
    groups: dict[Loop | None, list[Series]] = {}
    for series in process.series:
        step_kind = series.step_kind
        is_part_of_a_call = (
            step_kind.source == "loop" and step_kind.loop and step_kind.loop.in_model
        )
        is_one_call = has_model_steps and series.steps < Limits.max_steps
        if is_named or not (is_part_of_a_call and (is_one_call or series.passes > 1)):
            groups.setdefault(step_kind.outermost, []).append(series)
    stages, current = [], process.latest.step_kind.outermost
    is_alive = process.stop != "ended" or trace.ending.how != "well"
    for loop, group in groups.items():
        group.sort(key=_preference, reverse=True)
        best = group[0].step_kind
        idles = best.source == "loop" and max(s.steps for s in group) < limit.SHORT_LOOP
        is_once = loop is None and group[0].steps < limit.MIN_STEPS
        if not (idles and of_torch) and not (is_once and not (is_named or best.is_repeated)):
            is_current = loop == current
            stages.append(Stage(process, loop, group, is_current, not (is_current and is_alive)))
    return stages


def current_stage(trace: Trace, process: ProcessTrace) -> Stage | None:
    return next((stage for stage in stages_of(trace, process) if stage.is_current), None)


def is_side_work(trace: Trace, stage: Stage, others: Iterable[Stage]) -> bool:
    """Set-up, a single pass of predictions or a short-lived helper: its end bounds its growth."""
    lead = stage.lead
    if trace.policy.is_step_named or SOURCES.index(lead.step_kind.source) < SOURCES.index("model"):
        return False
    ended_at = max(series.times[-1] for series in stage.series)
    later = (series for series in stage.process.series if series.times[0] > ended_at)
    if stage.only_loops and any(series.step_kind.loop is None for series in later):
        return True  # it prepared the input of a model's call
    for other in others:
        if other is stage or other.lead.steps < limit.MIN_STEPS:
            continue
        if other.lead.times[0] > ended_at and _prepares(stage, other):
            return True
        is_over = stage.has_ended or other.lead.times[-1] > ended_at + limit.STALL_SECONDS
        is_brief = lead.steps < limit.SHORT_LOOP
        if is_over and other.trains and (is_brief or stage.loop is None or stage.gathers):
            return True
    return False


def _prepares(earlier: Stage, later: Stage) -> bool:
    """The later has a better kind of step, or is real work that may use what was gathered."""
    if later.lead.rank[0] > earlier.lead.rank[0]:
        return True
    is_slight = (
        later.has_ended
        and later.lead.steps < limit.SLIGHT_SHARE * earlier.lead.steps
        and later.seconds < limit.PEER_SHARE * earlier.seconds
    )
    return not is_slight and _gathers_for(earlier, later)


def may_prepare(earlier: Stage, later: Stage) -> bool:
    """A slight loop of the same kind follows. Either could be the program's real work."""
    follows = later.lead.times[0] > earlier.lead.times[-1] and later.lead.steps >= limit.MIN_STEPS
    return follows and later.lead.rank[0] == earlier.lead.rank[0] and _gathers_for(earlier, later)


def _gathers_for(earlier: Stage, later: Stage) -> bool:
    """Not where the two are like experiments."""
    (source, steps), (earlier_source, earlier_steps) = later.lead.rank, earlier.lead.rank
    if not later.has_ended:
        shares = (each.share_done for each in later.process.running if each.loop == later.loop)
        steps = round(steps / (next(shares, None) or 1))
    is_same_loop = later.loop and earlier.loop and later.loop.line == earlier.loop.line
    is_as_long = min(steps, earlier_steps) >= limit.LIKE_STEPS * max(steps, earlier_steps)
    return not (is_same_loop or (is_as_long and source == earlier_source)) and earlier.gathers


def _preference(series: Series) -> tuple[bool, int, bool, int]:
    """Of plain loops the busiest, unless it is a few passes inside each of many steps."""
    source, steps = series.rank
    has_long_passes = series.step_kind.source != "loop" or steps >= limit.SHORT_LOOP * series.passes
    return steps >= limit.MIN_STEPS, source, has_long_passes, steps
