"""The probe inside one Python process of a program: joins the step sources to an observer."""

from __future__ import annotations

import contextlib
import functools
import gc
import importlib
import os
import sys
from types import CodeType, TracebackType
from typing import Any, NoReturn

from torchleak.probe import nullcuda
from torchleak.probe.channel import Channel, Interrupted, read_job
from torchleak.probe.devices import Device, DeviceAbsent, open_device
from torchleak.probe.failure import describe, is_out_of_memory, summarise
from torchleak.probe.gpu_use import report_gpu_use
from torchleak.probe.guard import mark_as_trained, report_writes
from torchleak.probe.host import Host, open_host
from torchleak.probe.observers import (
    Observer,
    Setting,
    announce_torch,
    identify_process,
    open_observer,
    prepare_for,
)
from torchleak.probe.origin import register_libraries
from torchleak.probe.program.functions import count_calls_of
from torchleak.probe.program.hooks import install_hooks
from torchleak.probe.program.imports import after_import
from torchleak.probe.program.loops import Loops
from torchleak.probe.program.script import Script
from torchleak.probe.program.sources import Sources
from torchleak.probe.program.steps import Steps
from torchleak.probe.sampler import Counter
from torchleak.probe.watch.lookout import Lookout
from torchleak.protocol.jobs import Identity, Job, Program
from torchleak.protocol.messages import Failed, Progress, ScriptEnded, Stopped
from torchleak.protocol.watching import Watch
from torchleak.verdict.series import TRAINING, Clock


def attach(folder: str) -> None:
    job = read_job(folder)
    report_writes(job.guard, folder)
    if isinstance(job.task, Watch):
        Lookout(job, folder).install()
    elif isinstance(job.workload, Program):
        _Attachment(job, job.workload, folder).install()


class _Attachment:
    def __init__(self, job: Job, program: Program, folder: str) -> None:
        self._job, self._program, self._folder = job, program, folder
        self._steps = Steps(self._on_step, program.step.source)
        self._channel: Channel | None = Channel(folder)
        self._host: Host | None = None
        self._device = Device()
        self._observer: Observer | None = None
        self._is_silent = False
        self._identity = Identity()

    def install(self) -> None:
        sys.path.extend(self._job.package_dirs)
        register_libraries(*self._job.package_dirs)
        Sources(self._program, Loops(self._steps)).install(self._run_main)
        after_import("torch", self._on_torch)
        if self._program.step.function:
            count_calls_of(
                self._program.step.function,
                self._steps,
                lambda reason: self.channel.close(Failed(reason)),
            )
        os.register_at_fork(before=self._before_fork, after_in_child=self._on_fork)
        sys.excepthook = functools.partial(self._on_exception, sys.excepthook)

    @property
    def channel(self) -> Channel:
        if self._channel is None:
            self._channel = Channel(self._folder)
            announce_torch(self._channel)
        return self._channel

    def _on_torch(self, torch: Any) -> None:
        announce_torch(self.channel)
        if self._job.device == "nullcuda":
            nullcuda.prepare()
        if self._job.device == "auto":
            report_gpu_use(lambda message: self.channel.send(message))
        self._open_host()
        install_hooks(self._steps)
        # multiprocessing removes its folder only when a process exits in good order.
        after_import("multiprocessing.process", self._keep_temporary_files_with_the_job)
        prepare_for(self._job.task)

    def _keep_temporary_files_with_the_job(self, processes: Any) -> None:
        processes.current_process()._config.setdefault("tempdir", self._folder)

    def _open_host(self) -> Host:
        self._host = open_host()
        if self._job.task.calibrates:
            self._host.calibrate()
        self._host.start_peak()
        return self._host

    def _before_fork(self) -> None:
        if self._host:
            self._host.before_fork()

    def _on_fork(self) -> None:
        self._channel = self._host = self._observer = None
        self._steps.reset()

    def _on_step(self, counter: Counter) -> None:
        task = self._job.task
        if self._is_silent or not self._device.can_be_read():
            return
        if counter.step <= 0:  # a process group may have been joined since the last clock began
            self._identity = identify_process()
            if self._job.guard and counter.clock.source in TRAINING:
                mark_as_trained(self._job.guard)
        if not task.wants(counter.clock, self._identity):
            if counter.step & (counter.step - 1) == 0 or counter.clock.source != "loop":
                self.channel.send(Progress())
            return
        observer = self._observer or self._open_observer()
        if observer and not observer.tick(counter):
            self._steps.is_over = self._is_silent = True
            with contextlib.suppress(Interrupted):  # the signal reaches it as it would unwatched
                observer.finish(Stopped())

    def _open_observer(self) -> Observer | None:
        if "torch" not in sys.modules and self._program.source is not None:
            importlib.import_module("torch")  # the result names its version, used or not
        if "torch" not in sys.modules:
            return None
        data = sys.modules.get("torch.utils.data")
        if data and data.get_worker_info():  # it counts among its parent's children
            self._is_silent = True
            return None
        try:
            # Only now: the program may have had to choose its GPU, or to fork, first.
            self._device = open_device(self._job.device, for_program=True)
        except DeviceAbsent as absent:
            self.channel.close(Failed(**vars(describe(absent, self._device))))
        host = self._host or self._open_host()
        self._observer = open_observer(
            Setting(self._job.task, self.channel, host, self._device, self._steps.running)
        )
        return self._observer

    def _run_main(self, code: CodeType) -> None:
        if os.getpgrp() != os.getpid():  # the program has started its own file again
            exec(code, vars(sys.modules["__main__"]))
            return
        script, pid = Script(code), os.getpid()
        try:
            script.run()
            importlib.import_module("torch")
            if self.channel.ask(ScriptEnded()).action == "repeat":
                self._repeat(script)
            if self._observer:
                self._observer.finish(Stopped())
        except BaseException as error:
            if os.getpid() != pid or isinstance(error, Interrupted):
                raise
            self.channel.close(Failed(**vars(self._describe(error))))

    def _repeat(self, script: Script) -> NoReturn:
        self._steps.only = "run"
        observer = self._observer or self._open_observer()
        assert observer is not None
        gc.unfreeze()
        script.warm_up()
        counter = Counter(Clock("run"))
        counter.step, release = 0, script.release
        while observer.tick(counter, release):
            try:
                script.run()
            except Exception as error:
                if counter.step or is_out_of_memory(error):
                    raise
                observer.finish(Stopped(cannot_repeat=summarise(error)))
            counter.step += 1
        observer.finish(Stopped())

    def _on_exception(
        self, show: Any, kind: type, error: BaseException, traceback: TracebackType | None
    ) -> None:
        with contextlib.suppress(Exception):
            self.channel.send(self._describe(error))
        show(kind, error, traceback)

    def _describe(self, error: BaseException) -> Any:
        self._steps.thread.is_in_call = True
        if self._observer is None and "torch" in sys.modules:
            try:
                self._open_observer_after(error)
            except DeviceAbsent as absent:
                return describe(absent, self._device)
        failure = describe(error, self._device)
        if self._observer:
            self._observer.notice(error)
        return failure

    def _open_observer_after(self, error: BaseException) -> None:
        """A full device has no room for the tensor with which it is tried."""
        self._device = open_device(self._job.device, tried=is_out_of_memory(error))
        self._observer = open_observer(
            Setting(self._job.task, self.channel, self._host or self._open_host(), self._device)
        )
