"""Memory that climbs through one pass of an epoch, whether or not its end will let it go."""

from __future__ import annotations

from dataclasses import replace
from typing import Iterator

from torchleak.trace.counters import BYTE_COUNTERS, COUNTERS, live_bytes
from torchleak.trace.model import ProcessTrace, Series, Trace
from torchleak.verdict import thresholds as limit
from torchleak.verdict.model import BuildUp, Fault, Verdict
from torchleak.verdict.outlook import find_deadline
from torchleak.verdict.passes import find_troughs
from torchleak.verdict.trend import Shape, assess


def find_build_up(verdict: Verdict) -> BuildUp | None:
    """The first of a series' largest climbs that a later reading shows to have been let go."""
    if not (verdict.unexplained and verdict.series and verdict.process):
        return None
    live, times = live_bytes(verdict.series.samples), verdict.series.times
    gains = {rows: live[rows[-1]] - live[rows[0]] for rows in _climbs(verdict)}
    least = max(limit.SIZEABLE, limit.LIKE_GAINS * max(gains.values(), default=0))
    rows = next((rows for rows, gain in gains.items() if gain >= least), None)
    if not rows:
        return None
    later = (
        level
        for series in verdict.process.series
        for level, time in zip(live_bytes(series.samples), series.times)
        if time > times[rows[-1]]
    )
    is_let_go = any(level <= live[rows[-1]] - gains[rows] / 2 for level in later)
    return _steady_climb(verdict, rows) if is_let_go else None


def find_overflow(trace: Trace, verdict: Verdict) -> BuildUp | None:
    """The climb of the pass that is under way, if memory runs out before that pass can end."""
    series, process = verdict.series, verdict.process
    if not (verdict.unexplained and series and process and _is_under_way(process, series)):
        return None
    steps, passes = series.samples["step"], series.samples["pass"]
    *earlier, rows = _climbs(verdict)
    done = steps[-1] - steps[rows[0]] + 1
    # A pass no longer than an earlier one may be cut short, or emptied, where that one was.
    longest = max((steps[each[-1] + 1] - steps[each[0]] for each in earlier), default=0)
    is_whole_pass = not earlier or passes[rows[0]] != passes[rows[0] - 1]
    climb = _steady_climb(verdict, rows) if is_whole_pass and done > longest else None
    if climb is None or done < limit.SHORT_LOOP:
        return None
    share = _share_done(process, series)
    length = round(done / share) if share else done
    whole = replace(climb, size=round(climb.rate * length), overflows_in=length)
    uses_up, cap = COUNTERS[climb.counter].uses_up, trace.policy.memory_cap
    if exhaustion := trace.ending.exhaustion:
        least = max(limit.NOTABLE, limit.SHARE_OF_WHAT_RAN_OUT * series.samples[climb.counter][-1])
        return whole if exhaustion.resource in uses_up and climb.size >= least else None
    if process.stop == "ended":
        return None
    deadline = find_deadline(trace, replace(verdict, faults=(as_fault(whole),)))
    is_over_cap = cap and "host" in uses_up and whole.size > limit.PLATEAU_OVER_CAP * cap
    return whole if is_over_cap or (deadline and deadline.steps < length - done) else None


def as_fault(climb: BuildUp) -> Fault:
    return Fault("leak", climb.counter, "epoch", climb.step_kind, climb.rate, climb.size)


def _climbs(verdict: Verdict) -> Iterator[range]:
    """The readings from each start of a pass, or each fall, to the next."""
    passes = verdict.unexplained["pass"]
    new_passes = (row for row in range(2, len(passes)) if passes[row] != passes[row - 1])
    starts = sorted({1, *new_passes, *find_troughs(verdict.unexplained)})
    return map(range, starts, [*starts[1:], len(passes)])


def _steady_climb(verdict: Verdict, rows: range) -> BuildUp | None:
    """In the counter that climbs fastest."""
    samples, found = verdict.unexplained, []
    steps = samples["step"][rows.start : rows.stop]
    if len(rows) <= limit.MIN_STEPS or verdict.series is None:
        return None
    for name in samples.keys() & BYTE_COUNTERS.keys():
        values = samples[name][rows.start : rows.stop]
        trend = assess([step - steps[0] for step in steps], values, COUNTERS[name])
        if trend.shape is Shape.GROWING:
            size, kind = values[-1] - values[0], verdict.series.step_kind
            found.append(BuildUp(kind, name, trend.rate, size, steps[0], steps[-1]))
    names = {each.counter for each in found}
    exact = (each for each in found if COUNTERS[each.counter].includes not in names)
    return max(exact, key=lambda each: each.rate, default=None)


def _is_under_way(process: ProcessTrace, series: Series) -> bool:
    """Whether no step outside its own loop has come since its last one."""
    loop = series.step_kind.loop
    later = (other.step_kind.loop for other in process.series if other.times[-1] > series.times[-1])
    return all(other and loop in [*other.outwards()] for other in later)


def _share_done(process: ProcessTrace, series: Series) -> float | None:
    """Of its pass: a loop inside another, or a DataLoader that no loop of the user's reads."""
    loop = series.step_kind.loop
    if loop and not loop.around:
        return None
    return next((each.share_done for each in process.running if each.loop == loop), None)
