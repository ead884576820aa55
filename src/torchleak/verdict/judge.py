"""The one judge: of `check`, `watch`, `replay`, the API, pytest and the catalogue."""

from __future__ import annotations

from dataclasses import replace
from typing import Iterable, Sequence

from torchleak.trace.counters import COUNTERS, live_bytes
from torchleak.trace.model import Series, Trace
from torchleak.trace.outcomes import severity
from torchleak.trace.steps import TRAINING, StepKind
from torchleak.verdict import thresholds as limit
from torchleak.verdict.build_up import as_fault, find_build_up, find_overflow
from torchleak.verdict.detectors import find_shortfall
from torchleak.verdict.model import Doubt, Fault, Verdict
from torchleak.verdict.one_series import gravest_first, judge_series
from torchleak.verdict.outlook import fits_until_it_ends
from torchleak.verdict.stages import Stage, is_side_work, may_prepare, stages_of
from torchleak.verdict.watching import with_lasting_growth


def judge(trace: Trace) -> Verdict:
    stages = {process: stages_of(trace, process) for process in trace.processes}
    everywhere = [stage for own in stages.values() for stage in own]
    judged = (judge_process(trace, own, everywhere) for own in stages.values())
    processes = sorted(filter(None, judged), key=_rank_number)
    verdict = _combine(processes) if processes else Verdict(doubts=(Doubt("no_step"),))
    return _as_it_ended(trace, replace(verdict, processes=tuple(processes)))


def judge_process(trace: Trace, own: list[Stage], everywhere: list[Stage]) -> Verdict | None:
    """From the stages of one process. None if it has taken no step that counts."""
    if trace.ending.exhaustion:  # only what it was doing then can be to blame
        work = [stage for stage in own if stage.is_current]
    else:
        work = [stage for stage in own if not is_side_work(trace, stage, everywhere)]
    if not work:
        return None
    verdict = _combine([_judge_stage(trace, stage, everywhere) for stage in work])
    left_out = [stage.lead for stage in own if stage not in work]
    steps = max(series.steps for series in own[0].process.series)
    too_few = [Doubt("min_steps", amount=steps)] if steps < trace.policy.limits.min_steps else []
    return replace(
        verdict, doubts=(*verdict.doubts, *too_few), left_out=(*verdict.left_out, *left_out)
    )


def _rank_number(verdict: Verdict) -> int:
    return (verdict.process and verdict.process.identity.rank) or 0


def _judge_stage(trace: Trace, stage: Stage, everywhere: list[Stage]) -> Verdict:
    """The best series is the step, unless another one is where the growth happens."""
    main = stage.lead
    verdicts = {series: judge_series(trace, stage.process, series) for series in stage.series}
    loops = main.step_kind.loop.outwards() if main.step_kind.loop else ()
    around = [
        s for loop in loops for s in stage.series[1:] if s.step_kind == StepKind("loop", loop)
    ]
    beside = [series for series in stage.series[1:] if series not in around]
    recurring = [series for series in beside if series.passes > 1 and _stays(series, main)]
    sightings = [
        (fault, verdicts[series])
        for series in (main, *recurring, *around)
        for fault in verdicts[series].faults
        if _happens_within(verdicts[series], fault)
    ]
    sightings += [(f, verdicts[s]) for s in (main, *around) for f in verdicts[s].faults]
    if faults := _each_once(fault for fault, _ in sightings):
        verdict = replace(dict(sightings)[faults[0]], faults=faults)
    else:
        verdict = _without_fault(verdicts[main], [verdicts[series] for series in around])
    phases = [s for s in beside if s.step_kind.source != "loop" and s not in recurring]
    verdict = replace(verdict, let_go=verdict.let_go or verdicts[main].let_go, left_out=(*phases,))
    if trace.policy.observer == "watch":
        return with_lasting_growth(trace, stage, verdict)
    # Passes that come with every step, as over a sequence, are a step's own work.
    rare = [series for series in beside if series.passes <= max(2, main.steps / limit.MIN_STEPS)]
    verdict = _unless_it_is_set_up(trace, stage, verdict, everywhere)
    return _with_build_up(trace, verdict, [verdicts[series] for series in (main, *rare)])


def _with_build_up(trace: Trace, verdict: Verdict, of_passes: list[Verdict]) -> Verdict:
    """That its end would let the memory go is no excuse for a pass that cannot get there."""
    for own in of_passes:
        climb = find_overflow(trace, own)
        if climb and climb.rate > (0 if trace.ending.exhaustion else trace.policy.tolerate or 0):
            if own.series is verdict.series and climb.counter in verdict.growth:
                return replace(verdict, build_up=climb)
            faults = _each_once((as_fault(climb), *verdict.faults))
            left_out = tuple(series for series in verdict.left_out if series is not own.series)
            return replace(own, faults=faults, build_up=climb, left_out=left_out)
    climbs = [] if verdict.faults else list(filter(None, map(find_build_up, of_passes)))
    least = limit.LIKE_GAINS * max((climb.size for climb in climbs), default=0)
    return replace(verdict, build_up=next((c for c in climbs if c.size >= least), None))


def _without_fault(main: Verdict, around: list[Verdict]) -> Verdict:
    for outer in around:  # its last reading may be the only one after the last pass
        if outer.steps < limit.MIN_STEPS and any(doubt.counter for doubt in outer.doubts):
            return outer
    if main.let_go and main.series and main.series.step_kind.source == "loop":
        return next((outer for outer in around if not outer.doubts), main)
    return main


