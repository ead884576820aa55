"""Whoever is told of a workload's steps, and the one that takes a verdict's readings."""

from __future__ import annotations

import atexit
import contextlib
import importlib
import os
import platform
import resource
import sys
import time
from dataclasses import dataclass
from typing import Any, Callable, NoReturn

from torchleak.probe import captures
from torchleak.probe.census import take_census
from torchleak.probe.channel import Channel, rank_from_launcher
from torchleak.probe.devices import Device
from torchleak.probe.host import Host
from torchleak.probe.meter import Meter
from torchleak.probe.sampler import Sampler, StepCounter
from torchleak.probe.segments import allocator_segments
from torchleak.protocol.jobs import FOLDER_VARIABLE, Measure, Task
from torchleak.protocol.messages import (
    CensusTaken,
    Environment,
    Failed,
    Peaks,
    Progress,
    Reading,
    Remarks,
    Segments,
    Stopped,
)
from torchleak.trace.steps import Identity, LoopProgress
from torchleak.verdict.thresholds import MIN_STEPS, WARM_UP_STEPS

Release = Callable[[], object]


@dataclass(frozen=True)
class Setting:
    """What an observer has to work with."""

    task: Any
    channel: Channel
    host: Host
    device: Device
    running: Callable[[], tuple[LoopProgress, ...]] = tuple


class Observer:
    """Is told of a workload's steps. This one measures nothing, and only shows that it runs."""

    def __init__(self, setting: Setting) -> None:
        self.channel, self.device = setting.channel, setting.device

    def tick(self, counter: StepCounter, release: Release | None = None) -> bool:
        """Called before the first step and after each. False means: call `finish` now."""
        self.channel.send(Progress())
        if release:
            release()
        return True

    def end_if_unmeasured(self) -> None:
        """A counter that stands still would pass for a healthy program."""
        if reason := self.device.why_unmeasured():
            self.channel.close(Failed(reason, lack="device"))

    def finish(self, stopped: Stopped) -> NoReturn:
        """Called while the workload's objects are still alive. Nothing runs after it."""
        self.channel.close(stopped)

    def notice(self, error: BaseException) -> None:
        """The workload has raised it, and its frames are still alive."""


def open_observer(setting: Setting) -> Observer:
    observer: Observer = load_by_name(setting.task.observer)(setting)
    return observer


def prepare_for(task: Task) -> None:
    if task.at_import:
        load_by_name(task.at_import)(task)


def load_by_name(name: str) -> Any:
    """`module:attribute` in the probe, imported only now: most such modules need torch."""
    module, _, attribute = name.partition(":")
    return getattr(importlib.import_module(f"torchleak.probe.{module}"), attribute)


def describe_environment() -> Environment:
    numpy = getattr(sys.modules.get("numpy"), "__version__", None)
    return Environment(str(sys.modules["torch"].__version__), platform.python_version(), numpy)


def announce_torch(channel: Channel) -> None:
    channel.send(describe_environment())
    captures.follow(sys.modules["torch"])
    if FOLDER_VARIABLE not in os.environ:  # a program keeps the limit that it would have
        _allow_more_descriptors()


def _allow_more_descriptors() -> None:
    """So that a scenario's cache of them can level off as under a service's usual limit."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 10_240 if hard == resource.RLIM_INFINITY else min(hard, 10_240)
    if 0 <= soft < wanted:
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def identify_process() -> Identity:
    distributed: Any = sys.modules.get("torch.distributed")
    joined = distributed and distributed.is_available() and distributed.is_initialized()
    multiprocessing = sys.modules.get("multiprocessing.process")
    return Identity(
        distributed.get_rank() if joined else rank_from_launcher(),
        str(multiprocessing.current_process().name) if multiprocessing else Identity.name,
    )


class Measurement(Observer):
    """Streams each reading, so that the controller can judge a run that it had to kill."""

    def __init__(self, setting: Setting) -> None:
        super().__init__(setting)
        self._task: Measure = setting.task
        self._host, self._running = setting.host, setting.running
        meter = Meter(self._host, self.device, self._send_segments)
        self._sampler = Sampler(meter, self._task.limits)
        self._most_stranded = -1
        self._remarks = Remarks(())
        self._has_peak = False
        self._leftovers: tuple[str, ...] = ()
        self._first_garbage: tuple[str, ...] = ()
        self._is_in_first_steps = self._awaits_end = FOLDER_VARIABLE in os.environ  # a program
        atexit.register(self._note_end, os.getpid())

    def tick(self, counter: StepCounter, release: Release | None = None) -> bool:
        is_run = counter.step_kind.source == "run"
        if is_run:  # before it is released
            self._note_leftovers()
        values = self._sampler.sample(counter, release)
        if self._is_in_first_steps:
            self._is_in_first_steps = not is_run and counter.step < WARM_UP_STEPS
            self._first_garbage = load_by_name("explain.leftovers:notes_on_first_collections")(
                has_ended=is_run, is_last=not self._is_in_first_steps
            )
        if values is None:
            return self._goes_on(counter.step_kind.source == "loop" or not self.channel.is_stopping)
        self.end_if_unmeasured()
        if counter.step <= MIN_STEPS and not self._has_peak:
            # Over a fixed count of steps, so that a leak's peak is comparable.
            self.channel.send(
                Peaks(self._host.peak(), self.device.peak(), self.device.free_bytes())
            )
            self._has_peak = counter.step == MIN_STEPS and counter.step_kind.source != "loop"
        self._send_news()
        reading = Reading(
            counter.step_kind, values, time.monotonic(), self._running(), identify_process()
        )
        with self._sampler.waiting.for_the_probe():
            reply = self.channel.ask(reading)
            if reply.action == "census":
                reply = self.channel.ask(CensusTaken(take_census(counter, reply.depth, self._host)))
        self._host.measured_apart = reply.measured_apart
        return self._goes_on(reply.action != "stop")

    def _goes_on(self, does: bool) -> bool:
        """What a program holds when it is stopped is not what it ends with."""
        self._awaits_end &= does
        return does

    def _note_leftovers(self) -> None:
        if self._awaits_end:
            self._awaits_end = False
            with contextlib.suppress(RuntimeError):  # a device that has failed raises again
                self._leftovers = load_by_name("explain.leftovers:notes_on_leftovers")(self.device)

    def _note_end(self, pid: int) -> None:
        """A command's program exits by itself, and `finish` is not called."""
        if pid == os.getpid():
            with contextlib.suppress(Exception):
                self._note_leftovers()
                self._send_news()

    def finish(self, stopped: Stopped) -> NoReturn:
        self._note_leftovers()
        self._send_news()
        self.channel.close(stopped)

    def notice(self, error: BaseException) -> None:
        self._awaits_end = False
        self._send_news()
        if self.device.caches:
            self._send_segments(self._most_stranded)

    def _send_news(self) -> None:
        notes = (*self._leftovers, *self._first_garbage, *self._host.notes, *self.device.notes())
        remarks = Remarks(notes, {**self._host.details, **self.device.details()})
        if remarks != self._remarks:
            self._remarks = remarks
            self.channel.send(remarks)

    def _send_segments(self, stranded: int) -> None:
        is_wanted = self._task.segments and self.device.torch_name == "cuda"
        if is_wanted and stranded >= self._most_stranded:
            self._most_stranded = stranded
            self.channel.send(Segments(allocator_segments()))
