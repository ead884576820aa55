"""Runs a program once, and finds its peak."""

import dataclasses
import re
from collections.abc import Iterator

from torchleak import nullcuda
from torchleak.environments.gpu_driver import may_have_cuda
from torchleak.measuring.devices import device_used, gpus_simulated, notes_on_device
from torchleak.measuring.failures import uncaught, why_it_failed
from torchleak.measuring.measurer import Measurer
from torchleak.measuring.peak_rule import LEAST_STEPS, PeakRule
from torchleak.measuring.request import Request
from torchleak.measuring.runner import Runner
from torchleak.peak.certainty import (
    fills_up,
    gaps_in_data,
    later_loader,
    may_fragment,
    unseen_ranks,
)
from torchleak.peak.model import Capacity, Peak
from torchleak.protocol.jobs import Step
from torchleak.protocol.messages import Environment
from torchleak.protocol.peak import FindPeak, Profile
from torchleak.support.errors import UsageError
from torchleak.support.progress import log
from torchleak.support.units import MIB, format_bytes

# A context grows with the GPU, as its memory does. Reports show 140 MiB on a T4, and 815 MiB on
# an A100 from before kernels were loaded lazily.
_CONTEXT_SHARE, _LARGEST_CONTEXT = 32, 512 * MIB
# So do the buffers of each NCCL communicator. Reports show 688 MB on an A100 (NVIDIA/nccl#964).
_COMMUNICATOR_SHARE, _LARGEST_COMMUNICATOR = 64, 1024 * MIB
# Building a large model is set-up, and recording slows it.
_LEAST_TIMEOUT = 120.0
# On cpu, less than this beside the tensors is malloc's slack and torch's own late imports.
_LEAST_BESIDE_TENSORS = 128 * MIB
_WANTS_GPUS = re.compile(r"gpus|devices|device_count|world.size", re.IGNORECASE)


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
    per_communicator = 0
    if context is None:
        if device == "nullcuda":
            per_communicator = min(_LARGEST_COMMUNICATOR, capacity // _COMMUNICATOR_SHARE)
        context = min(_LARGEST_CONTEXT, capacity // _CONTEXT_SHARE) // (2 * MIB) * (2 * MIB)
    if capacity - context < 2 * MIB:
        raise UsageError(
            f"--context leaves nothing of the capacity of {format_bytes(capacity)}; lower it"
        )
    return Capacity(capacity, context, per_communicator)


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
    has_room_enough: bool = False,
) -> Peak:
    """`device` is the one that the program is expected to use.

    Recording starts at the import of torch and differs by device, and the hooks for cpu would
    change a GPU's peak. So a program that uses another device is run again.
    """
    room = dataclasses.replace(room, nccl=0)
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
        task = FindPeak(
            device,
            limit,
            snapshot,
            budget=None if is_short_run else request.limits.budget,
            has_room_enough=has_room_enough,
            communicator_bytes=room.per_communicator,
        )
        measurer.run(task, job, preloads=preloads)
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


def with_need(peak: Peak, measurer: Measurer, preloads: tuple[str, ...] = ()) -> Peak:
    """Runs a program that nullcuda had no room for once more, to see what it needs."""
    refusal = peak.profile and peak.profile.refusal
    if not (peak.profile and refusal and peak.request.device == "nullcuda"):
        return peak
    log.info("The program does not fit, so it is started again with room enough")
    limits = peak.request.limits
    # What has grown until it failed must get as far again.
    steps = max(limits.min_steps, peak.profile.steps + LEAST_STEPS)
    request = dataclasses.replace(peak.request, limits=dataclasses.replace(limits, min_steps=steps))
    roomy = find_peak(request, peak.room, measurer, preloads=preloads, has_room_enough=True)
    if roomy.profile is None or roomy.profile.refusal:
        return peak
    if roomy.profile.peak.allocated < refusal.moment.allocated + refusal.requested:
        gap = "with room enough it did not come to the request that had failed"
        roomy = dataclasses.replace(roomy, unsure=(*roomy.unsure, gap))
    return dataclasses.replace(peak, with_room=roomy)


def _read(job: Runner[PeakRule], room: Capacity, release: str | None, refusal: str) -> Peak:
    """`refusal` is what ended the program after it had taken the steps that a peak needs."""
    request, raised = dataclasses.replace(job.request, device=job.rule.device), uncaught(job)
    if request.device in ("cpu", "mps"):
        room = Capacity(room.capacity)
    profiles = {
        pid: _with_all_of_the_host(each) if request.device == "cpu" else each
        for pid, each in job.rule.profiles.items()
        if each.peak.allocated or each.refusal or each.pinned_bytes
    }
    pid = max(profiles, key=lambda pid: _need(profiles[pid]), default=0)
    profile, progress = profiles.get(pid), job.rule.progress.get(pid)
    has_its_figure = job.rule.steps_before_refusal and job.rule.has_reported_since_refusal
    is_cut_short = job.killed_for not in (None, "drive") and not has_its_figure
    has_failed = raised or is_cut_short or (job.status and not job.is_stopping)
    failure = why_it_failed(job) if has_failed else None
    if profile is None:
        failure = _why_nothing_was_seen(job, failure)
    environment = job.last(Environment)
    was_stopped = job.is_stopping and not job.has_script_ended and not raised
    notes = [f"The program was ended early: {refusal}."] if refusal and not failure else []
    peak = Peak(
        request,
        dataclasses.replace(room, nccl=profile.nccl_bytes if profile else 0),
        release or (environment.torch if environment else None),
        profile,
        tuple(profiles.values()),
        None,
        failure,
        raised.traceback if raised else "",
        progress.source if progress else None,
        bool(was_stopped and progress and progress.trains and not progress.saw_validation),
        was_stopped,
        job.output,
        (*notes_on_device(job), *notes),
        gpus_simulated(job),
        _host_peak(job, profiles),
    )
    unsure = () if failure else tuple(dict.fromkeys(_reasons_to_be_unsure(job, peak, profiles)))
    tight = () if failure else tuple(dict.fromkeys(_reasons_to_want_more_room(peak)))
    fits = _fits(job, peak)
    return dataclasses.replace(
        peak,
        fits=None if fits and (unsure or tight) else fits,
        unsure=(*unsure, *tight),
        is_tight=bool(fits and tight and not unsure),
    )


def _fits(job: Runner[PeakRule], peak: Peak) -> bool | None:
    """As far as the run went."""
    device, profile, usable, raised = job.rule.device, peak.profile, peak.room.usable, uncaught(job)
    resource = raised.exhaustion.resource if raised and raised.exhaustion else None
    if job.killed_for == "memory":
        # A cap of the user's that is below the capacity says nothing about that.
        is_capped = job.request.cap is not None and job.request.cap < (usable or 0)
        resource = None if is_capped else "host"
    # mps shares the host's memory, and refuses only far beyond the point at which a run is ended.
    if resource in {"cpu": ("host",), "mps": ("host", "device")}.get(device, ("device",)):
        return False
    if profile and profile.refusal and device == "nullcuda":
        return False  # although the program caught it. On a GPU that may be cuDNN's own search.
    if profile is None or peak.failure or not (usable or device == "cuda"):
        return None
    if device.endswith("cuda"):  # of several GPUs, one is limited only once it is in use
        return not usable or profile.peak.allocated <= usable
    return (peak.least_needed or 0) <= (usable or 0)


def _reasons_to_be_unsure(
    job: Runner[PeakRule], peak: Peak, profiles: dict[int, Profile]
) -> Iterator[str]:
    for pid, profile in profiles.items():
        running = job.rule.progress[pid].running if pid in job.rule.progress else ()
        yield from gaps_in_data(profile, running, was_stopped=peak.was_stopped)
        is_found = job.request.target.step == Step() and pid in job.rule.progress
        if peak.was_stopped and is_found and job.rule.progress[pid].awaits_optimizer:
            yield "its optimizer had not taken a step yet; a longer --budget would wait for one"
        room = peak.room.usable or profile.device_size
        if room is None:
            continue
        spare = room - profile.peak.allocated
        if peak.was_stopped and peak.step_source not in ("run", "scenario"):
            yield from fills_up(profile, running, spare)
            yield from later_loader(profile, running, spare)
    ranks = {each.process.rank for each in profiles.values()}
    for rank in sorted(job.rule.unfinished_ranks - ranks) if peak.was_stopped else ():
        yield f"rank {rank} was still setting up when the others were done; raise --timeout"
    if len(ranks) > 1:
        yield from unseen_ranks(profiles.values(), job.rule.unplayed_ranks)


def _reasons_to_want_more_room(peak: Peak) -> Iterator[str]:
    if peak.was_stopped and peak.step_source not in ("run", "scenario"):
        for profile in peak.processes:
            room = peak.room.usable or profile.device_size
            if room and profile.peak.allocated <= room and not profile.refusal:
                yield from may_fragment(profile, room)


def _with_all_of_the_host(profile: Profile) -> Profile:
    """Arrays, Python's objects and workers count in the peak on cpu."""
    risen = profile.host_peak - profile.host_at_import
    if risen - profile.peak.allocated < _LEAST_BESIDE_TENSORS:
        return profile
    return dataclasses.replace(profile, peak=dataclasses.replace(profile.peak, allocated=risen))


def _host_peak(job: Runner[PeakRule], profiles: dict[int, Profile]) -> int | None:
    """Pages that were allocated and never touched here count too: a real run would fill them."""

    def of(profile: Profile) -> int:
        allocated = profile.peak.allocated if job.rule.device == "cpu" else profile.pinned_bytes
        return max(profile.host_peak, profile.host_at_import + (allocated or 0))

    if job.rule.device != "cpu":
        return max(map(of, profiles.values()), default=None)
    # A process that took no steps is a worker, which its parent has counted.
    stepping = [each for pid, each in profiles.items() if pid in job.rule.progress]
    return sum(map(of, stepping)) or max(map(of, profiles.values()), default=None)


def _need(profile: Profile) -> tuple[bool, int]:
    return profile.refusal is not None, profile.peak.allocated


def _why_nothing_was_seen(job: Runner[PeakRule], failure: str | None) -> str:
    device, said = job.rule.device, job.output.text().strip().rpartition("\n")[2][:300]
    if job.killed_for or not job.last(Environment):
        return failure or why_it_failed(job)
    is_about_gpus = _WANTS_GPUS.search(f"{failure or job.request.target.source} {said}")
    more_gpus = "; if it needs more GPUs, pass --gpus N" if is_about_gpus else ""
    more_gpus = more_gpus if device == "nullcuda" and "--gpus" not in (failure or "") else ""
    if failure:
        return failure + more_gpus
    words = f', and ended after saying "{said}"' if said else ""
    way_out = "" if device == "cpu" else "; move the model there, or pass --device cpu"
    return f"the program put no tensor on {device}{words}{more_gpus or way_out}"
