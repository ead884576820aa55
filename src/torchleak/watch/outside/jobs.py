"""The two jobs that are followed from outside: a process, and a command while it has no torch."""

import contextlib
import time
from dataclasses import replace

import psutil

from torchleak.measuring.process_tree import host_room
from torchleak.measuring.request import Request
from torchleak.protocol.messages import Environment, Hello, Message
from torchleak.trace.model import Ending, ProcessTrace, Room
from torchleak.verdict import thresholds as limit
from torchleak.watch.job import JobState, WatchedJob, how_it_ended, is_kill
from torchleak.watch.outside.sampler import Sampler, is_importing_torch

_SECONDS_FOR_A_LAST_READING = 5.0
# They have the real program started by a daemon, so their own memory says nothing about it.
_CLIENTS = {"docker", "podman", "nerdctl", "kubectl", "ssh", "srun", "sbatch"}
_TOO_BRIEF = f"a verdict from outside takes {limit.SHORTEST_LIFE:g} seconds"


class OutsideJob(WatchedJob):
    """A process and its descendants, with a sampler in place of their probes."""

    def __init__(self, request: Request, root: psutil.Process, *, is_child: bool) -> None:
        """Only a parent learns the exit status."""
        super().__init__(request)
        self._root, self._is_child, self._is_left = root, is_child, False
        self.sampler = Sampler(root)
        self.sampler.start()

    def appraise(self, room: Room, status: int | None = None) -> JobState:
        """`room` is ours, and theirs takes its place: they may be in another cgroup."""
        if status is not None:
            self.sampler.stop(_SECONDS_FOR_A_LAST_READING)
        for pid, message in self.sampler.messages():
            if isinstance(message, Hello) and pid in self._recorder.known:  # an id is used again
                self._forget_steps(self._recorder.known.pop(pid))
            self.hear(pid, message)
        for process in list(filter(self._was_a_helper, self.trace.processes)):
            self._forget_steps(process)
        living = (process for process in self.trace.processes if self.sampler.follows(process.pid))
        greediest = max(living, key=_gain, default=None)
        state = super().appraise(host_room(pid=greediest.pid) if greediest else room, status)
        if not self._is_child and status is not None:
            for details in (state.trace.details, state.record.details):
                details |= {"running": self._is_left, "exit_status": None}
        return state

    def leave(self) -> JobState:
        """The last verdict, whether or not the process goes on."""
        self.sampler.stop(_SECONDS_FOR_A_LAST_READING)
        self._is_left = self.sampler.follows(self._root.pid)
        return self.appraise(host_room(), 0)

    def _was_a_helper(self, process: ProcessTrace) -> bool:
        """It gave all back as it ended, and the job has gone on for a good while without it."""
        if process.warned_at or self.sampler.follows(process.pid) or process.pid == self._root.pid:
            return False
        times = process.latest.times
        now = max(each.latest.times[-1] for each in self.trace.processes)
        return now - times[-1] > limit.PEER_SHARE * (times[-1] - times[0])

    def _ending(self, status: int) -> Ending:
        if not self.trace.processes and self._is_left:
            return Ending("stalled", f"{_TOO_BRIEF}; watch it for longer")
        if not self.trace.processes:
            return Ending("stalled", f"the process ended too soon: {_TOO_BRIEF}")
        if status:
            return Ending("cut_short", how_it_ended(status), was_killed=is_kill(status))
        return Ending("left" if self._is_left else "well")


def _gain(process: ProcessTrace) -> int:
    resident = process.latest.samples["resident"]
    return resident[-1] - resident[len(resident) // 2]


class CommandJob(WatchedJob):
    """Judged by its probes once one of them has seen torch, and until then from outside."""

    def __init__(self, request: Request) -> None:
        super().__init__(request)
        self._outside: OutsideJob | None = None

    def follow(self, pid: int) -> None:
        if not self.trace.policy.is_step_named:
            with contextlib.suppress(psutil.Error):
                self._outside = OutsideJob(self._request, psutil.Process(pid), is_child=True)

    def hear(self, pid: int, message: Message) -> None:
        if isinstance(message, Environment):
            self._leave_it_to_the_probes()
        super().hear(pid, message)

    def appraise(self, room: Room, status: int | None = None) -> JobState:
        pythons = self._recorder.known
        if self._outside and any(map(is_importing_torch, pythons)):
            self._leave_it_to_the_probes()
        if self._outside and not self._probe_failure:
            state = self._outside.appraise(room, status)
            is_a_client = self._outside.sampler.programs & _CLIENTS and not state.verdict.faults
            is_early = pythons and time.monotonic() - self.started < limit.SECONDS_TO_IMPORT_TORCH
            if state.verdict.processes and not (is_a_client or is_early):
                return state
        return super().appraise(room, status)

    def _leave_it_to_the_probes(self) -> None:
        if self._outside:
            self._outside.sampler.stop()
            self._outside = None

    def _ending(self, status: int) -> Ending:
        ending, outside = super()._ending(status), self._outside
        if outside and not outside.trace.processes and not self._recorder.known:
            return replace(ending, reason=f"{ending.reason}, or let it run longer: {_TOO_BRIEF}")
        return ending
