"""When a process has shown enough, and when to weigh its objects. Both go by its trace alone.

Time is the program's own: what it loses to other work on the machine is not counted.
"""

from __future__ import annotations

from dataclasses import replace
from statistics import median

from torchleak.trace.counters import BYTE_COUNTERS, COUNTERS, HOST_BYTES, counters_in
from torchleak.trace.model import Depth, Limits, Policy, ProcessTrace, Series, Stop, Trace
from torchleak.trace.outcomes import CONCLUSIVE, FAULTS
from torchleak.verdict import thresholds as limit
from torchleak.verdict.allowances import Unexplained, find_unexplained
from torchleak.verdict.copies import copies_fast
from torchleak.verdict.judge import judge_process
from torchleak.verdict.model import Verdict
from torchleak.verdict.passes import find_troughs
from torchleak.verdict.stages import Stage, current_stage, stages_of
from torchleak.verdict.trend import is_quiet, keeps_rising, late_gain


def longest_seconds(policy: Policy) -> float:
    """From a program's first step to the end of its check, unless `min_steps` asks for more."""
    return policy.patience + limit.BUDGETS_IN_DOUBT * policy.limits.budget


def judge_if_stopped(trace: Trace, process: ProcessTrace, stop: Stop) -> Verdict:
    stages = stages_of(trace, replace(process, stop=stop))
    return judge_process(trace, stages, stages) or Verdict(failure="error")


def should_stop(trace: Trace, process: ProcessTrace) -> Stop | None:
    stage, limits = current_stage(trace, process), trace.policy.limits
    if stage and stage.lead.step_kind.is_repeated:
        return _stop_repeating(trace, process, stage.lead)
    now, began = process.latest.own_time(-1), min(series.own_time(0) for series in process.series)
    has_enough = max(series.steps for series in process.series) >= limits.min_steps
    if has_enough and now - began >= longest_seconds(trace.policy):
        return "budget"
    if stage is None or stage.lead.steps < max(limit.MIN_STEPS, limits.min_steps):
        return None
    lead = stage.lead
    seconds = now - _warmed_up(lead)
    stop: Stop
    if _piled(lead) >= limit.PILE_BYTES:
        stop = "piled"
    elif lead.steps >= limits.max_steps and (_is_chosen(limits) or seconds < limits.budget):
        stop = "steps"
    elif seconds >= limits.budget:
        stop = "budget"
    else:
        return None
    verdict = judge_if_stopped(trace, process, stop)
    return None if _is_worth_waiting(trace, stage, verdict, stop, seconds) else stop


def _stop_repeating(trace: Trace, process: ProcessTrace, series: Series) -> Stop | None:
    samples, end, limits = series.samples, series.steps, trace.policy.limits
    if end < limit.MIN_STEPS:
        return None
    seconds = series.own_time(-1) - series.own_time(1)
    if end >= limits.max_steps:
        # What stays under a sawtooth shows in its troughs, and that takes a few of them.
        may_go_on = (
            not _is_chosen(limits) and seconds < limits.budget and end < 2 * limits.max_steps
        )
        needs_troughs = may_go_on and 0 < len(find_troughs(samples)) < limit.PASSES_TO_CONFIRM
        return None if needs_troughs else "steps"
    if end < limits.min_steps:
        return None
    if seconds + seconds / (end - 1) >= limits.budget:  # no room for another step
        return "budget"
    if _piled(series) >= limit.PILE_BYTES and judge_if_stopped(trace, process, "piled").growth:
        return "piled"
    silence = min(limit.LONGEST_SILENCE, max(limit.SHORTEST_SILENCE, end - limit.EARLY_STEPS))
    if end < silence + limit.WARM_UP_STEPS or seconds < limit.LEAST_SECONDS:
        return None
    scales = counters_in(samples).items()
    if not all(is_quiet(samples["step"], samples[name], scale, silence) for name, scale in scales):
        return None
    # A few small jumps can pass for silence and still leave a doubt, which more steps settle.
    verdict = judge_if_stopped(trace, process, "quiet")
    is_settled = verdict.faults or (verdict.outcome in CONCLUSIVE and not copies_fast(samples))
    return "quiet" if is_settled else None


