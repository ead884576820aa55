"""Follows the readings of every process of a job, and stops them all when each has shown enough."""

import time
from itertools import pairwise

from torchleak.measuring.process_tree import host_room, machine_memory
from torchleak.measuring.request import Request
from torchleak.measuring.supervisor import Supervisor
from torchleak.protocol.jobs import Identity, Reply
from torchleak.protocol.messages import (
    CensusTaken,
    Environment,
    Final,
    Message,
    Reading,
    ScriptEnded,
)
from torchleak.support.progress import log
from torchleak.verdict.benign import usual_rate
from torchleak.verdict.judge import FAULTS, MIN_STEPS, Stop
from torchleak.verdict.process import ProcessReadings
from torchleak.verdict.series import Series
from torchleak.verdict.stopping import has_shown_enough

# A process that has been silent this long beside one that is done is waiting for it, or for work.
_SILENT_SECONDS = 2.0
_DEAR_SECONDS = 0.002


class VerdictSupervisor(Supervisor):
    def __init__(self, request: Request) -> None:
        super().__init__(request)
        self.processes: dict[int, ProcessReadings] = {}
        self.identities: dict[int, Identity] = {}
        self.stops: dict[int, Stop] = {}
        self.has_script_ended = False
        self._has_fault = False
        self._in_census: set[int] = set()
        # A loop that may be set-up is waited for while it fills this much, and no more.
        self._room = (request.cap or host_room().free) // 2
        self._largest_plateau = 2 * request.cap if request.cap else machine_memory()
        self._next_decision: dict[int, float] = {}
        self._has_said_why_it_waits = False

    def hear(self, pid: int, message: Message) -> Reply | None:
        super().hear(pid, message)
        match message:
            case Reading(clock, values, running, identity):
                is_told = bool(self.request.target.step.source) or clock.source == "scenario"
                process = self.processes.setdefault(
                    pid,
                    ProcessReadings(
                        self.request.limits, is_told=is_told, room=self._largest_plateau
                    ),
                )
                self.identities[pid] = identity
                self.stepping.add(pid)
                if not self.is_stopping:
                    _add_new_counters(process.series.get(clock), values)
                    process.add(clock, values, time.monotonic(), running)
                    if not process.wants_census():
                        return self._decide(pid)
                    return self._ask_for_census(pid)
                return Reply("stop")
            case CensusTaken(census):
                process = self.processes[pid]
                asked = process.latest.times[-1] if process.latest else self.heard_at
                self._in_census.discard(pid)
                process.add_census(census, self.heard_at - asked)
                return self._decide(pid)
            case ScriptEnded():
                return self._after_script()
        return None

    def is_time_to_kill(self) -> bool:
        """A scenario that has its verdict still runs its follow_up, and then says that it ends."""
        is_judged = self.request.target.kind == "scenario" and self.is_stopping and self.stops
        is_in_time = time.monotonic() - self.heard_at <= self.request.step_timeout
        if is_judged and is_in_time and not self.last(Final):
            return self.tree.exceeds(self.request.cap)
        return super().is_time_to_kill()

    def on_silence(self, seconds: float) -> None:
        if self.stops and self._all_are_done():
            self.stop()
        leads = [lead for p in self.processes.values() if (lead := p.lead())]
        began = min((lead.started for lead in leads if lead.steps >= MIN_STEPS), default=None)
        if self.activity == "listening" and began is not None and self._drive is None:
            if time.monotonic() - began >= self.request.limits.budget:
                self.stop()
        else:
            super().on_silence(seconds)

    def serves(self) -> bool:
        """Ranks listen to each other, and when they all wait they have hung."""
        has_ranks = any(identity.rank is not None for identity in self.identities.values())
        return super().serves() and (not has_ranks or self.request.drive is not None)

    def _decide(self, pid: int) -> Reply:
        process, now = self.processes[pid], time.monotonic()
        if pid not in self.stops and now >= self._next_decision.get(pid, 0):
            if stop := has_shown_enough(process, now, self.request.step_timeout, self._room):
                judgement, lead = None, process.lead()
                if self.request.target.kind != "scenario":
                    judgement = process.judge(stop)
                if (
                    judgement
                    and lead
                    and process.censuses.needs_a_last(judgement.finding, lead.steps)
                ):
                    return self._ask_for_census(pid) if process.latest is lead else Reply()
                self.stops[pid] = stop
                self._has_fault |= bool(judgement and judgement.finding.verdict in FAULTS)
            elif _is_past_its_limits(process, now):  # it is waiting, and judging is dear
                spent = time.monotonic() - now
                self._next_decision[pid] = now + (10 * spent if spent > _DEAR_SECONDS else 0)
                self._say_why_it_waits(process, now)
        if self.stops and self._all_are_done():
            self.stop()
        apart = tuple(other for other, readings in self.processes.items() if readings.stages())
        return Reply("stop" if self.is_stopping else "go_on", apart)

    def _ask_for_census(self, pid: int) -> Reply:
        self._in_census.add(pid)
        latest = self.processes[pid].latest
        return Reply("census", rate=usual_rate(latest.samples) if latest else 0.0)

    def _say_why_it_waits(self, process: ProcessReadings, now: float) -> None:
        lead = process.lead()
        if lead and now - lead.started > 1.1 * self.request.limits.budget:
            if not self._has_said_why_it_waits:
                log.info("Letting the program run on, to see what comes after this loop or epoch")
            self._has_said_why_it_waits = True

    def _all_are_done(self) -> bool:
        now = time.monotonic()
        waiting = [
            process
            for pid, process in self.processes.items()
            if pid not in self.stops
            and (lead := process.lead())
            # A leak in one process must not pile up while another looks for a late one.
            and not (self._has_fault and lead.steps >= process.limits.max_steps)
        ]
        if "piled" in self.stops.values():
            return True
        if self._in_census & self.tree.pids():
            return False
        if any(_may_step_again(process, now) for process in waiting):
            return False
        # A plain loop may only be watching processes that are still starting up.
        leads = [lead for pid in self.stops if (lead := self.processes[pid].lead())]
        if leads and all(lead.clock.source == "loop" for lead in leads):
            starting = {pid for pid, m in self.messages if isinstance(m, Environment)}
            if (starting - self.processes.keys()) & self.tree.pids():
                return now - min(lead.started for lead in leads) > 2 * self.request.limits.budget
        return True

    def _after_script(self) -> Reply:
        step, self.has_script_ended = self.request.target.step.source, True
        if step != "run" and (step or any(p.judge("ended") for p in self.processes.values())):
            return Reply()
        if not step:
            log.info("The script has no step of its own, so it will be run many times over")
        self.processes, self.stops = {}, {}
        return Reply("repeat")


def _add_new_counters(series: Series | None, values: dict[str, int]) -> None:
    """A program that comes to a GPU late had nothing there before."""
    if series:
        for name in values.keys() - series.samples.keys():
            series.samples[name] = [0] * len(series.times)


def _may_step_again(process: ProcessReadings, now: float) -> bool:
    times = process.latest.times[-3:] if process.latest else []
    longest = max((later - earlier for earlier, later in pairwise(times)), default=0.0)
    silence = now - times[-1] - process.last_census_seconds if times else float("inf")
    return silence < max(_SILENT_SECONDS, min(3 * longest, process.limits.budget))


def _is_past_its_limits(process: ProcessReadings, now: float) -> bool:
    lead, limits = process.lead(), process.limits
    return bool(lead and (lead.steps >= limits.max_steps or now - lead.started >= limits.budget))
