"""The one sentence that says how a verdict was reached."""

import os

from torchleak.answer.by_the_clock import is_by_the_clock, reason_by_the_clock
from torchleak.answer.curve import shown_samples
from torchleak.support.units import GIB, format_bytes
from torchleak.trace.counters import BYTE_COUNTERS
from torchleak.trace.model import Trace
from torchleak.trace.steps import StepKind
from torchleak.verdict.model import Allowance, Doubt, Fault, Plateau, Verdict
from torchleak.verdict.one_series import caught_errors
from torchleak.verdict.thresholds import MIN_STEPS
from torchleak.verdict.trend import late_rate

NAME_A_STEP = "name one with --step MODULE:FUNCTION or --loop FILE:LINE"
LET_IT_READ_PYTHONPATH = (
    "give the command that starts your program, without python -I or -E, "
    "and set PYTHONPATH outside that command"
)
_MAY_BE_A_CACHE = "(a cache larger than this would look the same)"
_STEPS = {
    "scenario": "one call of the scenario's step",
    "run": "one run of the whole script, in fresh globals",
    "function": "one call of the function that --step names",
    "optimizer": "one step of the optimizer",
    "backward": "one backward pass",
    "model": "one outermost call of a model",
    "batch": "one batch of a DataLoader",
}
_WHEN_IT_STOPPED = {
    "quiet": "at the end of the run",
    "steps": "at the step limit",
    "budget": "when the time budget ran out",
    "piled": "when 1 GiB had piled up",
    "ended": "when the loop ended",
}


def describe_step(step_kind: StepKind) -> str:
    if step_kind.loop is None:
        return _STEPS[step_kind.source]
    loop = f"the loop on line {step_kind.loop.line} of {os.path.basename(step_kind.loop.file)}"
    is_iteration = step_kind.source == "loop"
    return f"one iteration of {loop}" if is_iteration else f"{_STEPS[step_kind.source]}, in {loop}"


def amount(counter: str | None, value: float) -> str:
    return format_bytes(value) if counter in BYTE_COUNTERS else f"{value:.3g}"


def option(trace: Trace, name: str) -> str:
    """A flag of the command is a keyword argument of the API."""
    return f"{name}=" if trace.policy.observer == "api" else f"--{name.replace('_', '-')}"


def reason(trace: Trace, verdict: Verdict) -> str:
    ending = trace.ending
    if is_by_the_clock(verdict) and not verdict.failure:
        return reason_by_the_clock(verdict) + f" {_MAY_BE_A_CACHE}" * bool(verdict.faults)
    if verdict.faults:
        return describe_fault(trace, verdict, verdict.faults[0])
    if verdict.failure and ending.exhaustion:
        when = f"in step {verdict.steps + 1:,}"
        return f"{ending.exhaustion.message} {when}, with no steady growth before it"
    if is_told_by_its_ending(trace, verdict):
        return ending.reason
    if verdict.doubts:
        return _describe_doubt(trace, verdict, verdict.doubts[0])
    if verdict.plateau:
        return _describe_plateau(verdict, verdict.plateau)
    if main := main_allowance(verdict):
        return describe_allowance(verdict, main)
    unseen = format_bytes(verdict.detection_limit or 0)
    if verdict.let_go:
        return f"no growth above {unseen} a step stays from pass to pass"
    return f"no growth above {unseen} a step in {verdict.steps:,} steps"


def is_told_by_its_ending(trace: Trace, verdict: Verdict) -> bool:
    """Whether the reason says why the run ended early."""
    how = trace.ending.how
    if verdict.faults:
        first = verdict.faults[0]
        is_growth = first.kind == "leak" and first.evidence not in ("copies", "device_filled")
        return how == "failed" and is_growth and trace.policy.observer != "watch"
    return (
        bool(verdict.failure) or how == "busy" or (how == "stalled" and verdict.steps < MIN_STEPS)
    )