def _is_worth_waiting(
    trace: Trace, stage: Stage, verdict: Verdict, stop: Stop, seconds: float
) -> bool:
    policy, lead, outcome = trace.policy, stage.lead, verdict.outcome
    budget = policy.limits.budget
    # Unless the user has limited the steps, a leak that is late or rare gets the whole budget.
    if stop == "steps" and not _is_chosen(policy.limits) and outcome not in FAULTS:
        return True
    if policy.is_step_named:
        return False
    # A loop foresees its end by the wall clock.
    own_share = (lead.own_time(-1) - lead.own_time(0)) / max(1e-6, lead.times[-1] - lead.times[0])
    left = None if stage.seconds_left is None else stage.seconds_left * own_share
    ends_in_time = left is not None and seconds + left < policy.patience
    is_healthy = outcome in ("clean", "bounded")
    may_be_set_up = stage.may_be_set_up or (policy.is_command and stage.only_loops and ends_in_time)
    if may_be_set_up and (lead.step_kind.source in ("loop", "batch") or not is_healthy):
        piled, room = _piled(lead), (policy.memory_cap or trace.room.free) / 2
        if left is None and stage.only_loops:  # such as over the lines of a file
            if seconds < policy.patience and piled < 2 * limit.PILE_BYTES:
                return True
        elif ends_in_time and piled * (1 + (left or 0) / max(seconds, 1e-3)) < room:
            return True
    if stop == "piled":
        return outcome not in ("leak", "bounded") and seconds < budget
    if seconds < policy.patience and _better_step_is_coming(stage):
        return True
    if stop == "budget" and (
        outcome == "inconclusive" or (is_healthy and copies_fast(lead.samples))
    ):
        return seconds < limit.BUDGETS_IN_DOUBT * budget
    current = stage.current_pass()
    if outcome in ("leak", "inconclusive"):
        if current is None or (lead.passes >= limit.PASSES_TO_CONFIRM and outcome == "leak"):
            return False
        return (
            seconds + (current.seconds_left or 0) * own_share < limit.BUDGETS_FOR_AN_EPOCH * budget
        )
    if current and lead.passes < limit.PASSES_TO_CLEAR and seconds < budget:
        return True
    return bool(is_healthy and ends_in_time and stage.loop and stage.loop.before_loop)


def _is_chosen(limits: Limits) -> bool:
    return limits.max_steps != Limits.max_steps


def _piled(series: Series) -> int:
    samples = series.samples
    return max(samples[name][-1] - samples[name][1] for name in HOST_BYTES if name in samples)


def _warmed_up(series: Series) -> float:
    """When its first step, or the last of its early stalls, ended."""
    early = [series.own_time(row) for row in range(1, min(len(series.times), limit.EARLY_READINGS))]
    gaps = [later - earlier for earlier, later in zip(early, early[1:])]
    stall = max(limit.STALL_SECONDS, limit.STALL_OVER_USUAL * median(gaps))
    return max([early[0], *(end for end, gap in zip(early[1:], gaps) if gap > stall)])


def _better_step_is_coming(stage: Stage) -> bool:
    """Such as an optimizer that steps once in many backward passes, and has just done so."""
    lead = stage.lead
    midway = (lead.times[1] + stage.process.latest.times[-1]) / 2
    return any(
        series.rank[0] > lead.rank[0]
        and series.steps < limit.MIN_STEPS
        and (series.times[-1] > midway or lead.steps < 10 * limit.MIN_STEPS)
        for series in stage.series
    )


def census_due(trace: Trace, process: ProcessTrace, *, is_last: bool = False) -> Depth | None:
    """While memory moves unexplained: at ever longer intervals, and before the run is stopped."""
    series = process.latest
    taken = [census for census in process.censuses if census.step_kind == series.step_kind]
    last = taken[-1].step if taken else 0
    if is_last:
        is_due = 0 < last < limit.STALE_CENSUS * series.steps
    else:
        factor = limit.CENSUS_FACTOR if len(taken) > 1 else 2
        is_due = series.steps >= max(limit.FIRST_CENSUS, last * factor)
    if not is_due or series.step_kind.is_repeated or (taken and not taken[-1].has_worked):
        return None
    stage = current_stage(trace, process)
    if stage is None or stage.lead is not series:
        return None
    rest = find_unexplained(trace, process, series)
    if not any(_moves(rest, name) for name in rest.scales if name in BYTE_COUNTERS):
        return None
    steps, heap = series.samples["step"], rest.samples.get("heap")
    if heap is None or find_troughs(rest.samples):
        return "records"
    # The median, which a one-off jump such as a first checkpoint's imports does not move.
    rows = range(max(1, len(steps) // 2), len(steps))
    usual = median((heap[i] - heap[i - 1]) / max(1, steps[i] - steps[i - 1]) for i in rows)
    rate = min(usual, late_gain(steps, heap) / (steps[-1] / 2)) - (trace.policy.tolerate or 0)
    if not _moves(rest, "heap"):
        return "containers"
    if rate < 2 * limit.RECORD_BYTES:
        return "records"
    return "logs" if len(taken) < 2 or rate < 2 * limit.LOG_BYTES else "containers"


def _moves(rest: Unexplained, counter: str) -> bool:
    steps, values = rest.samples["step"], rest.samples[counter]
    gained, half = late_gain(steps, values), steps[-1] / 2
    if any(allowance.counter == counter for allowance in rest.allowances):
        # Memory that falls short of what was weighed may be a container that has stopped filling.
        gained = abs(gained)
    elif counter != "heap" and not keeps_rising(steps, values, rest.scales[counter]):
        return False
    error = rest.scales[counter].floor - COUNTERS[counter].floor
    return gained >= limit.GAIN_FOR_A_CENSUS + error * half
