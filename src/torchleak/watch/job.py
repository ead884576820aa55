"""All that is known of a watched job, as the record that `check` would give."""

import dataclasses
import signal
import time
from dataclasses import dataclass
from typing import Any

from torchleak.measuring.failures import NAME_A_STEP
from torchleak.measuring.process_tree import Room
from torchleak.measuring.reading import identity
from torchleak.measuring.request import Request
from torchleak.protocol.messages import Environment, Hello, Message, Raised, Remarks
from torchleak.protocol.watching import Mishap, Sighting
from torchleak.records.model import Record
from torchleak.verdict.curve import curve
from torchleak.verdict.judge import FAULTS, MIN_STEPS, Finding, gravity
from torchleak.verdict.outside import resident_rate
from torchleak.verdict.process import Judgement
from torchleak.verdict.series import Series, describe_step
from torchleak.watch.growth import Deadline
from torchleak.watch.process import Rules, WatchedProcess

# A job may start new processes without end. Those that have been silent longest are forgotten.
MOST_PROCESSES = 128


@dataclass(frozen=True)
class ProcessState:
    fields: dict[str, Any]
    """Its entry under `processes`."""
    judgement: Judgement
    series: Series
    is_sure: bool
    deadline: Deadline | None


@dataclass(frozen=True)
class State:
    record: Record
    processes: list[ProcessState]
    started: float
    status: int | None
    """The command's exit code, or minus its signal. None while it runs."""
    mishap: str | None


