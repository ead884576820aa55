"""Hears and judges the job in a thread of its own, whose troubles reach neither job nor signals."""

import contextlib
import resource
import selectors
import signal
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from torchleak.measuring.process_tree import host_room
from torchleak.measuring.switchboard import Switchboard
from torchleak.protocol.jobs import APART_FILE
from torchleak.support.files import write_atomically
from torchleak.support.progress import log
from torchleak.watch.job import JobState, WatchedJob

_SECONDS_BETWEEN_VERDICTS = 0.5
_SHARE_OF_A_CORE = 0.01
_SECONDS_BETWEEN_POLLS = 0.2
_ROUNDS_OF_A_POLL = 3  # a connection is accepted, read, and found closed
# The exit code is not kept waiting for ever by a disk that hangs.
_SECONDS_TO_FINISH = 60.0


def pause_after(cpu_seconds: float) -> float:
    """Between a verdict that took so long, and the next."""
    return max(_SECONDS_BETWEEN_VERDICTS, cpu_seconds / _SHARE_OF_A_CORE)


class JudgingThread(threading.Thread):
    def __init__(self, job: WatchedJob, folder: Path, show: Callable[[JobState], None]) -> None:
        super().__init__(daemon=True)
        self._job, self._folder, self._show = job, folder, show
        self._selector = selectors.DefaultSelector()
        self._switchboard = Switchboard(folder, self._selector, job.hear)
        self._has_ended = threading.Event()
        self._status: int | None = None
        self._due, self._has_failed = 0.0, False
        self._apart: set[int] = set()

    def finish(self, status: int | None) -> None:
        """With None, no last verdict is shown."""
        self._status = status
        self._has_ended.set()
        self.join(_SECONDS_TO_FINISH)

    def run(self) -> None:
        # Under `stty tostop`, a warning would otherwise stop a job that runs in the background.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTTOU])
        # Each message has a connection of its own, and thousands wait after we have been stopped.
        with contextlib.suppress(ValueError, OSError):
            most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
            resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        while not self._has_ended.is_set():
            with self._harmless():
                self._hear_what_waits()
                if self._job.looks.take_answers(self._folder) or time.monotonic() >= self._due:
                    self._appraise()
                self._job.looks.ask_what_is_due(self._folder, time.monotonic())
            self._has_ended.wait(_SECONDS_BETWEEN_POLLS)
        with self._harmless():
            self._switchboard.close()
            self._job.looks.take_answers(self._folder)
        with self._harmless():
            if self._status is not None:
                self._show(self._job.appraise(host_room(), self._status))

    @contextlib.contextmanager
    def _harmless(self) -> Iterator[None]:
        """The next readings may well be judged, so one failure does not end the watch."""
        try:
            yield
        except Exception as error:
            if not self._has_failed:
                log.warning(f"torchleak: a verdict failed, and the job is unaffected: {error!r}")
            self._has_failed = True

    def _hear_what_waits(self) -> None:
        for _ in range(_ROUNDS_OF_A_POLL):
            for key, _ in self._selector.select(0):
                with contextlib.suppress(OSError):  # too many at once: the rest can wait
                    key.data()

    def _appraise(self) -> None:
        now, started = time.monotonic(), time.thread_time()
        self._due = now + _SECONDS_BETWEEN_VERDICTS
        state = self._job.appraise(host_room())
        self._due = now + pause_after(time.thread_time() - started)
        self._set_apart({process["pid"] for process in state.record.details["processes"]})
        self._job.looks.follow(self._folder, state.trace, state.verdict, now)
        if self._job.looks.are_awaited(now):
            self._due = now + _SECONDS_BETWEEN_VERDICTS
        else:
            self._show(state)

    def _set_apart(self, pids: set[int]) -> None:
        if pids != self._apart:
            with contextlib.suppress(OSError):
                write_atomically(self._folder / APART_FILE, " ".join(map(str, pids)).encode())
                self._apart = pids
