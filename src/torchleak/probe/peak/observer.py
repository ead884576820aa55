"""Tells the controller of each step, and reports the profile when it asks."""

from __future__ import annotations

import atexit
import linecache
import re
import sys
import time
from typing import Any, NoReturn

from torchleak.probe.observers import Observer, Release, Setting, identify_process
from torchleak.probe.origin import local_modules
from torchleak.probe.peak.recorder import PeakRecorder
from torchleak.probe.sampler import StepCounter
from torchleak.protocol.messages import Progress, Stopped
from torchleak.protocol.peak import FindPeak, Stepped

_EVERY_ITERATION_UP_TO = 64
_SECONDS_BETWEEN_ITERATIONS = 0.05
# A program that mentions one of these is followed for longer, in case a validation pass comes.
_VALIDATION = re.compile(r"\.eval\(|no_grad|inference_mode|validat|evaluat|\b(val|eval)_")

_recorder: PeakRecorder


def start(task: FindPeak) -> None:
    global _recorder
    _recorder = PeakRecorder(task)
    atexit.register(_recorder.send_at_exit)


class PeakObserver(Observer):
    def __init__(self, setting: Setting) -> None:
        super().__init__(setting)
        self._setting, self._asked_at, self._is_reported = setting, 0.0, False
        files = () if setting.task.only_total else local_modules()
        sources = ("".join(linecache.getlines(file)) for file in files)
        self._mentions_validation = any(map(_VALIDATION.search, sources))
        utilities: Any = sys.modules.get("multiprocessing.util")
        if utilities and identify_process().name != "MainProcess":  # a fork runs no `atexit`
            utilities.Finalize(None, self._send_profile, exitpriority=0)

    def tick(self, counter: StepCounter, release: Release | None = None) -> bool:
        ledger, now = _recorder.ledger, time.monotonic()
        if counter.step_kind.source == "loop":
            _recorder.iteration_ended()
            is_recent = now - self._asked_at < _SECONDS_BETWEEN_ITERATIONS
            if counter.step > _EVERY_ITERATION_UP_TO and is_recent:
                return True
            if not ledger.now():  # it has yet to touch the device
                self._asked_at = now
                self.channel.send(Progress())
                return True
        _recorder.step_ended(counter)
        if release:
            release()
        ledger.after_step(self._setting)
        running, coverage = self._setting.running(), _recorder.coverage
        if self._setting.task.budget is not None:
            is_main = counter.step_kind.source == _recorder.main_source
            coverage.step_ended(
                counter, running, lambda: self.channel.send(Progress()), is_main=is_main
            )
        question = Stepped(
            counter.step_kind,
            counter.step,
            running,
            is_evaluating=ledger.context.phase == "evaluation",
            has_optimizer=bool(_recorder.phases.optimizers),
            mentions_validation=self._mentions_validation,
            awaits_largest=coverage.loaders.is_awaited,
            variation=coverage.variation,
        )
        reply = self.channel.ask(question)
        if reply.action == "census":
            self._send_profile()
            reply = self.channel.ask(question)
        self._asked_at = time.monotonic()
        self._is_reported = reply.action == "stop"
        return not self._is_reported

    def finish(self, stopped: Stopped) -> NoReturn:
        if not self._is_reported:
            self._send_profile()
        self.channel.close(stopped)

    def notice(self, error: BaseException) -> None:
        self._send_profile()

    def _send_profile(self) -> None:
        self.channel.send(_recorder.profile())