class WatchedJob:
    def __init__(self, request: Request, rules: Rules) -> None:
        self._request, self._rules = request, rules
        self.started = time.monotonic()
        self.processes: dict[int, WatchedProcess] = {}
        self.environment: Environment | None = None
        self._parents: dict[int, int] = {}
        self._workers: set[int] = set()
        self._raised: tuple[int, Raised] | None = None
        self._remarks = Remarks(())
        self._mishap: str | None = None
        self._status: int | None = None

    def hear(self, pid: int, message: Message) -> None:
        match message:
            case Hello(parent=parent):
                self._parents.pop(pid, None)
                self._parents[pid] = parent
                if len(self._parents) > 8 * MOST_PROCESSES:
                    del self._parents[next(iter(self._parents))]
            case Environment():
                self.environment = message
                self.processes.pop(pid, None)  # after `exec`, or an id used again, steps start anew
            case Sighting():
                self._process(pid).add(message)
            case Remarks():
                self._remarks = message
            case Mishap(reason):
                self._mishap = self._mishap or reason
            case Raised(exhaustion=exhaustion):  # the first to fail takes the other ranks down
                if not self._raised or (exhaustion and not self._raised[1].exhaustion):
                    self._raised = pid, message

    def appraise(self, room: Room) -> State:
        for process in self.processes.values():
            if process.has_news:
                process.appraise(room)
        return self._state(room)

    def conclude(self, room: Room, status: int) -> State:
        self._status = status
        if status == 0:  # it has survived whatever one of its processes raised
            self._raised = None
        failed, raised = self._raised or (0, Raised(""))
        for pid, process in self.processes.items():
            exhaustion = raised.exhaustion if pid == failed else None
            process.conclude(room, exhaustion, was_killed=_was_killed(status))
        return self._state(room)

    def _process(self, pid: int) -> WatchedProcess:
        if pid not in self.processes:
            if len(self.processes) >= MOST_PROCESSES:
                forgotten = min(self.processes, key=lambda each: _worth(self.processes[each]))
                del self.processes[forgotten]
                self._workers.discard(forgotten)
            self.processes[pid] = WatchedProcess(self._rules)
            if self._parents.get(pid) in self._parents:
                self._workers.add(pid)
        return self.processes[pid]

    def _state(self, room: Room) -> State:
        judged = {pid: p.judgement for pid, p in self.processes.items() if p.judgement}
        if any(j.clock.source != "loop" and j.finding.steps >= MIN_STEPS for j in judged.values()):
            judged = {pid: j for pid, j in judged.items() if not self.processes[pid].only_prepares}
        states = [self._process_state(pid, judgement, room) for pid, judgement in judged.items()]
        states.sort(key=lambda state: state.fields["rank"] or 0)
        chosen = max(states, key=_importance, default=None)
        record = self._record(states, chosen)
        return State(record, states, self.started, self._status, self._mishap)

    def _process_state(self, pid: int, judgement: Judgement, room: Room) -> ProcessState:
        process, finding = self.processes[pid], judgement.finding
        rank, deadline = process.identity.rank, None
        if process.sure and process.latest and self._status is None:
            others = (p for p in self.processes.values() if p is not process and self._goes_on(p))
            taken = sum(other.sure.host_bytes_per_second for other in others if other.sure)
            if self._goes_on(process):
                deadline = process.sure.deadline(room, process.latest.device_room, taken)
        fields = {
            "role": "rank" if rank is not None else "worker" if pid in self._workers else "main",
            "rank": rank,
            "pid": pid,
            "verdict": finding.verdict,
            "bytes_per_step": finding.bytes_per_step,
            "counter": finding.counter,
            "steps": finding.steps,
            "step_source": judgement.clock.source,
            "seconds_left": deadline and round(deadline.seconds),
        }
        series = process.tracks[judgement.clock].whole()
        return ProcessState(fields, judgement, series, process.sure is not None, deadline)

    def _goes_on(self, process: WatchedProcess) -> bool:
        """Its growth sets no deadline once its steps, or the process itself, have ended."""
        growth, latest = process.sure, (p.latest for p in self.processes.values())
        now = max((sighting.time for sighting in latest if sighting), default=0.0)
        return bool(growth and now - growth.series.times[-1] < growth.seconds / 2)

    def _record(self, states: list[ProcessState], chosen: ProcessState | None) -> Record:
        finding = self._finding(chosen.judgement.finding if chosen else None)
        deadlines = [state.deadline for state in states if state.deadline]
        deadline = min(deadlines, key=lambda each: each.seconds, default=None)
        details: dict[str, Any] = {
            "step_source": chosen and chosen.judgement.clock.source,
            "processes": [state.fields for state in states],
            "running": self._status is None,
            "exit_status": self._status,
            "seconds_left": deadline and round(deadline.seconds),
            "fills": deadline and deadline.place,
        }
        notes, points = [], []
        if chosen:
            clock = chosen.judgement.clock
            if clock.loop:
                details["loop_line"] = clock.loop.line
            notes += [f"A step is {describe_step(clock)}; --step or --loop names another."]
            notes += chosen.judgement.notes
            points = (
                curve(chosen.series.samples, finding) if finding.verdict != "fragmentation" else []
            )
        if self._status and finding.verdict != "error":
            notes.append(f"The command {self._ending()}.")
        if self._mishap and self._mishap != finding.reason:
            notes.append(f"In one process, {self._mishap}.")
        found = self.environment
        fields = identity(self._request, found.torch if found else None)
        if self._request.probed_device in ("auto", "cuda"):
            fields["device"] = next(filter(None, map(_gpu_of, self.processes.values())), "cpu")
        return Record(
            **fields,
            **dataclasses.asdict(finding),
            python=found.python if found else None,
            numpy=found.numpy if found else None,
            curve=points,
            resident_bytes_per_step=resident_rate(finding, chosen.series.samples if chosen else {}),
            notes=[*notes, *self._remarks.notes],
            details=details,
        )

    def _finding(self, found: Finding | None) -> Finding:
        status, steps = self._status, found.steps if found else 0
        if found and found.verdict in (*FAULTS, "error"):
            return found
        if status is not None and self._raised and self._raised[1].exhaustion:
            return Finding("error", f"the command {self._raised[1].exhaustion.message}", steps)
        if found and (steps >= MIN_STEPS or not status):
            return found
        if self._mishap:
            return Finding("error", self._mishap, steps)
        if status is None:
            return Finding("inconclusive", "no step has been seen yet")
        if not self._parents:
            return Finding(
                "error",
                f"the command {self._ending()} and started no Python that reads PYTHONPATH; give "
                "the command that starts your program, without python -I or -E",
            )
        if not self.environment:
            way_out = "" if status else "; give the one that runs your model"
            return Finding(
                "error", f"the command {self._ending()} and never imported torch{way_out}"
            )
        if status:
            when = f"after step {steps}" if steps else "before its first step"
            return Finding("error", f"the command {self._ending()} {when}", steps)
        if self._rules.is_told:
            return Finding(
                "inconclusive", "no step was found: what --step or --loop names never ran"
            )
        return Finding(
            "inconclusive",
            "no step was found: the program ended before it had trained, called a model, loaded "
            f"batches or looped {MIN_STEPS} times; let it run longer, or {NAME_A_STEP}",
        )

    def _ending(self) -> str:
        status = self._status or 0
        if _was_killed(status):
            return "was killed by SIGKILL, as happens when memory runs out"
        if status < 0:
            return f"was ended by signal {-status} ({signal.strsignal(-status)})"
        return f"exited with code {status}" if status else "ended"


def _was_killed(status: int) -> bool:
    return status in (-signal.SIGKILL, 128 + signal.SIGKILL)  # the second from a shell


def _worth(process: WatchedProcess) -> tuple[bool, float]:
    return process.sure is not None, process.latest.time if process.latest else 0.0


def _gpu_of(process: WatchedProcess) -> str | None:
    """Only on mps is the driver's memory read in a running job."""
    values = process.latest.values if process.latest else {}
    return "mps" if "device_driver" in values else "cuda" if "device_allocated" in values else None


def _importance(state: ProcessState) -> tuple[bool, int, int]:
    finding = state.judgement.finding
    return finding.steps >= MIN_STEPS, gravity(finding.verdict), finding.bytes_per_step or 0
