"""A verdict as the fields of `check --json`."""

from dataclasses import dataclass, field
from typing import Any

from torchleak.answer.by_the_clock import as_told, is_by_the_clock
from torchleak.answer.curve import curve, shown_samples
from torchleak.answer.notes import notes_on
from torchleak.answer.reasons import main_allowance, reason
from torchleak.trace.counters import BYTE_COUNTERS
from torchleak.trace.model import Trace
from torchleak.trace.outcomes import CONCLUSIVE, Outcome
from torchleak.trace.steps import TICKS_PER_SECOND
from torchleak.verdict.model import Verdict
from torchleak.verdict.outlook import Deadline, find_deadline, host_rate, steps_per_second
from torchleak.verdict.thresholds import MIN_STEPS
from torchleak.verdict.trend import late_rate


@dataclass(frozen=True)
class Answer:
    verdict: Outcome
    reason: str
    steps: int = 0
    bytes_per_step: int | None = None
    counter: str | None = None
    detection_limit_bytes: int | None = None
    stranded_bytes: int | None = None
    plateau_bytes: int | None = None
    growth: dict[str, float] = field(default_factory=dict)
    """Per step, for every counter that still grows."""
    device: str = "cpu"
    curve: list[tuple[float, int]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    resident_bytes_per_step: int | None = None


def answer(trace: Trace, judged: Verdict) -> Answer:
    verdict = as_told(judged)
    counter, rate = _headline(verdict)
    first = verdict.faults[0] if verdict.faults else None
    unseen = None if verdict.failure else verdict.detection_limit
    if first and first.bytes_per_step and first.detection_limit:
        unseen = first.detection_limit
    plateau = verdict.plateau if verdict.outcome == "bounded" else None
    tolerated = {a.counter: a.rate for a in verdict.allowances if a.otherwise == "leak"}
    return Answer(
        verdict.outcome,
        reason(trace, judged),
        verdict.steps,
        rate,
        counter,
        None if unseen is None else round(unseen),
        first.size if first and first.kind == "fragmentation" else verdict.stranded,
        round(plateau.size)
        if plateau and (plateau.cache_rate or counter in BYTE_COUNTERS)
        else None,
        {name: round(each, 3) for name, each in (tolerated | verdict.growth).items()},
        trace.header.get("device", "cpu"),
        curve(verdict, counter),
        [*trace.notes, *notes_on(trace, judged, counter)],
        _resident_rate(verdict),
    )


def _headline(verdict: Verdict) -> tuple[str | None, int | None]:
    """The counter that the answer names, and its bytes a step."""
    if verdict.faults:
        return verdict.faults[0].counter, verdict.faults[0].bytes_per_step
    if verdict.outcome not in CONCLUSIVE:
        return None if verdict.failure else verdict.doubts[0].counter, None
    if verdict.plateau:
        return verdict.plateau.counter, 0
    main = main_allowance(verdict)
    return (main.counter, round(main.rate)) if main and main.cause == "tolerated" else (None, 0)


def _resident_rate(verdict: Verdict) -> int | None:
    """Growth per step as `top` would show it, for the process and its workers."""
    if verdict.evidence == "holes":
        return verdict.faults[0].bytes_per_step
    samples = shown_samples(verdict)
    resident = samples.get("rss") or samples.get("resident", ())
    if len(resident) <= MIN_STEPS:
        return None
    ticks = TICKS_PER_SECOND if is_by_the_clock(verdict) else 1
    return round(ticks * late_rate(samples["step"], resident) + verdict.growth.get("children", 0))


def findings(verdict: Verdict) -> dict[str, list[dict[str, Any]]]:
    """Every fault, and everything that was subtracted."""
    own = verdict.series and verdict.series.step_kind
    faults = [
        {"verdict": fault.kind, "counter": fault.counter, "bytes_per_step": fault.bytes_per_step}
        | ({"step_source": fault.step_kind.source} if own and fault.step_kind != own else {})
        for fault in verdict.faults
    ]
    allowances = [
        {"cause": each.cause, "counter": each.counter, "bytes_per_step": round(each.rate)}
        for each in verdict.allowances
        if each.is_notable and not verdict.failure
    ]
    return {"faults": faults, "allowances": allowances}


def details(trace: Trace, verdict: Verdict) -> dict[str, Any]:
    """The keys that only some answers have."""
    own = verdict.process.details if verdict.process else {}
    found = {name: value for name, value in (findings(as_told(verdict)) | own).items() if value}
    found |= trace.details
    step_kind = verdict.series and verdict.series.step_kind
    is_watched = trace.policy.observer == "watch"
    if not (step_kind and step_kind.source == "scenario"):
        found["processes"] = [describe_process(trace, verdict, each) for each in verdict.processes]
        found["step_source"] = step_kind and step_kind.source
    if step_kind and step_kind.loop:
        found["loop_line"] = step_kind.loop.line
    if is_watched:
        deadlines = filter(None, (deadline_of(trace, verdict, each) for each in verdict.processes))
        first = min(deadlines, key=lambda each: each.seconds, default=None)
        found["seconds_left"] = first and round(first.seconds)
        found["fills"] = first and first.room.place
        if is_by_the_clock(verdict):
            rate = found["bytes_per_second"] = _headline(as_told(verdict))[1]
            found |= {"bytes_per_hour": rate * 3600} if rate else {}
    elif verdict.outcome == "leak" and verdict.series:
        fault = verdict.faults[0]
        unit = "bytes" if fault.counter in BYTE_COUNTERS else "count"
        found[f"{unit}_per_hour"] = round(fault.rate * 3600 * steps_per_second(verdict.series))
        if fault.counter == "descriptors" and trace.most_descriptors > 0:
            found["steps_until_full"] = round(trace.most_descriptors / fault.rate)
        elif unit == "bytes" and (deadline := find_deadline(trace, verdict)):
            found |= {"steps_until_full": round(deadline.steps), "fills": deadline.room.place}
    return found


def describe_process(trace: Trace, job: Verdict, own: Verdict) -> dict[str, Any]:
    assert own.process and own.series
    told = as_told(own)
    counter, rate = _headline(told)
    fields: dict[str, Any] = {
        "role": own.process.role,
        "rank": own.process.identity.rank,
        "pid": own.process.pid,
        "device": own.process.device,
        "verdict": job.failure if job.failure and own.process is job.process else own.outcome,
        "bytes_per_step": rate,
        "counter": counter,
        "steps": told.steps,
        "step_source": own.series.step_kind.source,
    }
    if trace.policy.observer == "watch":
        deadline = deadline_of(trace, job, own)
        fields["seconds_left"] = deadline and round(deadline.seconds)
    if is_by_the_clock(own):
        fields["bytes_per_second"] = rate
    return fields


def deadline_of(trace: Trace, job: Verdict, own: Verdict) -> Deadline | None:
    """For one process of a running job, whose other processes fill the same host."""
    now = max(process.latest.times[-1] for process in trace.processes)

    def grows_on(verdict: Verdict) -> bool:
        times = verdict.series.times if verdict.series and verdict.growth else None
        return bool(times and now - times[-1] < (times[-1] - times[0]) / 2)

    if trace.ending.how not in ("running", "left") or not grows_on(own):
        return None
    others = (each for each in job.processes if each is not own and grows_on(each))
    taken = sum(host_rate(each) * steps_per_second(each.series) for each in others if each.series)
    return find_deadline(trace, own, taken)