def _unless_it_is_set_up(
    trace: Trace, stage: Stage, verdict: Verdict, everywhere: list[Stage]
) -> Verdict:
    """A loop that fills a list may be loading data, if its end was not seen or a peer followed."""
    if not verdict.growth or trace.policy.is_step_named or trace.ending.exhaustion:
        return verdict
    if stage.is_current and stage.process.stop != "ended":
        may_load = stage.only_loops and stage.may_be_set_up and stage.gathers
        may_load = may_load and fits_until_it_ends(trace, stage, verdict)
    else:
        may_load = any(may_prepare(stage, other) for other in everywhere)
    if not may_load:
        return verdict
    others = tuple(fault for fault in verdict.faults if fault.kind != "leak")
    first = verdict.faults[0]
    return replace(verdict, faults=others, doubts=(Doubt("set_up", first.counter, first.rate),))


def _each_once(faults: Iterable[Fault]) -> tuple[Fault, ...]:
    first: dict[tuple[str, str], Fault] = {}
    for fault in faults:
        first.setdefault((fault.kind, fault.counter), fault)
    return tuple(gravest_first(first.values()))


def _combine(verdicts: Sequence[Verdict]) -> Verdict:
    """Of several stages or processes, the gravest stands for all, and takes the others' faults."""
    main = max(verdicts, key=lambda v: (v.steps >= limit.MIN_STEPS, v.series and v.series.rank))

    def weight(verdict: Verdict) -> tuple[int, int, bool]:
        rate = verdict.faults[0].bytes_per_step if verdict.faults else 0
        counts = verdict.faults or verdict is main or _can_overrule(verdict, main)
        return severity(verdict.outcome) if counts else -1, rate, verdict is main

    ordered = sorted(verdicts, key=weight, reverse=True)
    faults = _each_once(fault for verdict in ordered for fault in verdict.faults)
    chosen = next((v for v in ordered if faults and faults[0] in v.faults), ordered[0])
    return replace(chosen, faults=faults)


def _can_overrule(verdict: Verdict, main: Verdict) -> bool:
    """With no fault. A doubt about a brief stage or a short-lived child is not the program's."""
    if verdict.steps < limit.MIN_STEPS or not verdict.series or not main.series:
        return False
    is_brief = verdict.steps < limit.PEER_SHARE * main.steps
    if not is_brief and verdict.series.step_kind.source == main.series.step_kind.source:
        return True
    live = live_bytes(verdict.series.samples)
    has_grown = live[-1] - live[len(live) // 2] >= limit.SIZEABLE
    return bool(verdict.doubts) and has_grown and verdict.steps >= limit.SHORT_LOOP


def _happens_within(verdict: Verdict, fault: Fault) -> bool:
    """Whether the growth comes with the series' own steps, and not between its passes."""
    series, samples = verdict.series, verdict.unexplained
    if series is None or fault.counter not in samples or fault.kind == "fragmentation":
        return True
    steps, passes, values = samples["step"], samples["pass"], samples[fault.counter]
    rows = [row for row in range(3, len(steps)) if passes[row] == passes[row - 1]]
    if fault.evidence == "garbage":
        gained = sum(samples[f"freed_{fault.counter}"][row] for row in rows)
    else:
        gained = sum(values[row] - values[row - 1] for row in rows)
    span = sum(steps[row] - steps[row - 1] for row in rows)
    is_brief = series.steps < limit.SHORT_LOOP * series.passes
    is_brief = is_brief and series.step_kind.source not in TRAINING
    share = limit.RATE_MATCH_IN_BRIEF_PASSES if is_brief else limit.RATE_MATCH
    return span > 0 and abs(gained / span - fault.rate) < fault.rate * share


def _stays(series: Series, main: Series) -> bool:
    """Whether it grew in more than one pass, and the main steps that came later still had that."""
    live, passes = live_bytes(series.samples), series.samples["pass"]
    last_pass = passes.index(passes[-1])
    if last_pass < limit.MIN_STEPS:  # only a trial came before, such as of the validation step
        return False
    before: list[int] = []
    after: list[int] = []
    for level, time in zip(live_bytes(main.samples), main.times):
        (after if time > series.times[last_pass - 1] else before).append(level)
    gained = live[last_pass - 1] - live[limit.WARM_UP_STEPS]
    warm = before[limit.WARM_UP_STEPS :] or before
    return not (before and after) or min(after) - min(warm) > gained / 2


def _as_it_ended(trace: Trace, verdict: Verdict) -> Verdict:
    """A run that went wrong is an error, unless a fault can be what brought it down."""
    ending = trace.ending
    if ending.exhaustion:
        culprits = [f for f in verdict.faults if _used_up(ending.exhaustion.resource, f, verdict)]
        if verdict.series is None:
            culprits = [*find_shortfall(StepKind("run"), ending.exhaustion)]
            verdict = replace(verdict, faults=tuple(culprits))
        return verdict if culprits else replace(verdict, faults=(), failure="error")
    if ending.how == "unsupported":
        return replace(verdict, faults=(), failure="unsupported")
    piled = max(
        (f.bytes_per_step * verdict.steps for f in verdict.faults if f.is_growth), default=0
    )
    if ending.how == "failed" and piled < limit.NOTABLE:
        return replace(verdict, faults=(), failure="error")
    if ending.how == "cut_short" and verdict.steps < limit.MIN_STEPS and not verdict.faults:
        return replace(verdict, failure="error")
    if ending.how == "busy":  # whatever it was doing then went unseen
        return replace(verdict, doubts=(Doubt("busy"), *verdict.doubts))
    return verdict


def _used_up(resource: str, fault: Fault, verdict: Verdict) -> bool:
    if fault.kind == "fragmentation":
        return resource == ("host" if fault.evidence == "holes" else "device")
    spec = COUNTERS[fault.counter]
    is_enough = not spec.is_bytes or fault.rate * verdict.steps >= limit.ENOUGH_TO_RUN_OUT
    return fault.is_growth and is_enough and resource in spec.uses_up
