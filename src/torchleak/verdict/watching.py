"""What the judge adds under `watch`: growth may begin hours in, and counts only once it lasts."""

from __future__ import annotations

from bisect import bisect_right
from dataclasses import replace
from itertools import accumulate
from typing import Iterator, Sequence

from torchleak.trace.counters import BYTE_COUNTERS
from torchleak.trace.model import Series, Trace
from torchleak.verdict import thresholds as limit
from torchleak.verdict.allowances import find_unexplained
from torchleak.verdict.model import Doubt, Verdict
from torchleak.verdict.one_series import judge_series
from torchleak.verdict.outlook import find_deadline
from torchleak.verdict.stages import Stage
from torchleak.verdict.trend import late_gain

_MOST_READINGS = 192


def with_lasting_growth(trace: Trace, stage: Stage, whole: Verdict) -> Verdict:
    """A run that has ended counts as in `check`. While it runs, a leak must be sure."""
    process, is_running = stage.process, trace.ending.how == "running"
    now, warned_at = process.latest.times[-1], process.warned_at
    # Growth in stairs is not seen at every moment, so a warning outlasts a pause.
    is_warned = warned_at is not None and now - warned_at <= trace.policy.limits.budget
    is_in_trouble = is_warned or trace.ending.exhaustion or trace.ending.was_killed
    is_loading = _is_loading(whole)
    is_final = not is_running and ((whole.growth and not is_loading) or is_in_trouble)
    for found in _leaks(trace, stage, whole, now):
        if is_final or _is_sure(trace, stage, found):
            return found
    if is_running and is_warned and warned_at:
        for found in _leaks(trace, stage, Verdict(), warned_at):
            return found
    if (is_running or is_loading) and (whole.faults or whole.doubts):
        counter = whole.faults[0].counter if whole.faults else whole.doubts[0].counter
        return replace(whole, faults=(), doubts=(Doubt("too_early", counter),))
    return whole


def _is_loading(verdict: Verdict) -> bool:
    """From outside: a process that still reads its code or data in has not finished starting."""
    samples = verdict.samples
    if "from_files" not in samples or verdict.growth.keys() != {"resident"}:
        return False
    read_in = late_gain(samples["step"], samples["from_files"])
    return read_in > limit.LOADING_SHARE * late_gain(samples["step"], samples["resident"])


def merge_readings(series: Series, edges: Sequence[int]) -> Series:
    """One reading for each run of rows: the lowest values, since work in flight only adds."""
    runs = list(zip(edges, edges[1:]))
    samples = {
        name: [min(column[start:end]) for start, end in runs]
        for name, column in series.samples.items()
    }
    return replace(series, samples=samples, times=[series.times[start] for start, _ in runs])


def stretch(series: Series, since: float, until: float) -> Series:
    """Those readings, evenly spaced in time, as if the run had begun with the first of them."""
    first = max(0, bisect_right(series.times, since) - 1)
    last = max(first, bisect_right(series.times, until) - 1)
    rows: Sequence[int] = range(first, last + 1)
    if len(rows) > _MOST_READINGS:
        began, width = series.times[first], (until - series.times[first]) / _MOST_READINGS
        cuts = (bisect_right(series.times, began + n * width) - 1 for n in range(_MOST_READINGS))
        rows = sorted({*cuts, last})
    part = merge_readings(series, [*rows, last + 1])
    part.samples["step"] = [step - series.samples["step"][first] for step in part.samples["step"]]
    return part


