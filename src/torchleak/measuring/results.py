"""Completes a job's trace, and turns any trace into a record."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime, timezone
from typing import Any

from torchleak.answer.fields import answer, details
from torchleak.measuring.devices import device_used, notes_on_device
from torchleak.measuring.failures import exited_on_nullcudas_limit, uncaught, why_it_failed
from torchleak.measuring.output import Output
from torchleak.measuring.request import Request
from torchleak.measuring.runner import Runner
from torchleak.measuring.verdict_rule import VerdictRule
from torchleak.nullcuda import DEFAULT_CAPACITY
from torchleak.protocol.messages import Environment, Remarks, Segment, Stopped
from torchleak.records.machine import operating_system
from torchleak.records.model import FORMAT, Record
from torchleak.support.units import format_bytes
from torchleak.trace.counters import Samples
from torchleak.trace.model import Ending, Exhaustion, Trace
from torchleak.trace.outcomes import METHOD
from torchleak.trace.steps import Identity, StepKind
from torchleak.verdict.model import Verdict
from torchleak.verdict.stages import current_stage


@dataclass(frozen=True)
class Subject:
    """Whose steps a verdict is about."""

    step_kind: StepKind
    process: Identity


@dataclass(frozen=True)
class Result:
    """A record, and what is shown with it but not stored."""

    record: Record
    samples: Samples = field(default_factory=dict)
    output: Output = field(default_factory=Output)
    traceback: str = ""
    segments: list[Segment] = field(default_factory=list)
    reused: bool = False
    subject: Subject | None = None
    trace: Trace | None = None

    @property
    def ran_out_of(self) -> str | None:
        exhaustion = self.trace and self.trace.ending.exhaustion
        return exhaustion.resource if exhaustion else None


def identity(request: Request, release: str | None, **overrides: str | None) -> dict[str, Any]:
    """The fields that every entry for this request has."""
    now = datetime.now(timezone.utc).isoformat(timespec="milliseconds")
    return {
        "format": FORMAT,
        "method": METHOD,
        "scenario": request.target.name,
        "variant": request.variant,
        "size": request.chosen_size,
        "device": "cpu" if request.device == "auto" else request.device,
        "torch": release,
        "workload": request.target.version,
        "settings": request.settings(**overrides),
        "os": operating_system(),
        "date": now.replace("+00:00", "Z"),
    }


def unsupported(request: Request, release: str | None, reason: str) -> Result:
    """For a request that never reached an interpreter."""
    trace = VerdictRule(request).trace
    trace.header, trace.ending = identity(request, release), Ending("unsupported", reason)
    return Result(Record(**trace.header, verdict="unsupported", reason=reason), trace=trace)


def record_of(trace: Trace, verdict: Verdict) -> Record:
    process = verdict.process
    return Record(
        **trace.header | vars(answer(trace, verdict)),
        peak_host_bytes=process.peak_host_bytes if process else None,
        peak_device_bytes=process.peak_device_bytes if process else None,
        details=details(trace, verdict),
    )


def complete_trace(
    job: Runner[VerdictRule], header: dict[str, Any], extras: Mapping[str, str]
) -> None:
    """Adds how the job ended, and all else that its record will say and no reading shows."""
    trace, request, target = job.rule.trace, job.request, job.request.target
    trace.ending = _ending(job)
    trace.header = {**header, "device": device_used(job, [each.pid for each in trace.processes])}
    if target.role_on(request.device) == "control":
        homes = " and ".join(d for d, role in target.devices.items() if role == "home")
        trace.notes.append(f"On {request.device} this is a control: the report is about {homes}.")
    trace.notes += target.notes
    if about_device := notes_on_device(job):
        trace.details["device_notes"] = about_device
        trace.notes += about_device
    if extras:
        trace.details["packages"] = dict(extras)
        trace.notes.append(f"Installed beside torch: {', '.join(map(' '.join, extras.items()))}.")
    if (raised := uncaught(job)) and raised.lack == "api":
        trace.details["lacks_api"] = True
    if not trace.processes and (remarks := job.last(Remarks)):
        trace.notes += remarks.notes
        trace.details |= {name: value for name, value in remarks.details.items() if value}
    if (stopped := job.last(Stopped)) and stopped.follow_up_fits is not None:
        trace.details["follow_up"] = "fits" if stopped.follow_up_fits else "out of memory"
        fate = "fitted" if stopped.follow_up_fits else "ran out of memory"
        if request.device == "nullcuda":
            fate += f" on a device of {format_bytes(request.capacity or DEFAULT_CAPACITY)}"
        trace.notes.append(f"The follow-up allocation {fate}.")


def _ending(job: Runner[VerdictRule]) -> Ending:
    raised, stopped, cap = uncaught(job), job.last(Stopped), job.request.cap
    if job.killed_for == "memory":
        how = "all but filled the machine's memory, and was stopped"
        how = f"reached the memory cap of {format_bytes(cap)} (--memory-cap)" if cap else how
        return Ending("failed", how, Exhaustion("host", how))
    if raised:
        return raised.ending
    if limit := exited_on_nullcudas_limit(job):
        return Ending("unsupported", limit)
    if stopped and stopped.cannot_repeat:
        cause = "the script has no loop and cannot run twice in one process"
        return Ending("stalled", f"{cause} ({stopped.cannot_repeat}); put its work in a loop")
    has_torch = job.last(Environment) is not None
    ran_to_its_end = job.has_script_ended or job.request.target.kind == "command"
    has_finished = job.is_stopping or (job.status == 0 and ran_to_its_end)
    if has_torch and has_finished and not job.killed_for:
        return Ending("well")
    stages = (current_stage(job.rule.trace, process) for process in job.rule.trace.processes)
    reason = why_it_failed(job, max((stage.lead.steps for stage in stages if stage), default=0))
    if not job.killed_for or (job.killed_for == "time" and job.activity == "idle"):
        return Ending("failed", reason)
    is_cut_short = job.drive_status or job.refusal or not has_torch
    if is_cut_short:
        return Ending("cut_short", reason)
    return Ending("busy" if job.activity == "busy" else "stalled", reason)
