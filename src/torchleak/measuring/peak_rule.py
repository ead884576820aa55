"""How long a program is followed: past the optimizer's state, its largest batch, a validation."""

import dataclasses
import time
from collections import Counter

from torchleak.measuring.runner import StopRule
from torchleak.protocol.jobs import Reply
from torchleak.protocol.messages import (
    Message,
    OnDevice,
    PlaysRank,
    Progress,
    StartedCuda,
    WakesRank,
)
from torchleak.protocol.peak import BUDGETS_FOR_A_PASS, Profile, Stepped
from torchleak.trace.model import Limits
from torchleak.trace.steps import SOURCES, TRAINING, LoopProgress

# The optimizer's state comes with the first step, and the second has it beside the activations.
# The third has the allocator's cache as every later one will.
LEAST_STEPS = 3
BUDGETS_OF_PATIENCE = 15
# Steps that were alike so far may not stay so, so a program that ends this soon is left to.
_BUDGETS_TO_THE_END = 4
_BUDGETS_FOR_THE_OPTIMIZER = 60
_BEFORE_THE_OPTIMIZER = ("backward", "model", "batch", "loop")
_MOST_STEPS_FOR_THE_LARGEST = 30
_SILENT_SECONDS, _SECONDS_FOR_OTHER_PROCESSES = 2.0, 15.0
# After a refusal: to raise, or to take one more step, and so to report.
_SECONDS_TO_REPORT = 3.0


class PeakProgress:
    """Pure: the steps of one process, and whether they are enough."""

    def __init__(self, limits: Limits, *, is_short_run: bool = False) -> None:
        """`is_short_run`: the first steps of training are enough."""
        self._limits, self._is_short_run = limits, is_short_run
        self._steps: Counter[str] = Counter()
        self._began: dict[str, float] = {}
        self._in_validation = False
        self.has_validated = self.awaits_optimizer = False
        self.heard_at = 0.0
        self.running: tuple[LoopProgress, ...] = ()
        """At the latest step of the main source."""
        self._awaited_since: int | None = None

    @property
    def source(self) -> str:
        return min(self._began, key=SOURCES.index)

    @property
    def steps(self) -> int:
        return self._steps[self.source]

    @property
    def trains(self) -> bool:
        return self.source in TRAINING

    def is_enough_with(self, step: Stepped, now: float) -> bool:
        source, limits, self.heard_at = step.step_kind.source, self._limits, now
        if not self._steps[source]:  # the first step may compile for minutes, and is not timed
            self._began[source] = now
        self._steps[source] += step.step > 0
        self.awaits_optimizer = step.has_optimizer and self.source in _BEFORE_THE_OPTIMIZER
        if source == self.source:
            self.running = step.running
        if source in TRAINING:
            self.has_validated |= self._in_validation
            self._in_validation = False
        elif source == "model" and self.trains and step.is_evaluating:
            self._in_validation = True
        if self.steps < max(LEAST_STEPS, limits.min_steps):
            return False
        if source == "scenario" or (self._is_short_run and self.source == "optimizer"):
            return True
        seconds = now - self._began[self.source]
        patience = BUDGETS_OF_PATIENCE * limits.budget - seconds
        is_at_limit = self.steps >= limits.max_steps and self.source != "loop"
        if is_at_limit and limits.max_steps != Limits.max_steps:  # the user's own
            return True
        if not self._is_short_run and self._lacks_data(step, seconds):
            return False
        if is_at_limit:
            return True
        if self.awaits_optimizer and self._loop_ends_in_time(step, seconds):
            return False
        return seconds >= limits.budget and (patience <= 0 or not self._expects(step, patience))

    @property
    def saw_validation(self) -> bool:
        return self.has_validated or self._in_validation

    def _lacks_data(self, step: Stepped, seconds: float) -> bool:
        """Whether a larger step may come, within a time that is worth waiting."""
        budget = self._limits.budget
        left = BUDGETS_FOR_A_PASS * budget - seconds
        if step.awaits_largest:
            if left <= 0 and self._awaited_since is None:
                self._awaited_since = self.steps
            return self.steps - (self._awaited_since or self.steps) < _MOST_STEPS_FOR_THE_LARGEST
        ends = [each.seconds_left for each in self.running]
        if step.variation in ("constant", "passes_agree"):
            is_outermost = bool(ends) and self.running[0].loop is not None
            to_the_end = ends[0] if is_outermost and step.variation == "constant" else None
            return bool(to_the_end and seconds + to_the_end < _BUDGETS_TO_THE_END * budget)
        if pass_left := next(filter(None, reversed(ends)), None):
            return pass_left < left
        return seconds < BUDGETS_OF_PATIENCE * budget

    def _loop_ends_in_time(self, step: Stepped, seconds: float) -> bool:
        """An opening evaluation, or the accumulation of gradients, is worth a longer wait."""
        left = _BUDGETS_FOR_THE_OPTIMIZER * self._limits.budget - seconds
        return any(e.seconds_left is not None and e.seconds_left < left for e in step.running)

    def _expects(self, step: Stepped, patience: float) -> bool:
        """Whether something that may need more memory is still to come."""
        if self.awaits_optimizer:
            return True
        if self.has_validated:
            return False
        if self.trains and (self._in_validation or step.mentions_validation):
            return True
        return any(
            (each.loop is None or each.loop.around or each.loop.has_sequel or each.loop.before_loop)
            and each.seconds_left is not None
            and each.seconds_left < patience
            for each in step.running
        )