def main_allowance(verdict: Verdict) -> Allowance | None:
    """The one that a verdict with nothing else to say is about."""
    spoken_of = (a for a in verdict.allowances if a.is_notable and a.cause != "segments")
    return max(spoken_of, key=lambda a: (a.cause == "tolerated", a.rate), default=None)


def describe_fault(trace: Trace, verdict: Verdict, fault: Fault) -> str:
    rate, size, exhaustion = (
        format_bytes(fault.rate),
        format_bytes(fault.size),
        trace.ending.exhaustion,
    )
    match fault.evidence:
        case "garbage":
            return f"{rate} a step piles up until the cycle collector frees it"
        case "collector_off":
            return (
                f"{rate} a step piles up in reference cycles that nothing frees, since the program "
                "has turned the collector off, as gc.disable() does; break the cycles, or call "
                "gc.collect() every few hundred steps"
            )
        case "stranded":
            held = format_bytes(verdict.samples.get("held", [0])[-1])
            return (
                f"the allocator cannot give back {size}: it lies in segments pinned by {held} of "
                "live tensors"
            )
        case "shortfall" if exhaustion:
            return (
                f"{exhaustion.message}, {format_bytes(exhaustion.shortfall or 0)} short, while "
                f"{size} lay stranded in part-used segments"
            )
        case "holes":
            plain = shown_samples(verdict)
            live = verdict.growth.get("heap") or late_rate(plain["step"], plain["heap"])
            return (
                f"resident memory grows by {rate} a step, and live memory by only "
                f"{format_bytes(live)}: the rest is holes in malloc's heap, {size} after "
                f"{plain['step'][-1]:,} steps"
            )
        case "epoch":
            outlook = describe_overflow(trace, verdict)
            return f"{fault.counter} grows by {rate} a step, and {outlook}"
        case "copies":
            return (
                f"copy-on-write in forked workers takes {rate} a step, and still did after "
                f"{verdict.steps:,} steps"
            )
    return f"{_describe_growth(trace, verdict, fault)} {_MAY_BE_A_CACHE}"


def describe_overflow(trace: Trace, verdict: Verdict) -> str:
    climb, exhaustion = verdict.build_up, trace.ending.exhaustion
    if exhaustion or not (climb and climb.overflows_in):
        how = exhaustion.message if exhaustion else "would run out of memory"
        return f"it {how} before the end of the pass could let that go"
    return (
        f"the whole pass would pile up about {format_bytes(climb.size)}, "
        "which does not fit, even if its end lets that go"
    )


def _describe_growth(trace: Trace, verdict: Verdict, fault: Fault) -> str:
    counts = {n: rate for n, rate in verdict.growth.items() if n not in BYTE_COUNTERS}
    named = {fault.counter: fault.rate, **counts}
    rates = " and ".join(f"{name} by {amount(name, rate)}" for name, rate in named.items())
    steps, ending = verdict.steps, trace.ending
    assert verdict.process and verdict.series
    if trace.policy.observer == "watch":
        seen = verdict.series.steps
        stretch = f"the last {seen:,} of " if seen < steps else ""
        grew = f"{fault.counter} grew by {amount(fault.counter, fault.rate)}"
        return f"{grew} a step over {stretch}{steps:,} steps"
    if fault.evidence == "device_filled":
        caught = caught_errors(verdict.process)
        errors = f"{caught:,} out-of-memory error{'s' * (caught > 1)}"
        when = f"when it filled the device, after which the program caught {errors}"
    elif ending.exhaustion:
        when = f"when it {ending.exhaustion.message}"
    elif ending.how == "failed":
        when = f"when it failed ({ending.reason})"
    elif fault.evidence != "steady":
        return f"each of the last {fault.evidence} kept as much as the one before: {rates} a step"
    else:
        when = _WHEN_IT_STOPPED[verdict.process.stop]
    return f"still growing after {steps:,} steps, {when}: {rates} a step"


