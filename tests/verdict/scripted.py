"""Traces from scripted numbers, on the real sampling schedule."""

from torchleak.answer.fields import answer
from torchleak.probe.sampler import next_stride
from torchleak.support.units import GIB
from torchleak.trace.model import Ending, Limits, Policy, ProcessTrace, Room, Series, Trace
from torchleak.trace.steps import StepKind
from torchleak.verdict.judge import judge
from torchleak.verdict.stopping import should_stop


def trace_of(samples, stop="steps", exhaustion=None, source="scenario", **policy):
    steps = samples["step"]
    series = Series(
        StepKind(source), {"pass": [1] * len(steps), **samples}, [n / 1e3 for n in steps]
    )
    ending = Ending("failed", "ran out", exhaustion) if exhaustion else Ending("well")
    process = ProcessTrace(1, series=[series], stop=stop)
    return Trace(Policy(**policy), Room(16 * GIB), processes=[process], ending=ending)


def answer_to(trace):
    return answer(trace, judge(trace))


def judged(samples, stop="steps", exhaustion=None, **more):
    return answer_to(trace_of(samples, stop, exhaustion, **more))


def follow(seconds_per_step=0.001, limits=Limits(), source="scenario", **counters):  # noqa: B008
    """Until the stop rule ends the run."""
    counters.setdefault("heap", lambda step: 0)
    trace = trace_of({"step": []}, source=source, limits=limits, patience=10 * limits.budget)
    (process,), step = trace.processes, 0
    while True:
        values = {name: int(value_at(step)) for name, value_at in counters.items()}
        process.series[0].add({"step": step, "pass": 1, **values}, step * seconds_per_step)
        if stop := should_stop(trace, process):
            process.stop = stop
            return answer_to(trace)
        stride = min(next_stride(step), max(1, int(0.25 / seconds_per_step)))
        step = min(step + stride, limits.max_steps) if step < limits.max_steps else step + stride
