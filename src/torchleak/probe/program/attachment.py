"""Joins the probe to one Python process of a program: to its loops, torch, forks and exceptions."""

from __future__ import annotations

import functools
import os
import sys
from abc import ABC, abstractmethod
from types import CodeType, TracebackType
from typing import Any, Callable

from torchleak.probe import nullcuda
from torchleak.probe.host import Host
from torchleak.probe.nullcuda.groups import Groups
from torchleak.probe.program.functions import count_calls_of
from torchleak.probe.program.hooks import install_hooks
from torchleak.probe.program.imports import after_import
from torchleak.probe.program.loops import Loops
from torchleak.probe.program.sources import Sources
from torchleak.probe.program.steps import Steps
from torchleak.probe.sampler import StepCounter
from torchleak.protocol.jobs import Job, Program
from torchleak.protocol.messages import Message


class Attachment(ABC):
    """A trial run's processes ask the controller and wait. A watched job's only send."""

    def __init__(self, job: Job, folder: str) -> None:
        assert isinstance(job.workload, Program)
        self.job, self.program, self.folder = job, job.workload, folder
        self.steps = Steps(self.on_step, self.program.step.source)
        self.host: Host | None = None
        self._groups = Groups(folder, self.tell) if job.device == "nullcuda" else None

    def join(self, loops: Loops, run_main: Callable[[CodeType], None] | None = None) -> None:
        Sources(self.program, loops).install(run_main)
        if self._groups:
            self._groups.install()
        nullcuda.attach(self.job, self.folder, self.on_missed_triton)
        after_import("torch", self.on_torch)
        if function := self.program.step.function:
            count_calls_of(function, self.steps, self.on_missing_function)
        os.register_at_fork(before=self.before_fork, after_in_child=self.on_fork)
        sys.excepthook = functools.partial(self.on_exception, sys.excepthook)

    def on_torch(self, torch: Any) -> None:
        if self.job.device == "nullcuda":
            nullcuda.prepare()
        if self._groups:
            self._groups.prepare(torch)
        install_hooks(self.steps)

    def before_fork(self) -> None:
        if self.host:
            self.host.before_fork()

    def on_fork(self) -> None:
        self.host = None
        self.steps.reset()

    @abstractmethod
    def tell(self, message: Message) -> None: ...

    @abstractmethod
    def on_step(self, counter: StepCounter) -> None: ...

    @abstractmethod
    def on_missing_function(self, reason: str) -> None: ...

    @abstractmethod
    def on_missed_triton(self) -> None: ...

    @abstractmethod
    def on_exception(
        self, show: Any, kind: type, error: BaseException, traceback: TracebackType | None
    ) -> None: ...


def is_loader_worker() -> bool:
    """Such a process takes no steps of its own: it counts among its parent's children."""
    data = sys.modules.get("torch.utils.data")
    return bool(data and data.get_worker_info())
