"""Runs a program once, and finds its peak."""

import dataclasses

from torchleak import nullcuda
from torchleak.environments.gpu_driver import may_have_cuda
from torchleak.measuring.devices import device_used, notes_on_device
from torchleak.measuring.failures import uncaught, why_it_failed
from torchleak.measuring.measurer import Measurer
from torchleak.measuring.peak_rule import PeakRule
from torchleak.measuring.request import Request
from torchleak.measuring.runner import Runner
from torchleak.peak.model import Capacity, Peak
from torchleak.protocol.messages import Environment
from torchleak.protocol.peak import FindPeak, Profile
from torchleak.support.errors import UsageError
from torchleak.support.progress import log
from torchleak.support.units import MIB, format_bytes

# A context grows with the GPU, as its memory does. Reports show 140 MiB on a T4, and 815 MiB on
# an A100 from before kernels were loaded lazily.
_CONTEXT_SHARE, _LARGEST_CONTEXT = 32, 512 * MIB
# Building a large model is set-up, and recording slows it.
_LEAST_TIMEOUT = 120.0


def capacity_on(device: str, capacity: int | None, context: int | None) -> Capacity:
    if device == "nullcuda":
        capacity = capacity or nullcuda.DEFAULT_CAPACITY
    if capacity is None or device in ("cpu", "mps"):
        if context:
            raise UsageError(
                "--context is set aside from a GPU's capacity; add --device nullcuda, or "
                "--device cuda with --capacity"
            )
        return Capacity(capacity)
    if context is None:
        context = min(_LARGEST_CONTEXT, capacity // _CONTEXT_SHARE) // (2 * MIB) * (2 * MIB)
    if capacity - context < 2 * MIB:
        raise UsageError(
            f"--context leaves nothing of the capacity of {format_bytes(capacity)}; lower it"
        )
    return Capacity(capacity, context)


def likely_device(request: Request) -> str:
    if request.device == "auto":
        return "cuda" if may_have_cuda() else "cpu"
    return request.device


def find_peak(
    request: Request,
    room: Capacity,
    measurer: Measurer,
    *,
    snapshot: bool = False,
    is_short_run: bool = False,
    preloads: tuple[str, ...] = (),
    device: str | None = None,
) -> Peak:
    """`device` is the one that the program is expected to use.

    Recording starts at the import of torch and differs by device, and the hooks for cpu would
    change a GPU's peak. So a program that uses another device is run again.
    """
    request = dataclasses.replace(
        request,
        capacity=room.usable if request.device == "nullcuda" else None,
        timeout=request.timeout or max(request.step_timeout, _LEAST_TIMEOUT),
    )
    device, tried, refusal = device or likely_device(request), set(), ""
    while True:
        rule = PeakRule(device, is_short_run=is_short_run)
        job = Runner(request, rule, repeats=request.target.step.source == "run")
        limit = room.usable if device == "cuda" else None
        measurer.run(FindPeak(device, limit, snapshot), job, preloads=preloads)
        tried.add(device)
        if (
            job.rule.steps_before_refusal
            and not job.rule.has_reported_since_refusal
            and not refusal
        ):
            log.info("The program is started again, to stop it before what it was refused")
            limits = dataclasses.replace(request.limits, max_steps=job.rule.steps_before_refusal)
            request, refusal = dataclasses.replace(request, limits=limits), job.refusal
            continue
        if (used := device_used(job)) in tried:
            refusal = job.refusal if job.rule.steps_before_refusal else refusal
            return _read(job, room, measurer.release, refusal)
        log.info(f"The program runs on {used}, so it is started again to record that")
        device = used


def _read(job: Runner[PeakRule], room: Capacity, release: str | None, refusal: str) -> Peak:
    """`refusal` is what ended the program after it had taken the steps that a peak needs."""
    request, raised = dataclasses.replace(job.request, device=job.rule.device), uncaught(job)
    if request.device in ("cpu", "mps"):
        room = Capacity(room.capacity)
    profiles = {
        pid: each for pid, each in job.rule.profiles.items() if each.peak.allocated or each.refusal
    }
    pid = max(profiles, key=lambda pid: _need(profiles[pid]), default=0)
    profile, progress = profiles.get(pid), job.rule.progress.get(pid)
    has_its_figure = job.rule.steps_before_refusal and job.rule.has_reported_since_refusal
    is_cut_short = job.killed_for not in (None, "drive") and not has_its_figure
    has_failed = raised or is_cut_short or (job.status and not job.is_stopping)
    failure = why_it_failed(job) if has_failed else None
    if profile is None and failure is None:
        failure = _why_nothing_was_seen(job)
    resource = raised.exhaustion.resource if raised and raised.exhaustion else None
    resource = "host" if job.killed_for == "memory" else resource
    fits: bool | None = None
    if resource == ("host" if request.device == "cpu" else "device"):
        fits = False
    elif profile and profile.refusal and request.device == "nullcuda":
        fits = False  # although the program caught it. On a GPU that may be cuDNN's own search.
    elif profile and not failure and request.device.endswith("cuda"):
        # Of several GPUs, one is limited only once it is in use.
        fits = not room.usable or profile.peak.allocated <= room.usable
    elif profile and not failure and room.usable:
        fits = (profile.reserved or profile.peak.allocated) <= room.usable
    environment = job.last(Environment)
    was_stopped = job.is_stopping and not job.has_script_ended and not raised
    notes = [f"The program was ended early: {refusal}."] if refusal and not failure else []
    return Peak(
        request,
        room,
        release or (environment.torch if environment else None),
        profile,
        tuple(profiles.values()),
        fits,
        failure,
        raised.traceback if raised else "",
        progress.source if progress else None,
        bool(was_stopped and progress and progress.trains and not progress.saw_validation),
        was_stopped,
        job.output,
        (*notes_on_device(job), *notes),
    )


def _need(profile: Profile) -> tuple[bool, int]:
    return profile.refusal is not None, profile.peak.allocated


def _why_nothing_was_seen(job: Runner[PeakRule]) -> str:
    if job.killed_for or not job.last(Environment):
        return why_it_failed(job)
    way_out = "" if job.rule.device == "cpu" else "; move the model there, or pass --device cpu"
    return f"the program put no tensor on {job.rule.device}{way_out}"
