"""Runs a workload a few steps at a time, whenever the controller says that it is its turn."""

from __future__ import annotations

import atexit
import contextlib
import os
import resource
import threading
import time

from torchleak.probe.channel import Channel
from torchleak.probe.devices import open_device
from torchleak.probe.observers import Observer, Release, Setting, identify_process
from torchleak.probe.processes import has_children
from torchleak.probe.sampler import StepCounter
from torchleak.protocol.jobs import FOLDER_VARIABLE, TakeTurns
from torchleak.protocol.messages import Progress, Turn


class Stopwatch:
    """Wall time. On cpu it leaves out the time for which other work had the core."""

    def __init__(self, device: str = "cpu") -> None:
        self._is_on_cpu = device == "cpu"
        self._waits, self._queued = _waits(), _seconds_queued()
        self._cpu, self.started = time.process_time(), time.perf_counter()

    def read(self) -> float:
        wall, cpu = time.perf_counter() - self.started, time.process_time() - self._cpu
        if not self._is_on_cpu:  # a GPU works on while we are kept from the core
            return wall
        if _waits() == self._waits:
            return min(wall, cpu) or wall
        # CPU time would miss a sleep, a disk or a loader's workers.
        return max(wall - (_seconds_queued() - self._queued), min(wall, cpu))


def _waits() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw


def _seconds_queued() -> float:
    """How long the main thread has been ready to run with no core free. Only Linux tells."""
    try:
        with open("/proc/self/schedstat", "rb", buffering=0) as file:
            return int(file.read().split()[1]) / 1e9
    except OSError:
        return 0.0


class _HeapWarmer:
    """Touches the heap that a leak will grow into, before its turn.

    A virtual machine hands free pages back to its host, so a first touch varies fivefold in cost.
    """

    def __init__(self) -> None:
        self._bytes = 0
        self.count_from_here()

    def count_from_here(self) -> None:
        self._faults = _page_faults()

    def prepare(self) -> None:
        # Doubled, since an aligned block does not fit the hole that one of the same size has left.
        self._bytes += 2 * (_page_faults() - self._faults) * resource.getpagesize()
        with contextlib.suppress(MemoryError):  # the step may still fit
            bytearray(self._bytes)
        self.count_from_here()


def _page_faults() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt


class TurnTaker(Observer):
    def __init__(self, setting: Setting) -> None:
        super().__init__(setting)
        self._task: TakeTurns = setting.task
        self._watch: Stopwatch | None = None
        self._first_step = 0
        self._heap_warmer = _HeapWarmer()

    def tick(self, counter: StepCounter, release: Release | None = None) -> bool:
        self.device.synchronize()
        watch, seconds = self._watch, None
        if watch and time.perf_counter() - watch.started >= self._task.turn_seconds:
            seconds = watch.read() / (counter.step - self._first_step)
        if release:
            release()
        if counter.step < self._task.warm_up:
            self.channel.send(Progress())
            self._heap_warmer.count_from_here()
            return True
        if watch and seconds is None:
            return True
        if not watch:
            _pin_to(self._task.core)
        if self._task.keeps_heap:
            self._heap_warmer.prepare()
        if self.channel.ask(Turn(seconds)).action == "stop":
            return False
        self._first_step, self._watch = counter.step, Stopwatch(self._task.device)
        return True


def _pin_to(core: int | None) -> None:
    """Cores differ in speed, so every side that needs only one core is pinned to the same one."""
    if core is not None and threading.active_count() == 1 and not has_children():
        cores = os.sched_getaffinity(0)
        if core in cores:
            os.sched_setaffinity(0, {core})
            os.register_at_fork(after_in_child=lambda: os.sched_setaffinity(0, cores))


def time_whole_run(task: TakeTurns) -> None:
    if identify_process() != task.process:
        return
    channel, watch = Channel(os.environ[FOLDER_VARIABLE]), Stopwatch(task.device)

    def report() -> None:
        with contextlib.suppress(Exception):  # the program has failed, and says so itself
            open_device(task.device, tried=True).synchronize()
            channel.ask(Turn(watch.read()))

    atexit.register(report)