class PeakRule(StopRule):
    """When enough steps were seen, it asks each for its profile, and then stops them all."""

    def __init__(self, device: str, *, is_short_run: bool = False, processes: int = 1) -> None:
        """`device` is the one that is recorded. So many `processes` must have taken their steps."""
        self.device, self._began = device, time.monotonic()
        self.progress: dict[int, PeakProgress] = {}
        self._is_short_run, self._processes = is_short_run, processes
        self.is_enough = self._has_optimizer = False
        self.steps_before_refusal = 0
        """A program that trains and only then does what is refused has still shown its peak.

        Zero unless it had taken as many steps of training as a peak needs.
        """
        self._refused_at = 0.0
        self._done_at: dict[int, float] = {}
        self._asked: set[int] = set()
        self._asked_early: set[int] = set()
        self._answering: set[int] = set()

    @property
    def profiles(self) -> dict[int, Profile]:
        """The latest of each process."""
        latest = {pid: each for pid, each in self.job.messages if isinstance(each, Profile)}
        for pid, each in latest.items():
            if each.process.rank is None:  # it may have left its group by then
                process = dataclasses.replace(each.process, rank=self.job.ranks.get(pid))
                latest[pid] = dataclasses.replace(each, process=process)
        return latest

    @property
    def has_reported_since_refusal(self) -> bool:
        later = self.job.messages[self.job.heard_before_refusal :]
        trainers = {pid for pid, each in self.progress.items() if each.trains}
        return trainers <= {pid for pid, message in later if isinstance(message, Profile)}

    def answer(self, pid: int, message: Message) -> Reply | None:
        if self._records_wrong_device(message):
            self.job.stop()
        if not isinstance(message, Stepped):
            return None
        self.job.stepping.add(pid)
        now = time.monotonic()
        self._has_optimizer |= message.has_optimizer
        progress = self.progress.setdefault(
            pid, PeakProgress(self.job.request.limits, is_short_run=self._is_short_run)
        )
        if pid in self._answering:  # the same step again
            self._answering.remove(pid)
            progress.heard_at = now
        else:
            if progress.is_enough_with(message, now):
                self._done_at.setdefault(pid, now)
            waited = now - min(self._done_at.values(), default=now)
            has_all = len(self._done_at) >= self._processes or waited > _SECONDS_FOR_OTHER_PROCESSES
            self.is_enough |= self.job.is_stopping or (has_all and not self._awaits_a_rank(now))
            # A server that runs out of requests takes no further step at which it could be asked.
            is_due = progress.steps >= LEAST_STEPS and self.job.request.target.kind == "command"
            asked = self._asked if self.is_enough else self._asked_early if is_due else {pid}
            if pid not in asked:
                asked.add(pid)
                self._answering.add(pid)
                return Reply("census")
        return Reply("stop" if self.job.is_stopping or self._all_have_answered(now) else "go_on")

    def has_enough_after(self, silence: float) -> bool:
        has_served = self._asked_early and self.job.waits_for_requests and silence > _SILENT_SECONDS
        return bool(has_served) or self._all_have_answered(time.monotonic())

    def on_refusal(self) -> None:
        sources = ("optimizer",) if self._has_optimizer else ("optimizer", "backward")
        steps = min((c.steps for c in self.progress.values() if c.source in sources), default=0)
        needed = max(LEAST_STEPS, self.job.request.limits.min_steps)
        if steps >= needed:
            self.steps_before_refusal, self._refused_at = steps, time.monotonic()
            self.job.stop()

    def awaits_report(self) -> bool:
        is_in_time = time.monotonic() - self._refused_at <= _SECONDS_TO_REPORT
        return is_in_time and not self.has_reported_since_refusal

    @property
    def unfinished_ranks(self) -> set[int]:
        """Simulated ranks that have not taken their steps. Each runs alone, at its own pace."""
        ranks = {each.rank for each in self.job.all(PlaysRank)}
        return ranks - {self.job.ranks.get(pid) for pid in self._done_at}

    @property
    def unplayed_ranks(self) -> set[int]:
        """Those that were woken when no process was left to play them."""
        played = {each.rank for each in self.job.all(PlaysRank)}
        return {each.rank for each in self.job.all(WakesRank)} - played

    def _awaits_a_rank(self, now: float) -> bool:
        if self.job.request.device != "nullcuda":
            return False
        done = {self.job.ranks.get(pid) for pid in self._done_at}
        waiting = {pid for pid, rank in self.job.ranks.items() if rank not in done}
        alive = waiting and waiting & self.job.tree.pids()
        heard = (self.progress[pid].heard_at for pid in alive if pid in self.progress)
        silence = now - max([*heard, min(self._done_at.values())])
        return bool(alive) and silence < self.job.request.step_timeout

    def _records_wrong_device(self, message: Message) -> bool:
        if isinstance(message, OnDevice):
            return message.name != self.device
        if self.job.request.probed_device != "auto" or self.device == "cpu" or self.progress:
            return False
        # Until a GPU is touched, plain loops count as set-up, and one may never end.
        is_late = time.monotonic() - self._began > self.job.request.step_timeout
        return isinstance(message, Progress) and is_late and not self.job.last(StartedCuda)

    def _all_have_answered(self, now: float) -> bool:
        if not self.is_enough or self._answering & self.job.tree.pids():
            return False
        return all(
            pid in self._asked or now - progress.heard_at > _SILENT_SECONDS
            for pid, progress in self.progress.items()
        )