def _leaks(trace: Trace, stage: Stage, whole: Verdict, until: float) -> Iterator[Verdict]:
    """In the whole run, then in ever shorter last stretches."""
    if whole.growth:
        yield _with_the_culprit_first(trace, whole)
    midway = (min(series.times[0] for series in stage.series) + until) / 2
    # A phase, such as validation, is the step once it has outlasted the rest.
    recent = (s for s in stage.series if s.times[-1] >= midway and s.steps >= limit.MIN_STEPS)
    if not stage.is_current or (series := next(recent, None)) is None:
        return
    until = min(until, series.times[-1])
    lengths = [trace.policy.limits.budget * limit.SHORTEST_STRETCH]
    if series.step_kind.is_by_the_clock and trace.ending.how not in ("running", "left"):
        lengths = [min(lengths[0], limit.SHORTEST_LAST_STRETCH)]
    while lengths[-1] < until - series.times[0]:
        lengths.append(2 * lengths[-1])
    for length in reversed(lengths):
        part = stretch(series, until - length, until)
        rest = find_unexplained(trace, stage.process, part)
        if all(min(rest.samples[name]) == max(rest.samples[name]) for name in rest.scales):
            continue  # as in most jobs, and judging is dear
        if (found := judge_series(trace, stage.process, part)).growth:
            yield replace(_with_the_culprit_first(trace, found), steps=series.steps)


def _with_the_culprit_first(trace: Trace, verdict: Verdict) -> Verdict:
    """Kept blocks pin more pages than they fill. `check` names the blocks, and so does this.

    From outside, a device that will be full first is named before the host.
    """
    growth = verdict.growth
    deadline = find_deadline(trace, verdict) if "device_used" in growth else None
    is_live = growth.get("heap", 0) * limit.HOLES_OVER_LIVE > growth.get("resident", 0)
    if not is_live and not (deadline and deadline.room.place == "device"):
        return verdict
    return replace(
        verdict, faults=(*sorted(verdict.faults, key=lambda f: f.counter == "resident"),)
    )


def _is_sure(trace: Trace, stage: Stage, verdict: Verdict) -> bool:
    fault, series, budget = verdict.faults[0], verdict.series, trace.policy.limits.budget
    assert series is not None
    if fault.counter in BYTE_COUNTERS and fault.rate * series.steps / 2 < limit.WARNING_BYTES:
        return False
    deadline = find_deadline(trace, verdict)
    left = deadline.seconds if deadline else float("inf")
    may_end_well = stage.lead.passes == 1 and stage.current_pass() is not None
    if stage.loop and stage.may_be_set_up and not trace.policy.is_step_named:
        if stage.has_ended or (stage.seconds_left is not None and stage.seconds_left < left):
            return False  # it may be loading data or gathering results, and they fit
        may_end_well = True
    seen = series.times[-1] - series.times[0]
    by_the_clock = series.step_kind.is_by_the_clock
    stretches = limit.URGENT_STRETCHES_BY_THE_CLOCK if by_the_clock else limit.URGENT_STRETCHES
    if left < min(limit.URGENT_BUDGETS * budget, stretches * seen):
        return True
    seconds = budget * (limit.BUDGETS_IN_FIRST_PASS if may_end_well else 1)
    return _has_lasted(series, fault.counter, fault.rate, seconds)


def _has_lasted(series: Series, counter: str, rate: float, seconds: float) -> bool:
    """A verdict speaks of the end of a series, and a brief climb there may be a warm-up."""
    times = series.times
    seen = times[-1] - times[0]
    start = bisect_right(times, times[-1] - max(seconds, seen / 2)) - 1
    if start < 0:
        return False
    values, steps = series.samples[counter][start:], series.samples["step"][start:]
    floors = list(accumulate(reversed(values), min))[::-1]

    def slope(first: int, last: int) -> float:
        return (floors[last] - floors[first]) / max(1, steps[last] - steps[first])

    parts = limit.LASTING_PARTS if seen < limit.LONG_STRETCH * seconds else 1
    edges = [(len(steps) - 1) * part // parts for part in range(parts + 1)]
    slopes = [slope(first, last) for first, last in zip(edges, edges[1:]) if last > first]
    is_even = bool(slopes) and min(slopes) >= limit.SHARE_IN_EACH_PART * max(slopes)
    return is_even and slope(0, -1) >= limit.LASTING_SHARE * rate
