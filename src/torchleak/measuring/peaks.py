"""The peak of the work: on a GPU the device's, else what the workload allocates on the host."""

import functools
import time
from collections.abc import Mapping
from dataclasses import dataclass

from torchleak.measuring.heap_counter import with_heap_counter
from torchleak.measuring.measurer import Measurer
from torchleak.measuring.request import Request
from torchleak.measuring.stepping import at_timing_size, failure_of, find_stepping, has_failed
from torchleak.measuring.supervisor import Supervisor
from torchleak.protocol.costs import FindPeak, PeakSoFar
from torchleak.protocol.jobs import Reply, TimeImport
from torchleak.protocol.messages import Message, Timed
from torchleak.support.errors import Unavailable
from torchleak.support.estimate import RESIDENT_NOISE, Estimate, Unmeasured
from torchleak.support.progress import log
from torchleak.support.units import KIB
from torchleak.targets.catalogue import IMPORT_TORCH

# Python's own objects count too, and they differ with its version and with torch's.
_NOISE_WHEN_COUNTED = 256 * KIB
# glibc would raise this as it goes, and then keep freed tensors resident.
_GIVE_BACK_FREED_BLOCKS = {"MALLOC_MMAP_THRESHOLD_": str(128 * KIB)}


@dataclass(frozen=True)
class Peaks:
    work: Estimate
    resident_bytes: int
    """Of the whole process, imports included."""


def measure_peak(measurer: Measurer, request: Request) -> Estimate | Unmeasured:
    """Bytes, through the first steps or the whole run, of the process that has the most."""
    peaks = measure_peaks(measurer, request)
    return peaks.work if isinstance(peaks, Peaks) else peaks


def measure_peaks(measurer: Measurer, request: Request) -> Peaks | Unmeasured:
    try:
        if request.target is IMPORT_TORCH:
            return _peaks_of_import(measurer, request)
        return _peaks_of_steps(measurer, at_timing_size(request))
    except Unavailable as error:
        return Unmeasured("unsupported", str(error))


def _peaks_of_steps(measurer: Measurer, request: Request) -> Peaks | Unmeasured:
    if isinstance(stepping := find_stepping(measurer, request), Unmeasured):
        return stepping
    clock = stepping.clock if stepping.clock and stepping.clock.source != "run" else None
    job = _PeakSupervisor(request, stepping.processes)
    measurer.run(FindPeak(clock, stepping.device), job, functools.partial(_launch, stepping.device))
    if not job.peaks or (has_failed(job) and not job.has_all_peaks):
        return failure_of(job)
    highest = max(job.peaks.values(), key=lambda peak: peak.work)
    noise = _NOISE_WHEN_COUNTED if highest.is_exact else RESIDENT_NOISE
    resident = max(peak.resident for peak in job.peaks.values())
    return Peaks(Estimate.around(highest.work, noise), resident)


def _peaks_of_import(measurer: Measurer, request: Request) -> Peaks | Unmeasured:
    for _ in range(2):  # the first compiles bytecode
        measurer.run(TimeImport(), job := Supervisor(request))
        if not (timed := job.last(Timed)):
            return failure_of(job)
        resident = timed.peak_resident_bytes
    return Peaks(Estimate.around(resident, RESIDENT_NOISE), resident)


def _launch(device: str, variables: Mapping[str, str]) -> dict[str, str]:
    variables = {**_GIVE_BACK_FREED_BLOCKS, **variables}
    try:
        return with_heap_counter(variables) if device == "cpu" else variables
    except Unavailable as error:
        _say_once(f"Host peaks are read from resident memory, which is coarser: {error}.")
        return variables


@functools.cache
def _say_once(warning: str) -> None:
    log.warning(warning)


class _PeakSupervisor(Supervisor):
    def __init__(self, request: Request, processes: int) -> None:
        super().__init__(request)
        self.peaks: dict[int, PeakSoFar] = {}
        self._processes = processes
        self._first_done_at: float | None = None

    @property
    def has_all_peaks(self) -> bool:
        return sum(peak.is_last for peak in self.peaks.values()) >= self._processes

    def hear(self, pid: int, message: Message) -> Reply | None:
        if isinstance(message, PeakSoFar) and not (pid in self.peaks and self.peaks[pid].is_last):
            self.peaks[pid] = message
            self.stepping.add(pid)
            if message.is_last and self._first_done_at is None:
                self._first_done_at = time.monotonic()
        return super().hear(pid, message)

    def is_time_to_kill(self) -> bool:
        waited = time.monotonic() - self._first_done_at if self._first_done_at else 0.0
        is_program = self.request.target.kind != "scenario"  # a scenario ends by itself
        if is_program and (self.has_all_peaks or waited > self.request.limits.budget):
            self.stop()
        return super().is_time_to_kill()
