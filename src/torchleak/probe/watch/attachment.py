"""The probe inside one process of a watched program. Whatever goes wrong in it, it falls silent."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import socket
import sys
import threading
import time
import traceback as tracebacks
from types import TracebackType
from typing import Any, Iterator

from torchleak.probe import allocator, captures, internals
from torchleak.probe.devices import DeviceAbsent
from torchleak.probe.failure import (
    describe,
    failed_request,
    is_out_of_memory,
    is_the_programs,
    remove_probe_frames,
    request_at,
    summarise,
)
from torchleak.probe.observers import describe_environment, identify_process
from torchleak.probe.program import compiler
from torchleak.probe.program.attachment import Attachment, is_loader_worker
from torchleak.probe.sampler import StepCounter
from torchleak.probe.watch.gauge import Gauge
from torchleak.probe.watch.looker import Looker
from torchleak.probe.watch.loops import LightLoops
from torchleak.probe.watch.pacing import ModelHook, Pacing
from torchleak.protocol.jobs import MISSED_TRITON_FILE, SOCKET_FILE, Job
from torchleak.protocol.messages import Hello, Message, ProbeFailed, Reading, Remarks
from torchleak.protocol.wire import encode

_NO_SOURCE = "nothing"
_NO_SIGPIPE = getattr(socket, "MSG_NOSIGNAL", 0)


class WatchAttachment(Attachment):
    def __init__(self, job: Job, folder: str) -> None:
        super().__init__(job, folder)
        self.steps.waits_for_calls = False
        self._loops = LightLoops(self.steps, self._harmless, self._post)
        self._pacing = Pacing()
        self._gauge: Gauge | None = None
        self._model_hook: ModelHook | None = None
        self._remarks = Remarks(())
        self._looker: Looker | None = None

    def install(self) -> None:
        with self._harmless():
            self._post()
            sys.path.extend(self.job.package_dirs)
            self.join(self._loops)

    @contextlib.contextmanager
    def _harmless(self) -> Iterator[None]:
        try:
            yield
        except DeviceAbsent as absent:
            self.steps.only = _NO_SOURCE
            self._post(ProbeFailed(str(absent)))
        except Exception as error:
            if is_the_programs(error):
                raise
            if not isinstance(error, (OSError, MemoryError)):  # something ran out, perhaps briefly
                self.steps.only = _NO_SOURCE
                self._post(
                    ProbeFailed(f"the probe failed, and stopped looking: {summarise(error)}")
                )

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
                line.connect(os.path.join(self.folder, SOCKET_FILE))
                line.send(letter, _NO_SIGPIPE)
        except Exception as error:
            if is_the_programs(error):
                raise

    def tell(self, message: Message) -> None:
        self._post(message)

    def on_torch(self, torch: Any) -> None:
        with self._harmless():
            self._post(describe_environment())
            super().on_torch(torch)
            captures.follow(torch)
            self._model_hook = ModelHook()
            self._looker = Looker(self.folder, lambda: bool(self.steps.calls))
            threading.excepthook = functools.partial(self._on_thread_error, threading.excepthook)
            if internals.on_out_of_memory.get():
                compiler.hide(WatchAttachment._on_refusal)
                compiler.never_compile(self, "_look_at_refusal")
                internals.when_cuda_starts(self._follow_refusals)

    def _follow_refusals(self) -> None:
        """A framework that catches the error may empty the device before it passes it on."""
        with self._harmless():
            if allocator.backend(sys.modules["torch.cuda"]) == "native":
                internals.on_out_of_memory(self._on_refusal)

    def _on_refusal(self, gpu: int, size: int, *totals: int) -> None:
        self._look_at_refusal(size)

    def _look_at_refusal(self, size: int) -> None:
        with self._harmless():
            if self._looker:
                # A backward pass has a thread of its own, with none of the user's frames.
                frames = (sys._getframe(), sys._current_frames().get(self._looker.main))
                stacks = (tracebacks.walk_stack(frame) for frame in frames if frame)
                failed = request_at(size, itertools.chain(*stacks))
                del frames, stacks  # this frame is among them, which would be a cycle
                self._looker.look_at_failure(failed)

    def before_fork(self) -> None:
        with self._harmless():
            super().before_fork()

    def on_fork(self) -> None:
        self._gauge, self._pacing, self._remarks = None, Pacing(), Remarks(())
        super().on_fork()
        if self._looker:
            self._looker.after_fork()

    def on_missing_function(self, reason: str) -> None:
        self._post(ProbeFailed(reason))

    def on_missed_triton(self) -> None:
        os.close(os.open(os.path.join(self.folder, MISSED_TRITON_FILE), os.O_CREAT, 0o600))
        while os.path.isdir(self.folder):  # until it is ended
            time.sleep(0.1)

    def on_step(self, counter: StepCounter) -> None:
        if looker := self._looker:
            looker.steps += 1
            if looker.is_busy:
                looker.wait()
        now = time.monotonic()
        if self._pacing.is_due(counter, now):
            started = time.thread_time()
            with self._harmless():
                self._loops.drop_if_too_quick(counter, now)
                if self._model_hook:  # torch has been imported
                    self._model_hook.adjust(counter, now)
                    self._read(counter, now)
            self._pacing.has_read(counter, now, time.thread_time() - started)

    def _read(self, counter: StepCounter, now: float) -> None:
        if is_loader_worker():
            self.steps.only = _NO_SOURCE
            return
        gauge = self._open_gauge()
        if values := gauge.read():
            values.update({"step": counter.step, "pass": counter.passes})
            running, process = self.steps.running(), identify_process()
            self._post(Reading(counter.step_kind, values, now, running, process))
            if (remarks := Remarks(tuple(gauge.device.notes()))) != self._remarks:
                self._remarks = remarks
                self._post(remarks)

    def _open_gauge(self) -> Gauge:
        self._gauge = self._gauge or Gauge(self.job.device, self.folder)
        self.host = self._gauge.host
        return self._gauge

    def on_exception(
        self, show: Any, kind: type, error: BaseException, traceback: TracebackType | None
    ) -> None:
        with contextlib.suppress(Exception):
            remove_probe_frames(error)
            traceback = error.__traceback__
            gauge = self._open_gauge()
            gauge.find_device()
            self._post(raised := describe(error, gauge.device))
            ran_out = raised.exhaustion.resource if raised.exhaustion else None
            looker = self._looker
            if looker and (ran_out == "host" or (ran_out == "device" and not looker.saw_refusal)):
                looker.look_at_failure(failed_request(error), error, is_fatal=True)
        show(kind, error, traceback)

    def _on_thread_error(self, show: Any, ended: Any) -> None:
        """The job goes on, so this gets a look but is not its ending."""
        with contextlib.suppress(Exception):
            if self._looker and not self._looker.saw_refusal and is_out_of_memory(ended.exc_value):
                self._looker.look_at_failure(failed_request(ended.exc_value), ended.exc_value)
        show(ended)
