"""One of the workloads that are timed in turns. It is paused during the others' turns."""

import contextlib
import dataclasses
import itertools
import os
import queue
import threading
from collections.abc import Callable, Iterator, Mapping

import psutil

from torchleak.measuring.failures import failure_of, has_failed
from torchleak.measuring.measurer import Measurer
from torchleak.measuring.request import Request
from torchleak.measuring.runner import Runner, StopRule
from torchleak.measuring.stepping import Stepping
from torchleak.protocol.jobs import CHANGED_FILE, Reply, TakeTurns, TimeImport
from torchleak.protocol.messages import Message, Timed, Turn
from torchleak.support.errors import Unavailable
from torchleak.support.estimate import Unmeasured
from torchleak.support.units import GIB, MIB
from torchleak.targets.catalogue import IMPORT_TORCH

# Much longer than a switch between processes, and shorter than a machine's changes of speed.
_TURN_SECONDS = 0.02
_SINGLE_TURN_SECONDS = 0.3
_WARM_UP_STEPS = 2
# A process's memory layout biases all its turns, so a scenario, which starts quickly, is restarted.
_TURNS_PER_PROCESS = 8
# Forks inherit one memory layout, and a bad one can double a timing, so three parents rotate.
_SERVERS = 3
_MOST_GROWTH = GIB
# glibc raises these thresholds as a program runs, which changes a step's page faults. So the first
# is fixed at the highest that it would reach, and the second keeps the heap from shrinking.
_SETTLED_MALLOC = {"MALLOC_MMAP_THRESHOLD_": str(32 * MIB), "MALLOC_TRIM_THRESHOLD_": str(GIB)}
# A block above the threshold is mapped afresh unless the heap happens to have room, which moves a
# timing by 40%. So a scenario never maps. A program still does, since its heap could double.
_NO_FRESH_PAGES = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(4 * GIB)}


class TimedWorkload:
    def __init__(self, measurer: Measurer, request: Request, stepping: Stepping) -> None:
        self._measurer, self._request = measurer, request
        self._task = _task_for(request, stepping)
        self._servers = itertools.cycle(range(_SERVERS))
        self._asked: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._answers: queue.SimpleQueue[float | Unmeasured | Exception] = queue.SimpleQueue()
        self._is_over = threading.Event()
        self._writes = False
        self._thread = threading.Thread(target=self._work, daemon=True)
        self._thread.start()

    def take_turn(self) -> float | Unmeasured:
        """Seconds per step. It starts the workload if need be."""
        self._asked.put(None)
        if isinstance(answer := self._answers.get(), Exception):
            raise answer
        return answer

    def close(self) -> None:
        self._is_over.set()
        self._asked.put(None)
        self._thread.join()

    def _work(self) -> None:
        self._asked.get()
        try:
            while not self._is_over.is_set():
                if failure := self._run_once():
                    return self._answers.put(failure)
        except Unavailable as error:
            self._answers.put(Unmeasured("unsupported", str(error)))
        except Exception as error:
            self._answers.put(error)

    def _end_turn(self, seconds: float) -> None:
        """Returns when the next one begins."""
        self._answers.put(seconds)
        if not self._is_over.is_set():
            self._asked.get()

    def _run_once(self) -> Unmeasured | None:
        rule, step_kind = _TurnRule(self._end_turn, self._is_over), self._task.step_kind
        repeats = bool(step_kind and step_kind.source == "run")
        job = Runner(self._request, rule, repeats=repeats, cancelled=self._is_over)
        if self._request.target is IMPORT_TORCH:
            self._measurer.run(TimeImport(), job, self._launch)
            if not (timed := job.last(Timed)):
                return failure_of(job)
            self._end_turn(timed.seconds)
            return None
        self._measurer.run(self._task, job, self._launch)
        if rule.turn_with_writes is not None:
            # Each process now gets a single turn, which must be worth its start.
            if self._task.turn_seconds and not self._writes:
                self._task = dataclasses.replace(self._task, turn_seconds=_SINGLE_TURN_SECONDS)
            self._writes = True
            self._end_turn(rule.turn_with_writes)
            return None
        if has_failed(job) and not (rule.turns and rule.has_run_out):
            return failure_of(job)
        if not rule.turns:  # all of its steps together are shorter than a turn
            if not self._task.turn_seconds:
                return Unmeasured("error", "it ended before a step could be timed; give it more")
            shorter = _TURN_SECONDS if self._task.turn_seconds > _TURN_SECONDS else 0.0
            self._task = dataclasses.replace(self._task, turn_seconds=shorter)
        return None

    def _launch(self, variables: Mapping[str, str]) -> dict[str, str]:
        malloc = _NO_FRESH_PAGES if self._task.keeps_heap else _SETTLED_MALLOC
        # A server is reused only for the same variables.
        return {**malloc, **variables, "TORCHLEAK_SERVER": str(next(self._servers))}


