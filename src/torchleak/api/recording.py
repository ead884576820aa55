"""Takes the trace of a callable, in the caller's own process."""

import contextlib
import os
from collections.abc import Callable

from torchleak.api.table import Table
from torchleak.probe.devices import Device, open_device
from torchleak.probe.failure import describe
from torchleak.probe.host import Host, open_host
from torchleak.probe.meter import Meter
from torchleak.probe.sampler import Sampler, StepCounter
from torchleak.trace.model import Ending, Policy, ProcessTrace, Room, Trace
from torchleak.trace.steps import StepKind
from torchleak.verdict.judge import judge
from torchleak.verdict.stopping import should_stop

_hosts: list[Host] = []


def _before_fork() -> None:
    for host in _hosts:
        host.before_fork()


os.register_at_fork(before=_before_fork)  # once, since it cannot be undone


class Recording(contextlib.ExitStack):
    """Collection is held back from its first reading until it is closed."""

    def __init__(self, policy: Policy, device: str | None, rows: int) -> None:
        super().__init__()
        self.device_name, self.device = device, open_device(device) if device else Device()
        self.table, self.process = Table(rows), ProcessTrace(os.getpid())
        self._policy, self._ending = policy, Ending("well")
        self._sampler: Sampler | None = None

    @property
    def has_run_out(self) -> bool:
        return self._ending.exhaustion is not None

    def trace(self) -> Trace:
        """A copy, which must be gone by the next reading."""
        process = ProcessTrace(**{**vars(self.process), "series": self.table.series()})
        processes = [process] if process.series else []
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        return Trace(
            self._policy,
            Room(memory),
            memory,
            processes=processes,
            ending=self._ending,
            header={"device": self.device_name},
        )

    def read(self, counter: StepCounter, release: Callable[[], object] | None = None) -> bool:
        if reading := (self._sampler or self._open_sampler()).sample(counter, release):
            self.table.add(counter.step_kind, reading)
        return bool(reading)

    def explains(self, error: Exception) -> bool:
        """Whether it is running out of memory, for which a fault is to blame."""
        raised = describe(error, self.device)
        if raised.exhaustion:
            self._ending = raised.ending
        return self.has_run_out and bool(judge(self.trace()).faults)

    def _open_sampler(self) -> Sampler:
        if self.device_name is None:
            self.device_name = device_in_use()
            self.device = open_device(self.device_name)
        self.host = host = self.enter_context(contextlib.closing(open_host()))
        host.calibrate()
        self.process.device, self.process.notes = self.device_name, tuple(host.notes)
        _hosts.append(host)
        self.callback(_hosts.remove, host)
        self._sampler = Sampler(Meter(host, self.device), self._policy.limits)
        self.callback(self._sampler.close)
        return self._sampler


def record_calls(step: Callable[[], object], policy: Policy, device: str, *, done: int) -> Trace:
    """Of a callable that is one step. `done` calls have been made, and count as the first steps."""
    with Recording(policy, device, 2 * policy.limits.max_steps + 2) as recording:
        counter, output, stop = StepCounter(StepKind("scenario")), list[object](), None
        release = output.clear
        try:
            while not stop:
                counter.step += 1
                if counter.step > done:
                    output.append(step())
                if recording.read(counter, release):
                    trace = recording.trace()
                    stop = should_stop(trace, trace.processes[0])
                    del trace
            recording.process.stop = stop
        except Exception as error:
            if not recording.explains(error):
                raise
        return recording.trace()


def device_in_use() -> str:
    import torch

    if torch.cuda.is_initialized():
        return "cuda"
    mps = getattr(torch, "mps", None)
    in_use = mps and torch.backends.mps.is_available() and mps.driver_allocated_memory()
    return "mps" if in_use else "cpu"
