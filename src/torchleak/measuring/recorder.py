"""Writes what a job's processes say into a trace, for `check` and for `watch` alike."""

import resource

from torchleak.measuring.process_tree import host_room, machine_memory
from torchleak.protocol.messages import (
    CensusTaken,
    Hello,
    Message,
    OnDevice,
    Peaks,
    Reading,
    Remarks,
)
from torchleak.trace.model import Policy, ProcessTrace, Series, Trace


class Recorder:
    def __init__(self, policy: Policy, device: str) -> None:
        descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self.trace = Trace(policy, host_room(), machine_memory(), descriptors)
        self._device = "cpu" if device == "auto" else device
        self.known: dict[int, ProcessTrace] = {}
        """Every Python process. One enters the trace with its first reading."""

    def hear(self, pid: int, message: Message) -> ProcessTrace:
        if pid not in self.known:
            self.known[pid] = ProcessTrace(pid, device=self._device)
        process = self.known[pid]
        match message:
            case Hello(parent=parent) if parent in self.known and process.role == "main":
                process.role = "worker"
            case OnDevice(name):
                process.device = name
            case Peaks(host, device, free):
                process.peak_host_bytes, process.peak_device_bytes = host, device
                process.device_free_bytes = free
            case Remarks(notes, details):
                process.notes, process.details = notes, dict(details)
            case CensusTaken(census):
                process.censuses.append(census)
            case Reading():
                self._add(process, message)
        return process

    def forget_steps(self, process: ProcessTrace) -> None:
        if process.series:
            self.trace.processes.remove(process)
        process.series, process.censuses, process.stop, process.warned_at = [], [], "ended", None

    def _add(self, process: ProcessTrace, reading: Reading) -> None:
        if not process.series:
            self.trace.processes.append(process)
        if (series := process.series_of(reading.step_kind)) is None:
            process.series.append(series := Series(reading.step_kind))
        elif reading.values["step"] <= series.steps:  # overtaken on its way here
            return
        series.add(reading.values, reading.time)
        process.identity, process.running = reading.process, reading.running
        if reading.process.rank is not None:
            process.role = "rank"