def _task_for(request: Request, stepping: Stepping) -> TakeTurns:
    step_kind = stepping.step_kind
    can_pin = request.threads == 1 and stepping.device == "cpu" and hasattr(os, "sched_getaffinity")
    cores = sorted(os.sched_getaffinity(0)) if can_pin else []
    return TakeTurns(
        step_kind,
        stepping.process,
        warm_up=min(_WARM_UP_STEPS, stepping.steps - 1),
        turn_seconds=_TURN_SECONDS if step_kind and step_kind.source != "run" else 0.0,
        device=stepping.device,
        core=cores[os.getpid() % len(cores)] if cores else None,
        keeps_heap=request.target.kind == "scenario",
    )


class _TurnRule(StopRule):
    def __init__(self, end_turn: Callable[[float], None], is_over: threading.Event) -> None:
        self.turns = 0
        self.turn_with_writes: float | None = None
        """Its files must be undone before the other side runs, so its process ends with it."""
        self._end_turn, self._is_over = end_turn, is_over
        self._timed: int | None = None
        self._first_bytes = 0

    @property
    def has_run_out(self) -> bool:
        """Whether it ran out of memory. A leak is then timed again from its start."""
        raised = (getattr(message, "exhaustion", None) for _, message in self.job.messages)
        return self.job.killed_for == "memory" or any(raised)

    def answer(self, pid: int, message: Message) -> Reply | None:
        if not isinstance(message, Turn):
            return None
        self._timed = self._timed or pid
        if pid == self._timed and not self.job.is_stopping:
            self.job.stepping.add(pid)
            if message.seconds is not None:
                self.turns += 1
                if self.job.journal and (self.job.journal / CHANGED_FILE).exists():
                    self.turn_with_writes = message.seconds
                    self.job.stop()
                else:
                    with self._others_paused(pid):
                        self._end_turn(message.seconds)
            if self._is_over.is_set() or self._needs_restart(pid):
                self.job.stop()
        return Reply("stop" if self.job.is_stopping else "go_on")

    def _needs_restart(self, pid: int) -> bool:
        if self.job.request.target.kind == "scenario" and self.turns >= _TURNS_PER_PROCESS:
            return True
        with contextlib.suppress(psutil.Error):
            resident = psutil.Process(pid).memory_info().rss
            self._first_bytes = self._first_bytes or resident
            return bool(resident - self._first_bytes > _MOST_GROWTH)
        return False

    @contextlib.contextmanager
    def _others_paused(self, pid: int) -> Iterator[None]:
        """Otherwise a loader's workers would get ahead, and other ranks would take the core.

        With several threads `pid` is paused too: its idle ones spin for longer than a turn.
        """
        with contextlib.ExitStack() as paused:
            for other in self.job.tree.pids() - {0, pid if self.job.request.threads == 1 else 0}:
                with contextlib.suppress(psutil.Error):
                    (process := psutil.Process(other)).suspend()
                    paused.callback(_resume, process)
            yield


def _resume(process: psutil.Process) -> None:
    with contextlib.suppress(psutil.Error):
        process.resume()
