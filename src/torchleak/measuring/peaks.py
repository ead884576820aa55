"""The peak of the work: on a GPU the device's, else what the workload allocates on the host."""

import dataclasses
import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass

from torchleak.measuring.failures import failure_of, has_failed, uncaught
from torchleak.measuring.heap_counter import with_heap_counter
from torchleak.measuring.measurer import Measurer
from torchleak.measuring.peak_rule import PeakRule
from torchleak.measuring.request import Request
from torchleak.measuring.runner import AnyRunner, Runner, StopRule
from torchleak.measuring.stepping import Stepping, at_timing_size, find_stepping, memory_of
from torchleak.protocol.jobs import TimeImport
from torchleak.protocol.messages import Timed
from torchleak.protocol.peak import Doubt, FindPeak
from torchleak.support.errors import Unavailable
from torchleak.support.estimate import RESIDENT_NOISE, Estimate, Unmeasured
from torchleak.support.progress import warn_once
from torchleak.support.units import KIB, TIB
from torchleak.targets.catalogue import IMPORT_TORCH
from torchleak.trace.counters import Resource
from torchleak.verdict.thresholds import MIN_STEPS

# Python's own objects count too, and they differ with its version and with torch's.
_NOISE_WHEN_COUNTED = 256 * KIB
_ROOM_ENOUGH = TIB
# glibc would raise this as it goes, and then keep freed tensors resident.
_GIVE_BACK_FREED_BLOCKS = {"MALLOC_MMAP_THRESHOLD_": str(128 * KIB)}


@dataclass(frozen=True)
class PeakFigures:
    work: Estimate
    resident_bytes: int
    """Of the whole process, with its imports and without mapped files."""
    resident_at_import: int = 0
    stepping: Stepping | None = None
    doubts: tuple[Doubt, ...] = ()
    """Of any process."""
    ran_out_on: str | None = None
    """The device whose memory it ran out of, if only after the steps that the figure is for."""
    unseen_bytes: float = 0
    """The most that a real GPU would add to nullcuda's figure, such as cuDNN's workspace."""


def measure_peak(measurer: Measurer, request: Request) -> Estimate | Unmeasured:
    """Bytes, through the first steps or the whole run, of the process that has the most."""
    peaks = measure_peaks(measurer, request)
    return peaks.work if isinstance(peaks, PeakFigures) else peaks


def measure_peaks(measurer: Measurer, request: Request) -> PeakFigures | Unmeasured:
    try:
        if request.target is IMPORT_TORCH:
            return _peaks_of_import(measurer, request)
        return _peaks_of_steps(measurer, at_timing_size(request))
    except Unavailable as error:
        return Unmeasured("unsupported", str(error))


def measure_peaks_with_room(measurer: Measurer, request: Request) -> PeakFigures | Unmeasured:
    """What torch itself allocates on a nullcuda that never fills."""
    peaks = measure_peaks(measurer, dataclasses.replace(request, capacity=_ROOM_ENOUGH))
    if isinstance(peaks, PeakFigures) and "unimplemented" in peaks.doubts:
        return Unmeasured("unsupported", "it made a call that nullcuda does not implement")
    return peaks


def measure_need(measurer: Measurer, request: Request) -> PeakFigures | Unmeasured:
    """A run that does not fit in nullcuda is repeated with room enough, for its figure."""
    peaks = measure_peaks(measurer, request)
    if isinstance(peaks, Unmeasured) and peaks.ran_out_on == "nullcuda":
        roomy = measure_peaks(measurer, dataclasses.replace(request, capacity=_ROOM_ENOUGH))
        if isinstance(roomy, PeakFigures):
            peaks = dataclasses.replace(roomy, ran_out_on=peaks.ran_out_on)
    if isinstance(peaks, PeakFigures) and peaks.unseen_bytes:
        work = dataclasses.replace(peaks.work, high=peaks.work.high + peaks.unseen_bytes)
        return dataclasses.replace(peaks, work=work)
    return peaks


def _peaks_of_steps(measurer: Measurer, request: Request) -> PeakFigures | Unmeasured:
    if isinstance(stepping := find_stepping(measurer, request), Unmeasured):
        return stepping
    step_kind = (
        stepping.step_kind if stepping.step_kind and stepping.step_kind.source != "run" else None
    )
    limits = dataclasses.replace(request.limits, budget=0, min_steps=MIN_STEPS)
    request = dataclasses.replace(request, limits=limits, timeout=request.step_timeout)
    # A script with no step of its own is not repeated: it is measured over one run.
    job = Runner(request, PeakRule(stepping.device, processes=stepping.processes))
    task = FindPeak(stepping.device, only_total=True, step_kind=step_kind)
    measurer.run(task, job, functools.partial(_launch, stepping.device))
    if not (profiles := job.rule.profiles.values()) or (has_failed(job) and not job.rule.is_enough):
        ran_out_on = stepping.device if _ran_out_of(job) in memory_of(stepping.device) else None
        return dataclasses.replace(failure_of(job), ran_out_on=ran_out_on)
    highest = max(profiles, key=lambda profile: profile.peak.allocated)
    noise = RESIDENT_NOISE if "resident" in highest.doubts else _NOISE_WHEN_COUNTED
    fullest = max(profiles, key=lambda profile: profile.resident)
    resident = fullest.resident, fullest.host_at_import
    doubts = tuple(sorted({doubt for profile in profiles for doubt in profile.doubts}))
    work = Estimate.around(highest.peak.allocated, noise)
    most = max(profile.peak.allocated + profile.convolution_workspace[1] for profile in profiles)
    # A call that failed may have sent the program another way.
    unseen = math.inf if "unimplemented" in doubts else most - highest.peak.allocated
    return PeakFigures(work, *resident, stepping, doubts, stepping.ran_out_on, unseen)


def _ran_out_of(job: AnyRunner) -> Resource | None:
    if job.killed_for == "memory":
        return "host"
    return raised.exhaustion.resource if (raised := uncaught(job)) and raised.exhaustion else None


def _peaks_of_import(measurer: Measurer, request: Request) -> PeakFigures | Unmeasured:
    for _ in range(2):  # the first compiles bytecode
        measurer.run(TimeImport(), job := Runner(request, StopRule()), _giving_back)
        if not (timed := job.last(Timed)):
            return failure_of(job)
        resident = timed.peak_resident_bytes
    return PeakFigures(Estimate.around(resident, RESIDENT_NOISE), resident, resident)


def _giving_back(variables: Mapping[str, str]) -> dict[str, str]:
    return {**_GIVE_BACK_FREED_BLOCKS, **variables}


def _launch(device: str, variables: Mapping[str, str]) -> dict[str, str]:
    variables = _giving_back(variables)
    try:
        return with_heap_counter(variables) if device == "cpu" else variables
    except Unavailable as error:
        warn_once(f"Host peaks are read from resident memory, which is coarser: {error}.")
        return variables
