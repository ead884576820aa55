"""Records the readings of every process of a job, and stops them all when each has shown enough."""

import math
import time
from itertools import pairwise

from torchleak.measuring.recorder import Recorder
from torchleak.measuring.request import Request
from torchleak.measuring.runner import StopRule
from torchleak.protocol.jobs import Reply
from torchleak.protocol.messages import (
    CensusTaken,
    Environment,
    Final,
    Message,
    Reading,
    ScriptEnded,
)
from torchleak.support.progress import OnceLog, log
from torchleak.trace.model import ProcessTrace, Series
from torchleak.verdict.judge import judge
from torchleak.verdict.stages import current_stage
from torchleak.verdict.stopping import (
    census_due,
    judge_if_stopped,
    longest_seconds,
    should_stop,
)
from torchleak.verdict.thresholds import MIN_STEPS

# A process that has been silent this long beside one that is done is waiting for it, or for work.
_SILENT_SECONDS = 2.0
# A decision that takes longer than this is followed by ten times as long without one.
_DEAR_SECONDS = 0.002
_SECONDS_BETWEEN_NEWS = 5.0
_ANNOUNCED = OnceLog()


class VerdictRule(StopRule):
    def __init__(self, request: Request) -> None:
        self._recorder = Recorder(request.policy, request.probed_device)
        self.trace = self._recorder.trace
        self._has_fault = False
        self._in_census: set[int] = set()
        self._apart: set[int] = set()
        self._last_heard: dict[int, float] = {}
        self._next_decision: dict[int, float] = {}
        self._first_step_at: float | None = None
        self._next_news = 0.0

    def _announce(self) -> None:
        if self.job.request.target.kind != "scenario":
            policy = self.trace.policy
            _ANNOUNCED.say(
                f"Following its steps for {policy.limits.budget:g} s; for at most "
                f"{longest_seconds(policy):g} s if set-up, an epoch or a doubt is worth the wait. "
                "A busy machine, --min-steps and a search for holes in the heap add to that."
            )

    def answer(self, pid: int, message: Message) -> Reply | None:
        if not self._last_heard:
            self._announce()
        if isinstance(message, Reading):
            self.job.stepping.add(pid)
            if self.job.is_stopping:
                return Reply("stop")
        process = self._recorder.hear(pid, message)
        self._last_heard[pid] = time.monotonic()
        if isinstance(message, Reading | CensusTaken):
            self._in_census.discard(pid)
            self._show_progress(process)
            return self._decide(process)
        return self._after_script() if isinstance(message, ScriptEnded) else None

    def awaits_report(self) -> bool:
        """A scenario that has its verdict still runs its follow_up, and then says that it ends."""
        is_judged = self.job.request.target.kind == "scenario" and bool(self._done())
        is_in_time = time.monotonic() - self.job.heard_at <= self.job.request.step_timeout
        return is_judged and is_in_time and not self.job.last(Final)

    def has_enough_after(self, silence: float) -> bool:
        leads = filter(None, map(self._lead, self.trace.processes))
        now = time.monotonic()
        began = min((lead.times[1] for lead in leads if lead.steps >= MIN_STEPS), default=now)
        has_served = self.job.waits_for_requests and now - began >= self.job.request.limits.budget
        return has_served or self._all_are_done()

    def _lead(self, process: ProcessTrace) -> Series | None:
        stage = current_stage(self.trace, process)
        return stage.lead if stage else None

    def _done(self) -> list[ProcessTrace]:
        return [process for process in self.trace.processes if process.stop != "ended"]

    def _decide(self, process: ProcessTrace) -> Reply:
        trace, pid, now = self.trace, process.pid, time.monotonic()
        if pid not in self._apart and self._lead(process):
            self._apart = {pid, *self._apart & self.job.tree.pids()}
        depth = census_due(trace, process)
        if not depth and process.stop == "ended" and now >= self._next_decision.get(pid, 0):
            stop = should_stop(trace, process)
            spent = time.monotonic() - now
            is_dear = spent > _DEAR_SECONDS and not process.latest.step_kind.is_repeated
            self._next_decision[pid] = now + 10 * spent * (is_dear and not stop)
            depth = stop and census_due(trace, process, is_last=True)
            if stop and not depth:
                process.stop = stop
                if len(trace.processes) > 1:
                    self._has_fault |= bool(judge_if_stopped(trace, process, stop).faults)
        if depth:
            self._in_census.add(pid)
            return Reply("census", tuple(self._apart), depth)
        if self._all_are_done():
            self.job.stop()
        return Reply("stop" if self.job.is_stopping else "go_on", tuple(self._apart))

    def _show_progress(self, process: ProcessTrace) -> None:
        policy, now = self.trace.policy, time.monotonic()
        if self._first_step_at is None:
            self._first_step_at, self._next_news = now, now + _SECONDS_BETWEEN_NEWS
        if policy.observer != "check" or now < self._next_news or not (lead := self._lead(process)):
            return
        self._next_news = now + _SECONDS_BETWEEN_NEWS
        so_far = judge_if_stopped(self.trace, process, "budget").outcome
        seconds, most = now - self._first_step_at, longest_seconds(policy)
        log.info(f"  {seconds:.0f} s of at most {most:g}: {lead.steps:,} steps, so far {so_far}")

    def _all_are_done(self) -> bool:
        done, now = self._done(), time.monotonic()
        if not done or any(process.stop == "piled" for process in done):
            return bool(done)
        if self._in_census and self._in_census & self.job.tree.pids():
            return False
        for process in self.trace.processes:
            lead = process.stop == "ended" and self._may_step_again(process) and self._lead(process)
            # A leak in one process must not pile up while another looks for a late one.
            if lead and not (self._has_fault and lead.steps >= self.job.request.limits.max_steps):
                return False
        return not self._awaits_others(list(filter(None, map(self._lead, done))), now)

    def _awaits_others(self, leads: list[Series], now: float) -> bool:
        """Ranks do not all start at once, and a plain loop may only be watching others start."""
        seconds = now - min((lead.times[0] for lead in leads), default=-math.inf)
        if seconds > 2 * self.job.request.limits.budget:
            return False
        has_launcher = self.job.request.target.kind == "command" and self.job.ranks
        if has_launcher and seconds < _SILENT_SECONDS:  # a rank may not even have said hello
            return True
        seen = {process.identity.rank for process in self.trace.processes if self._lead(process)}
        starting = {pid for pid, rank in self.job.ranks.items() if rank not in seen}
        if all(lead.step_kind.source == "loop" for lead in leads):
            importers = {pid for pid, m in self.job.messages if isinstance(m, Environment)}
            starting |= importers - {process.pid for process in self.trace.processes}
        return bool(starting and starting & self.job.tree.pids())

    def _may_step_again(self, process: ProcessTrace) -> bool:
        times = process.latest.times[-3:]
        longest = max((later - earlier for earlier, later in pairwise(times)), default=0.0)
        silence = time.monotonic() - self._last_heard[process.pid]
        return silence < max(_SILENT_SECONDS, min(3 * longest, self.job.request.limits.budget))

    def _after_script(self) -> Reply:
        step = self.job.request.target.step.source
        if step != "run" and (step or judge(self.trace).processes):
            return Reply()
        if not step:
            log.info("The script has no step of its own, so it will be run many times over")
        for process in list(self.trace.processes):
            self._recorder.forget_steps(process)
        return Reply("repeat")
