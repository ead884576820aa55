"""Turns what a job's processes sent, or the way that they died, into a record."""

import dataclasses
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime, timezone
from typing import Any

from torchleak.measuring.device_use import device_used, notes_on_device
from torchleak.measuring.failures import NAME_A_STEP, uncaught, was_killed, why_it_failed
from torchleak.measuring.outlook import outlook, unseen
from torchleak.measuring.output import Output
from torchleak.measuring.request import Request
from torchleak.measuring.verdict_supervisor import VerdictSupervisor
from torchleak.nullcuda import DEFAULT_CAPACITY
from torchleak.protocol.jobs import Identity
from torchleak.protocol.messages import (
    Environment,
    Hello,
    Peaks,
    Remarks,
    Segment,
    Segments,
    Stopped,
)
from torchleak.records.machine import operating_system
from torchleak.records.model import FORMAT, Record
from torchleak.support.units import format_bytes
from torchleak.verdict.curve import curve
from torchleak.verdict.holes import Holes, hole_rate, with_holes
from torchleak.verdict.judge import METHOD, MIN_STEPS, Exhaustion, Finding, Samples, gravity, judge
from torchleak.verdict.outside import account_for, killed_while_growing, resident_rate
from torchleak.verdict.process import Judgement
from torchleak.verdict.series import SOURCES, Clock, describe_step
from torchleak.verdict.tolerance import held_to_min_steps, tolerated


@dataclass(frozen=True)
class Subject:
    """Whose steps a verdict is about."""

    clock: Clock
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
    ran_out_of: str | None = None
    subject: Subject | None = None


def identity(request: Request, release: str | None, **overrides: str | None) -> dict[str, Any]:
    """The fields that every entry for this request has."""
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
        "date": datetime.now(timezone.utc)
        .isoformat(timespec="milliseconds")
        .replace("+00:00", "Z"),
    }


def unsupported(request: Request, release: str | None, reason: str) -> Result:
    return Result(Record(**identity(request, release), verdict="unsupported", reason=reason))


def read_result(
    job: VerdictSupervisor,
    fields: dict[str, Any],
    extras: Mapping[str, str] | None = None,
    holes: Holes | None = None,
) -> Result:
    request, raised = job.request, uncaught(job)
    exhaustion = raised.exhaustion if raised else None
    if job.killed_for == "memory":
        exhaustion = Exhaustion("host", _how_it_was_capped(request.cap))
    judged = _judge_processes(job, exhaustion, holes)
    pid = max(judged, key=lambda pid: _importance(judged[pid]), default=None)
    chosen = judged[pid] if pid else None
    samples = chosen.samples if chosen else {}
    finding = _finding(job, chosen, exhaustion)
    if chosen and finding.verdict == "error" and was_killed(job):
        finding = killed_while_growing(samples) or finding

    remarks = job.last(Remarks, pid) or Remarks(())
    details: dict[str, Any] = {name: value for name, value in remarks.details.items() if value}
    notes = [*_notes_on_request(request)]
    if job.killed_for == "refusal" and finding.verdict != "error":
        notes.append(f"The program was ended early: {job.refusal}.")
    if about_device := notes_on_device(job):
        details["device_notes"] = about_device
        notes += about_device
    if extras:
        details["packages"] = dict(extras)
        notes.append(f"Installed beside torch: {', '.join(map(' '.join, extras.items()))}.")
    if raised and raised.lack == "api":
        details["lacks_api"] = True
    if request.target.kind != "scenario":
        details["processes"] = [_describe_process(job, *pair) for pair in judged.items()]
        details["step_source"] = chosen and chosen.clock.source
        if chosen and chosen.clock.loop:
            details["loop_line"] = chosen.clock.loop.line
        notes += _notes_on_program(job, pid, chosen) if pid and chosen else []
    notes += [*(chosen.notes if chosen else ()), *remarks.notes]
    if (stopped := job.last(Stopped)) and stopped.follow_up_fits is not None:
        details["follow_up"] = "fits" if stopped.follow_up_fits else "out of memory"
        fate = "fitted" if stopped.follow_up_fits else "ran out of memory"
        if request.device == "nullcuda":
            fate += f" on a device of {format_bytes(request.capacity or DEFAULT_CAPACITY)}"
        notes.append(f"The follow-up allocation {fate}.")

    peaks = job.last(Peaks, pid)
    if pid and chosen and finding.verdict == "leak":
        details.update(outlook(finding, job.processes[pid].series[chosen.clock], peaks))
    elif finding.verdict in ("clean", "bounded") and not request.target.catalogued:
        notes.append(unseen(finding))
    record = Record(
        **{**fields, "device": device_used(job, judged)},
        **dataclasses.asdict(finding),
        resident_bytes_per_step=resident_rate(finding, holes.samples if holes else samples),
        peak_host_bytes=peaks.host if peaks else None,
        peak_device_bytes=peaks.device if peaks else None,
        curve=curve(holes.samples if holes and finding.counter == "resident" else samples, finding),
        notes=notes,
        details=details,
    )
    hello = job.last(Hello, pid)
    return Result(
        record,
        samples,
        job.output,
        raised.traceback if raised else "",
        (job.last(Segments, pid) or Segments([])).segments,
        ran_out_of=exhaustion.resource if exhaustion else None,
        subject=Subject(
            chosen.clock if chosen else Clock("run"),
            job.identities.get(pid or 0, Identity()),
        )
        if hello
        else None,
    )


def _how_it_was_capped(cap: int | None) -> str:
    if cap is None:
        return "all but filled the machine's memory, and was stopped"
    return f"reached the memory cap of {format_bytes(cap)} (--memory-cap)"


