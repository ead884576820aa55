"""Keeps the trace of a watched job, and has it judged as it grows."""

import signal
import time
from collections.abc import Mapping
from dataclasses import dataclass, field

from torchleak.answer.reasons import LET_IT_READ_PYTHONPATH
from torchleak.measuring.recorder import Recorder
from torchleak.measuring.request import Request
from torchleak.measuring.results import identity, record_of
from torchleak.protocol.messages import Environment, Message, ProbeFailed, Raised, Reading
from torchleak.records.model import Record
from torchleak.trace.model import Ending, ProcessTrace, Room, Series, Trace
from torchleak.verdict.judge import judge
from torchleak.verdict.model import Verdict
from torchleak.watch.looks import Looks, Seen
from torchleak.watch.thinning import Thinner

# A job may start new processes without end. Those that have been silent longest are forgotten.
MOST_PROCESSES = 128


@dataclass(frozen=True)
class JobState:
    trace: Trace
    verdict: Verdict
    record: Record
    started: float
    status: int | None
    """The command's exit code, or minus its signal. None while it runs."""
    probe_failure: str | None
    seen: Mapping[int, Seen] = field(default_factory=dict)


class WatchedJob:
    def __init__(self, request: Request) -> None:
        self._request, self.started = request, time.monotonic()
        self._recorder = Recorder(request.policy, request.probed_device)
        self.trace = self._recorder.trace
        self._thinners: dict[int, dict[Series, Thinner]] = {}
        self._environment: Environment | None = None
        self._raised: Raised | None = None
        self._probe_failure: str | None = None
        self.looks = Looks()

    def hear(self, pid: int, message: Message) -> None:
        process = self._recorder.hear(pid, message)
        match message:
            case Environment():  # after `exec`, or for an id that is used again, steps start anew
                self._environment = message
                self._forget_steps(process)
            case Reading(step_kind, values):
                self._thin(process, process.series_of(step_kind))
                if "device_allocated" in values and self._request.device != "nullcuda":
                    process.device = "mps" if "device_driver" in values else "cuda"
            case ProbeFailed(reason):
                self._probe_failure = self._probe_failure or reason
            case Raised(exhaustion=exhaustion):  # the first to fail takes the other ranks down
                if not self._raised or (exhaustion and not self._raised.exhaustion):
                    self._raised = message
        self._forget_the_oldest()

    def appraise(self, room: Room, status: int | None = None) -> JobState:
        """With a `status`, the command has ended."""
        trace, found = self.trace, self._environment
        trace.room, trace.ending = room, Ending() if status is None else self._ending(status)
        trace.header = identity(self._request, found.torch if found else None)
        trace.header |= {"python": found and found.python, "numpy": found and found.numpy}
        gpus = (process.device for process in trace.processes if process.device != "cpu")
        trace.header["device"] = next(gpus, trace.header["device"])
        trace.details = {"running": status is None, "exit_status": status}
        is_news = self._probe_failure and self._probe_failure != trace.ending.reason
        trace.notes = [f"In one process, {self._probe_failure}."] if is_news else []
        verdict = judge(trace)
        for own in verdict.processes:
            if status is None and own.faults and own.process and own.series:
                own.process.warned_at = own.series.times[-1]
        trace.details |= self.looks.fields(verdict)
        record = record_of(trace, verdict)
        return JobState(
            trace, verdict, record, self.started, status, self._probe_failure, dict(self.looks.seen)
        )

    def _thin(self, process: ProcessTrace, series: Series | None) -> None:
        assert series is not None
        thinners = self._thinners.setdefault(process.pid, {})
        thinners[series] = thinners.get(series) or Thinner(series)
        thinners[series].after_reading()

    def _forget_steps(self, process: ProcessTrace) -> None:
        self._recorder.forget_steps(process)
        self._thinners.pop(process.pid, None)

    def _forget_the_oldest(self) -> None:
        processes, known = self.trace.processes, self._recorder.known
        if len(processes) > MOST_PROCESSES:
            self._forget_steps(
                min(processes, key=lambda p: (bool(p.warned_at), p.latest.times[-1]))
            )
        if len(known) > 8 * MOST_PROCESSES:
            del known[next(pid for pid, process in known.items() if not process.series)]

    def _ending(self, status: int) -> Ending:
        how, was_killed = how_it_ended(status), is_kill(status)
        if status and self._raised and self._raised.exhaustion:
            return self._raised.ending
        if not self._recorder.known:
            return Ending(
                "cut_short",
                f"{how} and started no Python that reads PYTHONPATH; {LET_IT_READ_PYTHONPATH}",
            )
        if self._probe_failure and not self.trace.processes:
            return Ending("cut_short", self._probe_failure)
        if not self._environment:
            way_out = "" if status else "; give the one that runs your model"
            return Ending("cut_short", f"{how} and never imported torch{way_out}")
        steps = max((p.latest.steps for p in self.trace.processes), default=0)
        when = f"after step {steps:,}" if steps else "before its first step"
        return (
            Ending("cut_short", f"{how} {when}", was_killed=was_killed)
            if status
            else Ending("well")
        )


def is_kill(status: int) -> bool:
    return status in (-signal.SIGKILL, 128 + signal.SIGKILL)  # the second from a shell


def how_it_ended(status: int) -> str:
    if is_kill(status):
        return "the command was killed by SIGKILL, as happens when memory runs out"
    if status < 0:
        return f"the command was ended by signal {-status} ({signal.strsignal(-status)})"
    return f"the command exited with code {status}" if status else "the command ended"
