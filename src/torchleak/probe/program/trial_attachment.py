"""The probe inside one process of a trial run: it tells an observer of the steps."""

from __future__ import annotations

import atexit
import builtins
import contextlib
import gc
import importlib
import os
import runpy
import sys
from types import CodeType, ModuleType, TracebackType
from typing import Any, NoReturn, Sequence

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
    load_by_name,
    open_observer,
    prepare_for,
)
from torchleak.probe.origin import register_libraries
from torchleak.probe.program.attachment import Attachment, is_loader_worker
from torchleak.probe.program.imports import after_import
from torchleak.probe.program.loops import Loops
from torchleak.probe.program.script import Script
from torchleak.probe.sampler import StepCounter
from torchleak.probe.watch.attachment import WatchAttachment
from torchleak.protocol.jobs import Job, Measure, Program, Watch
from torchleak.protocol.messages import (
    Failed,
    Message,
    MissedTriton,
    Progress,
    ScriptEnded,
    Stopped,
)
from torchleak.trace.steps import TRAINING, Identity, StepKind


def attach(folder: str) -> None:
    job = read_job(folder)
    report_writes(job.guard, folder)
    if isinstance(job.task, Watch):
        WatchAttachment(job, folder).install()
    elif isinstance(job.workload, Program):
        TrialAttachment(job, folder).install()


class TrialAttachment(Attachment):
    def __init__(self, job: Job, folder: str) -> None:
        super().__init__(job, folder)
        self._channel: Channel | None = Channel(folder)
        self._device = Device()
        self._observer: Observer | None = None
        self._is_silent = False
        self._identity = Identity()

    def install(self) -> None:
        sys.path.extend(self.job.package_dirs)
        register_libraries(*self.job.package_dirs)
        self.join(Loops(self.steps), self._run_main)

    @property
    def channel(self) -> Channel:
        if self._channel is None:
            self._channel = Channel(self.folder)
            announce_torch(self._channel)
        return self._channel

    def tell(self, message: Message) -> None:
        self.channel.send(message)

    def on_torch(self, torch: Any) -> None:
        announce_torch(self.channel)
        if self.job.device == "auto":
            report_gpu_use(self.tell)
        super().on_torch(torch)
        self._open_host()
        # multiprocessing removes its folder only when a process exits in good order.
        after_import("multiprocessing.process", self._keep_temporary_files_with_the_job)
        prepare_for(self.job.task)
        if isinstance(self.job.task, Measure):
            load_by_name("explain.leftovers:watch_first_collections")(self.host)

    def _keep_temporary_files_with_the_job(self, processes: Any) -> None:
        processes.current_process()._config.setdefault("tempdir", self.folder)

    def _open_host(self) -> Host:
        self.host = open_host()
        if self.job.task.calibrates:
            self.host.calibrate()
        self.host.start_peak()
        return self.host

    def on_fork(self) -> None:
        self._channel = self._observer = None
        super().on_fork()

    def on_missing_function(self, reason: str) -> None:
        self.channel.close(Failed(reason))

    def on_missed_triton(self) -> None:
        (self._channel or Channel(self.folder)).close(MissedTriton())

    def on_step(self, counter: StepCounter) -> None:
        task = self.job.task
        if self._is_silent or not self._device.can_be_read():
            return
        if counter.step <= 0:  # it may have joined a process group since the last kind of step
            self._identity = identify_process()
            if self.job.guard and counter.step_kind.source in TRAINING:
                mark_as_trained(self.job.guard)
        if not task.wants(counter.step_kind, self._identity):
            if counter.step & (counter.step - 1) == 0 or counter.step_kind.source != "loop":
                self.channel.send(Progress())
            return
        observer = self._observer or self._open_observer()
        if observer and not observer.tick(counter):
            self.steps.is_over = self._is_silent = True
            with contextlib.suppress(Interrupted):  # the signal reaches it as it would unwatched
                observer.finish(Stopped())

    def _open_observer(self) -> Observer | None:
        if "torch" not in sys.modules and self.program.source is not None:
            importlib.import_module("torch")  # the result names its version, used or not
        if "torch" not in sys.modules:
            return None
        if is_loader_worker():
            self._is_silent = True
            return None
        try:
            # Only now: the program may have had to choose its GPU, or to fork, first.
            self._device = open_device(self.job.device, for_program=True)
        except DeviceAbsent as absent:
            self.channel.close(Failed(**vars(describe(absent, self._device))))
        host = self.host or self._open_host()
        self._observer = open_observer(
            Setting(self.job.task, self.channel, host, self._device, self.steps.running)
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
        self.steps.only = "run"
        observer = self._observer or self._open_observer()
        assert observer is not None
        gc.unfreeze()
        script.warm_up()
        counter = StepCounter(StepKind("run"))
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

    def on_exception(
        self, show: Any, kind: type, error: BaseException, traceback: TracebackType | None
    ) -> None:
        with contextlib.suppress(Exception):
            self.channel.send(self._describe(error))
        show(kind, error, traceback)

    def _describe(self, error: BaseException) -> Any:
        self.steps.thread.is_in_call = True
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
        is_tried = is_out_of_memory(error) or self.job.device == "nullcuda"  # which always works
        self._device = open_device(self.job.device, tried=is_tried)
        self._observer = open_observer(
            Setting(self.job.task, self.channel, self.host or self._open_host(), self._device)
        )


def run_script(arguments: Sequence[str], folder: str) -> NoReturn:
    """In a fork of the server, which has imported torch, as Python itself would run it."""
    sys.argv = list(arguments)
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main)["__builtins__"] = builtins
    atexit._clear()  # the server's own, which would remove what its later forks need
    status = 1
    try:
        attach(folder)
        sys.path.insert(0, arguments[0])
        runpy._run_module_as_main("__main__", alter_argv=False)  # type: ignore[attr-defined]
        status = 0
    except SystemExit as leaving:  # from a process that the script forked
        status = leaving.code if isinstance(leaving.code, int) else int(leaving.code is not None)
    except BaseException:
        sys.excepthook(*sys.exc_info())
    atexit._run_exitfuncs()
    os._exit(status)