def _judge_processes(
    job: VerdictSupervisor, ran_out: Exhaustion | None, holes: Holes | None
) -> dict[int, Judgement]:
    judged = {}
    for pid, process in job.processes.items():
        if judgement := process.judge(job.stops.get(pid, "ended"), ran_out):
            judgement = _as_the_user_sees_it(job, pid, judgement, holes)
            steps = max(series.steps for series in process.series.values())
            finding = held_to_min_steps(judgement.finding, steps, job.request.limits.min_steps)
            finding = finding if ran_out else tolerated(finding, job.request.tolerate)
            judged[pid] = dataclasses.replace(judgement, finding=finding)
    # Beside processes that run a model, one that only loads data or waits is no part of the work.
    if any(j.clock.source != "loop" and j.finding.steps >= MIN_STEPS for j in judged.values()):
        judged = {pid: j for pid, j in judged.items() if not job.processes[pid].only_prepares()}
    return dict(sorted(judged.items(), key=lambda pair: job.identities[pair[0]].rank or 0))


def _as_the_user_sees_it(
    job: VerdictSupervisor, pid: int, judgement: Judgement, holes: Holes | None
) -> Judgement:
    series = job.processes[pid].series
    # A step that is refused its memory may never end, so another clock has the last count.
    refusals = max(each.samples.get("refusals", [0])[-1] for each in series.values())
    finding, notes = account_for(judgement.finding, series[judgement.clock].samples, refusals)
    if holes and (holes.clock, holes.process) == (judgement.clock, job.identities[pid]):
        finding = with_holes(finding, holes.samples)
        beside = (
            f"Holes in malloc's heap also take {format_bytes(hole_rate(holes.samples))} a step."
        )
        notes = [holes.remedy] if finding.counter == "resident" else [*notes, beside, holes.remedy]
    return dataclasses.replace(judgement, finding=finding).noting(*notes)


def _importance(judgement: Judgement) -> tuple[bool, int, int, int]:
    finding = judgement.finding
    source = -SOURCES.index(judgement.clock.source)
    return finding.steps >= MIN_STEPS, gravity(finding.verdict), finding.bytes_per_step or 0, source


def _finding(
    job: VerdictSupervisor, chosen: Judgement | None, ran_out: Exhaustion | None
) -> Finding:
    raised, stopped = uncaught(job), job.last(Stopped)
    steps = chosen.finding.steps if chosen else 0
    if ran_out:
        return chosen.finding if chosen else judge({}, "exhausted", ran_out)
    if raised:
        return Finding("unsupported" if raised.lack else "error", raised.reason, steps)
    if stopped and stopped.cannot_repeat:
        reason = "the script has no loop and cannot run twice in one process"
        return Finding(
            "inconclusive", f"{reason} ({stopped.cannot_repeat}); put its work in a loop"
        )
    if job.killed_for == "time" and job.activity == "idle":
        return Finding("error", why_it_failed(job, steps), steps)
    if job.killed_for:
        if chosen and steps >= MIN_STEPS:
            return chosen.finding
        failed = job.drive_status or job.refusal or not job.last(Environment)
        return Finding("error" if failed else "inconclusive", why_it_failed(job, steps), steps)
    ended_well = job.is_stopping or (job.status == 0 and job.request.target.kind == "command")
    if not ended_well and job.request.target.kind == "script":
        ended_well = job.status == 0 and job.has_script_ended
    if not ended_well or not job.last(Environment):
        return Finding("error", why_it_failed(job, steps), steps)
    if chosen:
        return chosen.finding
    if job.request.target.step.source:
        return Finding("inconclusive", "no step was found: what --step or --loop names never ran")
    return Finding(
        "inconclusive",
        "no step was found: the program ended before it had trained, called a model, loaded "
        f"batches or looped {MIN_STEPS} times; let it run longer, or {NAME_A_STEP}",
    )


def _role(job: VerdictSupervisor, pid: int) -> str:
    if job.identities[pid].rank is not None:
        return "rank"
    hello, pythons = job.last(Hello, pid), {each.pid for each in job.all(Hello)}
    return "worker" if hello and hello.parent in pythons else "main"


def _describe_process(job: VerdictSupervisor, pid: int, judged: Judgement) -> dict[str, Any]:
    finding = judged.finding
    return {
        "role": _role(job, pid),
        "rank": job.identities[pid].rank,
        "pid": pid,
        "device": device_used(job, [pid]),
        "verdict": finding.verdict,
        "bytes_per_step": finding.bytes_per_step,
        "counter": finding.counter,
        "steps": finding.steps,
        "step_source": judged.clock.source,
    }


def _notes_on_request(request: Request) -> list[str]:
    notes, target = list(request.target.notes), request.target
    if target.role_on(request.device) == "control":
        homes = " and ".join(d for d, role in target.devices.items() if role == "home")
        notes.insert(0, f"On {request.device} this is a control: the report is about {homes}.")
    return notes


def _notes_on_program(job: VerdictSupervisor, pid: int, chosen: Judgement) -> list[str]:
    notes = [f"A step is {describe_step(chosen.clock)}; --step or --loop names another."]
    lead = job.processes[pid].lead()
    loop = lead.clock.outermost if lead and pid in job.stops else None
    if loop and loop.before_loop:
        place = f"{os.path.basename(loop.file)}:{loop.line}"
        notes.append(f"Not reached: the loops after the one at {place}; --loop LINE waits for one.")
    elif loop and loop.has_sequel and chosen.clock.source == "loop":
        notes.append(f"Not reached: the code after the loop on line {loop.line}; see --step.")
    return notes
