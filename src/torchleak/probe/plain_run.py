"""Follows resident memory and malloc's free room, and leaves the heap and the collector alone."""

from __future__ import annotations

import mmap
import os
import random
import time
from array import array
from typing import NoReturn

from torchleak.probe.heaps import open_heap
from torchleak.probe.libc import LIBC
from torchleak.probe.observers import Observer, Release, Setting
from torchleak.probe.sampler import StepCounter, next_stride
from torchleak.protocol.jobs import FollowResident
from torchleak.protocol.messages import Followed, Progress, Stopped
from torchleak.support.units import MIB

_COLUMNS = ("step", "rss", "heap", "free")
_MOST_READINGS = 1024
# Holes that add up to this little in so many steps are below what a verdict can see.
_CALM_BYTES, _CALM_STEPS, _CALM_READINGS = 4 * MIB, 400, 50
_STEPS_OF_A_BURST, _LAST_BURST = 15, 50
_LEAST_STEPS = 10


def _scatter_blocks(seed: int) -> None:
    """Another layout of the heap, as another start of the program might have."""
    chance = random.Random(seed)
    for _ in range(chance.randrange(3000)):
        LIBC["malloc"](chance.randrange(24, 1500))


def _empty_thread_cache() -> None:
    """A hole begins when a scrap beside a block is cached, and so keeps it from merging.

    The holes end once the cache is full again, but their burst shows that the program is prone.
    """
    for size in range(24, 121, 16):
        for _ in range(8):
            LIBC["malloc"](size)


class ResidentFollower(Observer):
    def __init__(self, setting: Setting) -> None:
        super().__init__(setting)
        self._task: FollowResident = setting.task
        self._heap = open_heap()
        # Allocated once: whatever is kept between steps would itself make holes.
        self._table = {name: array("q", [0]) * _MOST_READINGS for name in _COLUMNS}
        self._statm = os.open("/proc/self/statm", os.O_RDONLY)
        self._count = self._next_step = self._next_burst = 0
        self._next_sign_of_life = 0.0
        self._deadline = float("inf")

    def tick(self, counter: StepCounter, release: Release | None = None) -> bool:
        if release:
            release()
        step, task, now = counter.step, self._task, time.monotonic()
        if now >= self._next_sign_of_life:
            self._next_sign_of_life = now + 1
            self.channel.send(Progress())
        if step < self._next_step and now < self._deadline:
            return True
        if step == 1:
            self._deadline = now + task.seconds
        # Only early on, since the second half of the run is what is judged.
        is_early = step <= task.steps / 10 and self._deadline - now > 0.9 * task.seconds
        if step == 0 and task.layout:
            _scatter_blocks(task.layout)
        is_due = step == 1 or (is_early and self._next_burst <= step <= _LAST_BURST)
        if is_due and task.layout == 1:
            _empty_thread_cache()
            self._next_burst = step + _STEPS_OF_A_BURST
        used, taken = self._heap.read() if self._heap else (0, 0)
        for name, value in zip(_COLUMNS, (step, self._resident(), used, taken - used)):
            self._table[name][self._count] = value
        self._count += 1
        self._next_step = min(task.steps, step + max(next_stride(step), task.steps // 500))
        resident = self._table["rss"]
        gained = resident[self._count - 1] - resident[min(self._count - 1, _LEAST_STEPS)]
        recent = resident[self._count - 1] - resident[max(0, self._count - _CALM_READINGS)]
        is_calm = step >= _CALM_STEPS and recent < _CALM_BYTES
        return (
            step < task.steps and now < self._deadline and gained < task.most_bytes and not is_calm
        )

    def _resident(self) -> int:
        """Read in a piece so small that Python's own pools hold it."""
        _, resident, of_files, *_ = os.pread(self._statm, 200, 0).split()
        return (int(resident) - int(of_files)) * mmap.PAGESIZE

    def finish(self, stopped: Stopped) -> NoReturn:
        table = {name: list(column[: self._count]) for name, column in self._table.items()}
        self.channel.close(Followed(table))
