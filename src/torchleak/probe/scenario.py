"""Runs a scenario, and tells an observer of every step."""

from __future__ import annotations

import contextlib
import gc
import importlib
import inspect
import os
import sys
from types import ModuleType
from typing import NoReturn

from torchleak.probe import nullcuda
from torchleak.probe.channel import Channel
from torchleak.probe.devices import Device, open_device
from torchleak.probe.failure import describe, is_out_of_memory
from torchleak.probe.host import open_host
from torchleak.probe.observers import Observer, Setting, announce_torch, open_observer, prepare_for
from torchleak.probe.origin import register_source
from torchleak.probe.sampler import StepCounter
from torchleak.probe.turns import Stopwatch
from torchleak.protocol.jobs import Job, Measure, Scenario, TimeImport
from torchleak.protocol.messages import Failed, MissedTriton, Remarks, Stopped, Timed
from torchleak.trace.steps import StepKind


def run(job: Job, channel: Channel) -> NoReturn:
    assert isinstance(job.workload, Scenario)
    device, observer = Device(), None
    try:
        watch = Stopwatch()
        importlib.import_module("torch")
        seconds = watch.read()
        nullcuda.attach(job, channel.folder, lambda: channel.close(MissedTriton()))
        for name in job.preload:
            with contextlib.suppress(Exception):  # the workload meets the failure where it matters
                importlib.import_module(name)
        gc.freeze()
        announce_torch(channel)
        if isinstance(job.task, TimeImport):
            from torchleak.probe.peak.host_peak import HostPeak  # which imports torch

            channel.close(Timed(seconds, HostPeak().at_import))
        device = open_device(job.device)
        host = open_host()
        if job.task.calibrates:
            host.calibrate()
        prepare_for(job.task)
        host.start_peak()
        device.start_peak()
        observer = open_observer(Setting(job.task, channel, host, device))
        drive(job.workload, device, observer, follows_up=isinstance(job.task, Measure))
    except BaseException as error:
        failure = describe(error, device)
        if observer:
            observer.notice(error)
        channel.send(Remarks(tuple(device.notes()), device.details()))
        channel.close(Failed(**vars(failure)))


def drive(workload: Scenario, device: Device, observer: Observer, *, follows_up: bool) -> NoReturn:
    counter = StepCounter(StepKind("scenario"))
    counter.step = 0
    scenario = LoadedScenario(workload, device.torch_name)
    output: list[object] = []
    release = output.clear
    while observer.tick(counter, release):
        output.append(scenario.step())
        counter.step += 1
    observer.finish(Stopped(_follow_up_fits(scenario, device) if follows_up else None))


class LoadedScenario:
    def __init__(self, workload: Scenario, device: str) -> None:
        # Not its own stem, which could shadow a module; registered, so that pickle finds it.
        module = sys.modules["__scenario__"] = ModuleType("__scenario__")
        module.__file__ = workload.path
        register_source(workload.path, workload.source)
        sys.argv = [workload.path, *workload.arguments]
        sys.path.insert(0, os.path.dirname(workload.path))
        exec(compile(workload.source, workload.path, "exec", dont_inherit=True), vars(module))
        if workload.size == "timing" and isinstance(getattr(module, "SIZES", None), dict):
            module.SIZES["timing"] = module.TIMING_SIZE  # apart, to stay out of the workload's hash
        self.module = module
        self.arguments: tuple[object, ...] = ()
        if hasattr(module, "setup"):
            offered = {"device": device, "variant": workload.variant, "size": workload.size}
            named = inspect.signature(module.setup).parameters
            state = module.setup(
                **{k: v for k, v in offered.items() if k in named and v is not None}
            )
            self.arguments = (state,) if inspect.signature(module.step).parameters else ()

    def step(self) -> object:
        return self.module.step(*self.arguments)


def _follow_up_fits(scenario: LoadedScenario, device: Device) -> bool | None:
    if not hasattr(scenario.module, "follow_up"):
        return None
    output = scenario.step()
    device.empty_cache()
    try:
        scenario.module.follow_up(*scenario.arguments)
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        return False
    finally:
        del output
    return True
