"""Follows resident memory and malloc's free room, and leaves the heap and the collector alone."""

from __future__ import annotations

import mmap
import os
import time
from array import array
from typing import NoReturn

from torchleak.probe.heaps import Heap, open_heap
from torchleak.probe.libc import LIBC
from torchleak.probe.observers import Observer, Release, Setting
from torchleak.probe.sampler import StepCounter, next_stride
from torchleak.protocol.jobs import FollowResident
from torchleak.protocol.messages import Followed, Progress, Stopped
from torchleak.support.units import MIB

_COLUMNS = ("step", "rss", "heap", "free")
_MOST_READINGS = 1024
# Holes that add up to this little in so many steps are below what a verdict can see.
_CALM_BYTES, _CALM_STEPS = 4 * MIB, 400
_LEAST_STEPS = 10
_STEPS_BETWEEN_TRIES, _LAST_TRY = 40, 250
_BLOCK_SIZES = (1016, 120, 24)


def _use_up_free_blocks(heap: Heap) -> None:
    """The probe's own start leaves many. They would take what steps keep, so no hole would form."""
    for size in _BLOCK_SIZES:
        taken = heap.read()[1]
        while heap.read()[1] == taken:
            for _ in range(16):
                LIBC["malloc"](size)
    for size in range(24, 121, 16):  # and those in the thread's cache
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
        self._count = self._next_step = 0
        self._next_try = 1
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
        # Whether holes begin depends on how the heap lies, so a calm one is made to lie anew.
        if self._heap and self._next_try <= step <= _LAST_TRY and self._gained() < _CALM_BYTES:
            _use_up_free_blocks(self._heap)
            self._next_try = step + _STEPS_BETWEEN_TRIES
        used, taken = self._heap.read() if self._heap else (0, 0)
        for name, value in zip(_COLUMNS, (step, self._resident(), used, taken - used)):
            self._table[name][self._count] = value
        self._count += 1
        self._next_step = min(task.steps, step + max(next_stride(step), task.steps // 500))
        gained = self._gained()
        is_calm = step >= _CALM_STEPS and gained < _CALM_BYTES
        return (
            step < task.steps and now < self._deadline and gained < task.most_bytes and not is_calm
        )

    def _gained(self) -> int:
        resident, last = self._table["rss"], max(0, self._count - 1)
        return resident[last] - resident[min(last, _LEAST_STEPS)]

    def _resident(self) -> int:
        """Read in a piece so small that Python's own pools hold it."""
        _, resident, of_files, *_ = os.pread(self._statm, 200, 0).split()
        return (int(resident) - int(of_files)) * mmap.PAGESIZE

    def finish(self, stopped: Stopped) -> NoReturn:
        table = {name: list(column[: self._count]) for name, column in self._table.items()}
        self.channel.close(Followed(table))
