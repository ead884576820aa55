"""The probe inside one process of a watched program. Whatever goes wrong in it, it falls silent."""

from __future__ import annotations

import contextlib
import functools
import os
import platform
import socket
import sys
import time
from types import TracebackType
from typing import Any, Iterator

from torchleak.probe import nullcuda
from torchleak.probe.failure import describe, summarise
from torchleak.probe.observers import identify_process
from torchleak.probe.program.functions import count_calls_of
from torchleak.probe.program.hooks import install_hooks
from torchleak.probe.program.imports import after_import
from torchleak.probe.program.sources import Sources
from torchleak.probe.program.steps import Steps
from torchleak.probe.sampler import Counter
from torchleak.probe.watch.errors import is_the_programs, remove_probe_frames
from torchleak.probe.watch.gauge import Gauge
from torchleak.probe.watch.loops import LightLoops
from torchleak.probe.watch.model_hook import ModelHook
from torchleak.probe.watch.pacing import Pacing
from torchleak.protocol.jobs import SOCKET_FILE, Job, Program
from torchleak.protocol.messages import Environment, Hello, Message, Remarks
from torchleak.protocol.watching import Mishap, Sighting
from torchleak.protocol.wire import encode

_NO_SOURCE = "nothing"
_NO_SIGPIPE = getattr(socket, "MSG_NOSIGNAL", 0)


class Lookout:
    def __init__(self, job: Job, folder: str) -> None:
        assert isinstance(job.workload, Program)
        self._program, self._device, self._folder = job.workload, job.device, folder
        self._steps = Steps(self._on_step, self._program.step.source)
        self._steps.waits_for_calls = False
        self._loops = LightLoops(self._steps, self._harmless, self._post)
        self._pacing = Pacing()
        self._gauge: Gauge | None = None
        self._model_hook: ModelHook | None = None
        self._remarks = Remarks(())

    def install(self) -> None:
        with self._harmless():
            self._post()
            Sources(self._program, self._loops).install()
            after_import("torch", self._on_torch)
            if function := self._program.step.function:
                count_calls_of(function, self._steps, lambda why: self._post(Mishap(why)))
            os.register_at_fork(before=self._before_fork, after_in_child=self._on_fork)
            sys.excepthook = functools.partial(self._on_exception, sys.excepthook)

    @contextlib.contextmanager
    def _harmless(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if is_the_programs(error):
                raise
            if not isinstance(error, (OSError, MemoryError)):  # something ran out, perhaps briefly
                self._steps.only = _NO_SOURCE
                self._post(Mishap(f"the probe failed, and stopped looking: {summarise(error)}"))

    def _post(self, *messages: Message) -> None:
        """Lost if the controller is gone or behind.

        A connection of its own, since the program may close or pass on any that is kept open.
        """
        letter = b"".join(
            map(encode, (Hello(os.getpid(), os.getppid(), sys.executable), *messages))
        )
        try:
            with socket.socket(socket.AF_UNIX) as line:
                line.setblocking(False)
                line.connect(os.path.join(self._folder, SOCKET_FILE))
                line.send(letter, _NO_SIGPIPE)
        except Exception as error:
            if is_the_programs(error):
                raise

    def _on_torch(self, torch: Any) -> None:
        with self._harmless():
            numpy = getattr(sys.modules.get("numpy"), "__version__", None)
            self._post(Environment(str(torch.__version__), platform.python_version(), numpy))
            if self._device == "nullcuda":
                nullcuda.prepare()
            install_hooks(self._steps)
            self._model_hook = ModelHook()

    def _before_fork(self) -> None:
        if self._gauge:
            with self._harmless():
                self._gauge.host.before_fork()

    def _on_fork(self) -> None:
        self._gauge, self._pacing, self._remarks = None, Pacing(), Remarks(())
        self._steps.reset()

    def _on_step(self, counter: Counter) -> None:
        now = time.monotonic()
        if self._pacing.is_due(counter, now):
            started = time.thread_time()
            with self._harmless():
                self._loops.drop_if_too_quick(counter, now)
                if self._model_hook:  # torch has been imported
                    self._model_hook.adjust(counter, now)
                    self._read(counter, now)
            self._pacing.has_read(counter, now, time.thread_time() - started)

    def _read(self, counter: Counter, now: float) -> None:
        data = sys.modules.get("torch.utils.data")
        if data and data.get_worker_info():  # it counts among its parent's children
            self._steps.only = _NO_SOURCE
            return
        gauge = self._open_gauge()
        if values := gauge.read():
            values.update({"step": counter.step, "pass": counter.passes})
            running, process = self._steps.running(), identify_process()
            self._post(Sighting(counter.clock, values, now, running, process, gauge.device_room()))
            if (remarks := Remarks(tuple(gauge.device.notes()))) != self._remarks:
                self._remarks = remarks
                self._post(remarks)

    def _open_gauge(self) -> Gauge:
        self._gauge = self._gauge or Gauge(self._device, self._folder)
        return self._gauge

    def _on_exception(
        self, show: Any, kind: type, error: BaseException, traceback: TracebackType | None
    ) -> None:
        with contextlib.suppress(Exception):
            remove_probe_frames(error)
            traceback = error.__traceback__
            gauge = self._open_gauge()
            gauge.find_device()
            self._post(describe(error, gauge.device))
        show(kind, error, traceback)