def _describe_doubt(trace: Trace, verdict: Verdict, doubt: Doubt) -> str:
    steps, counter, size = verdict.steps, doubt.counter, amount(doubt.counter, doubt.amount)
    match doubt.cause:
        case "no_step" if trace.ending.how == "running":
            return "no step has been seen yet"
        case "no_step" if trace.policy.is_step_named:
            return "no step was found: what --step or --loop names never ran"
        case "no_step":
            return (
                "no step was found: the program ended before it had trained, called a model, "
                f"loaded batches or looped {MIN_STEPS} times; let it run longer, or {NAME_A_STEP}"
            )
        case "min_steps":
            return (
                f"only {doubt.amount:,.0f} of the {trace.policy.limits.min_steps:,} steps asked "
                "for ran, and they showed no fault; let the program run longer, or lower "
                + option(trace, "min_steps")
            )
        case "too_early":
            what = f"{counter} is rising, but " if counter else ""
            return f"{what}after {steps:,} steps it is too early to tell a leak from warm-up"
        case "set_up":
            loop = verdict.series.step_kind.outermost if verdict.series else None
            line = loop.line if loop else 0
            was_stopped = verdict.process and verdict.process.stop != "ended"
            wait = "raise --timeout to see what follows, or " if was_stopped else ""
            return (
                f"{counter} grows by {size} a step in the loop on line {line}, where the program "
                f"may still have been preparing its data; {wait}judge that loop with --loop {line}"
            )
        case "few_steps":
            seen = f"only {steps} of the {MIN_STEPS} steps that a verdict needs ran"
        case "rising":
            seen = (
                f"{counter} rose by about {size} a step, but {steps:,} steps are too few to tell "
                "a leak from warm-up or a cache"
            )
        case "few_passes":
            seen = (
                f"the last pass kept {size}, but too few passes ran to tell a leak from warm-up "
                "or a cache"
            )
        case "jump":
            seen = f"{counter} jumped by {size}, and the run was too short to see if that recurs"
    return f"{seen}; {_way_out(trace, verdict)}"


def _way_out(trace: Trace, verdict: Verdict) -> str:
    stop = verdict.process.stop if verdict.process else "ended"
    if stop != "ended":
        return f"raise {option(trace, stop if stop in ('steps', 'budget') else 'min_steps')}"
    if trace.policy.observer == "api":
        return "let the callable run for more steps or epochs"
    return "give the loop more iterations, or choose another with --loop"


def _describe_plateau(verdict: Verdict, plateau: Plateau) -> str:
    if plateau.cache_rate:
        return (
            f"reserved memory grows by {format_bytes(plateau.cache_rate)} a step while live "
            "tensors do not: it is cached blocks, which the allocator gives back when the device "
            "is full"
        )
    if filling := next((a for a in verdict.allowances if a.limit and a.rate), None):
        return describe_allowance(verdict, filling)
    grown = amount(plateau.counter, plateau.size)
    return f"{plateau.counter} grew by {grown} and had stopped by step {verdict.steps:,}"


def describe_allowance(verdict: Verdict, allowance: Allowance) -> str:
    rate, steps = format_bytes(allowance.rate), verdict.steps
    match allowance.cause:
        case "tolerated":
            kind = allowance.otherwise
            return f"{allowance.counter} grows by {rate} a step ({kind}), as is tolerated"
        case "limited" | "dataset":
            return (
                f"{allowance.counter} grows by {rate} a step: {allowance.name} is filling up to "
                f"its limit of {allowance.limit:,} entries, and will stop near "
                f"{format_bytes(allowance.full_bytes)}"
            )
        case "log" | "records":
            what = (
                "logged numbers and short strings"
                if allowance.cause == "log"
                else "small Python objects, such as a framework's own records,"
            )
            return (
                f"{what} grow by {rate} a step: they reach 1 GiB after "
                f"{GIB / allowance.rate:,.0f} steps"
            )
        case "ordinary":
            return (
                f"what grew in {steps:,} steps, {rate} a step at most, is no more than logs, "
                "uncollected garbage and memory that is let go again account for"
            )
    unseen = format_bytes(verdict.detection_limit or 0)
    return f"no steady growth above {unseen} a step in {steps:,} steps"
