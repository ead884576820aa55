"""Why a job gave no result, in one sentence with the way out."""

import signal

from torchleak.answer.reasons import LET_IT_READ_PYTHONPATH, NAME_A_STEP
from torchleak.measuring.runner import AnyRunner
from torchleak.probe.nullcuda import limits
from torchleak.protocol.messages import Environment, Hello, Raised
from torchleak.support.estimate import Unmeasured

_LAST_CHARACTERS = 2000


def uncaught(job: AnyRunner) -> Raised | None:
    """The exception that ended the job. Of several ranks, the first to fail took the rest down."""
    raised = job.all(Raised)
    if job.refusal:  # from then on it has only passed our own error on
        raised = [m for _, m in job.messages[: job.heard_before_refusal] if isinstance(m, Raised)]
    if job.is_stopping and job.killed_for is None and job.request.target.kind == "command":
        raised = [each for each in raised if type(each) is not Raised]
    elif job.status == 0 and not job.is_stopping:
        raised = []
    return next((each for each in raised if each.exhaustion), raised[0] if raised else None)


def has_failed(job: AnyRunner) -> bool:
    return bool(job.killed_for or uncaught(job) or (job.status and not job.is_stopping))


def failure_of(job: AnyRunner) -> Unmeasured:
    raised = uncaught(job)
    lack = raised.lack if raised else "device" if exited_on_nullcudas_limit(job) else None
    return Unmeasured("unsupported" if lack else "error", why_it_failed(job), lack)


def why_it_failed(job: AnyRunner, steps: int | None = None) -> str:
    """`steps` is how far it got, where that is known."""
    if raised := uncaught(job):
        return raised.reason
    if reason := exited_on_nullcudas_limit(job):
        return reason
    when = "" if steps is None else f" after step {steps:,}" if steps else " before its first step"
    is_command = job.request.target.kind == "command"
    subject = "the command" if is_command else "the workload"
    if job.killed_for == "refusal":
        return f"{subject} was ended{when}: {job.refusal}"
    if job.killed_for == "memory" and job.request.cap is None:
        return f"{subject} was stopped{when}, as the machine's memory was about to run out"
    if job.killed_for == "memory":
        return f"{subject} reached the memory cap{when}; raise --memory-cap"
    if job.killed_for:
        return _why_it_stood_still(job, subject, when)
    status = job.status or 0
    if status < 0:
        name = signal.Signals(-status).name if -status in set(signal.Signals) else str(-status)
        return f"{subject} crashed{when}, with signal {name}"
    last_words = job.output.text().strip().rpartition("\n")[2][:300]
    last_words = f": {last_words}" if last_words and status else ""
    if is_command and not job.last(Hello):
        return (
            f"the command exited with code {status} and started no Python that reads PYTHONPATH"
            f"{last_words}; {LET_IT_READ_PYTHONPATH}"
        )
    if not job.last(Environment):
        if is_command and not status:
            return "the command ended and never imported torch; give the one that runs your model"
        return f"{subject} exited with code {status} before torch was imported{last_words}"
    if is_command:
        return f"the command exited with code {status}{when}{last_words}"
    return f"the workload ended its own process{when}, with exit code {status}"


def exited_on_nullcudas_limit(job: AnyRunner) -> str | None:
    """Native code may print CUDA's error and exit, with no exception to be seen."""
    has_exited = job.request.device == "nullcuda" and job.status and not job.killed_for
    function = limits.named_in(job.output.text()[-_LAST_CHARACTERS:]) if has_exited else None
    return limits.lacks(function) if function else None


def _why_it_stood_still(job: AnyRunner, subject: str, when: str) -> str:
    limit = f"{job.request.step_timeout:g} s"
    if job.killed_for == "drive":
        complaint = f" ({job.drive_complaint})" if job.drive_complaint else ""
        return (
            f"the --drive command exited with code {job.drive_status}{complaint}{when}; it must "
            "keep sending requests that reach the model"
        )
    if job.request.target.kind == "command" and not job.last(Hello):
        return f"the command started no Python that reads PYTHONPATH within {limit}"
    if job.request.target.kind == "command" and not job.last(Environment):
        return f"the command never imported torch within {limit}; if it is slow, raise --timeout"
    if job.activity == "listening":
        return f"{subject} waited for requests{when}; send it some, or name a sender with --drive"
    if job.activity == "busy":
        return (
            f"{subject} was busy for {limit}{when} with no step; raise --timeout, or {NAME_A_STEP}"
        )
    return (
        f"{subject} hung{when}: no step finished within the time limit of {limit}; if it is only "
        "slow, raise --timeout"
    )
