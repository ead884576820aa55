"""The peak of the work: on a GPU the device's, else what the workload allocates on the host."""

import dataclasses
import functools
from collections.abc import Mapping
from dataclasses import dataclass

from torchleak.measuring.failures import failure_of, has_failed
from torchleak.measuring.heap_counter import with_heap_counter
from torchleak.measuring.measurer import Measurer
from torchleak.measuring.peak_rule import PeakRule
from torchleak.measuring.request import Request
from torchleak.measuring.runner import Runner, StopRule
from torchleak.measuring.stepping import at_timing_size, find_stepping
from torchleak.protocol.jobs import TimeImport
from torchleak.protocol.messages import Timed
from torchleak.protocol.peak import FindPeak
from torchleak.support.errors import Unavailable
from torchleak.support.estimate import RESIDENT_NOISE, Estimate, Unmeasured
from torchleak.support.progress import warn_once
from torchleak.support.units import KIB
from torchleak.targets.catalogue import IMPORT_TORCH
from torchleak.verdict.thresholds import MIN_STEPS

# Python's own objects count too, and they differ with its version and with torch's.
_NOISE_WHEN_COUNTED = 256 * KIB
# glibc would raise this as it goes, and then keep freed tensors resident.
_GIVE_BACK_FREED_BLOCKS = {"MALLOC_MMAP_THRESHOLD_": str(128 * KIB)}


@dataclass(frozen=True)
class PeakFigures:
    work: Estimate
    resident_bytes: int
    """Of the whole process, imports included."""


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
        return failure_of(job)
    highest = max(profiles, key=lambda profile: profile.peak.allocated)
    noise = RESIDENT_NOISE if "resident" in highest.doubts else _NOISE_WHEN_COUNTED
    resident = max(profile.resident for profile in profiles)
    return PeakFigures(Estimate.around(highest.peak.allocated, noise), resident)


def _peaks_of_import(measurer: Measurer, request: Request) -> PeakFigures | Unmeasured:
    for _ in range(2):  # the first compiles bytecode
        measurer.run(TimeImport(), job := Runner(request, StopRule()))
        if not (timed := job.last(Timed)):
            return failure_of(job)
        resident = timed.peak_resident_bytes
    return PeakFigures(Estimate.around(resident, RESIDENT_NOISE), resident)


def _launch(device: str, variables: Mapping[str, str]) -> dict[str, str]:
    variables = {**_GIVE_BACK_FREED_BLOCKS, **variables}
    try:
        return with_heap_counter(variables) if device == "cpu" else variables
    except Unavailable as error:
        warn_once(f"Host peaks are read from resident memory, which is coarser: {error}.")
        return variables
