"""Takes the looks at a watched process, on a thread of its own, so that an idle job answers too.

The job's steps wait while it looks: a look holds what it has seen, and beside a next step that
could be too much for the device.
"""

from __future__ import annotations

import atexit
import contextlib
import dataclasses
import os
import signal
import sys
from _thread import allocate_lock, get_ident, get_native_id, start_new_thread
from time import monotonic, sleep  # bound now, since gevent replaces them and the above
from typing import Callable

from torchleak.probe import allocator
from torchleak.probe.failure import summarise
from torchleak.probe.internals import process_group_timeouts
from torchleak.probe.program.attachment import is_loader_worker
from torchleak.protocol import looks
from torchleak.protocol.looks import Asker, DeniedRequest, LookWanted
from torchleak.protocol.messages import ProbeFailed

_SECONDS_BETWEEN_POLLS, _SHORT_SLEEP = 0.25, 0.002
_LONGEST_LOOK, _SHARE_OF_A_TIMEOUT = 10.0, 0.4
_SECONDS_FOR_A_STEP, _SECONDS_FOR_A_CALL = 1.0, 30.0
# A program may run out on purpose and go on, as a search for the batch size does.
_SHARE_FOR_FAILURES = 0.03


class Looker:
    def __init__(self, folder: str, is_in_model: Callable[[], bool]) -> None:
        # Only in a process with torch, and not when it is short of memory.
        from torchleak.probe.explain import look, roots

        self._looking, self._find_roots = look, roots.find_roots
        self._folder, self._is_in_model = folder, is_in_model
        self.main = get_ident()
        self._reset()
        os.register_at_fork(before=self.stop, after_in_parent=self.start)
        atexit.register(self._at_exit)
        self.start()

    def _reset(self) -> None:
        self.steps = 0
        self.is_busy = False
        """While it is busy, each step calls `wait`."""
        self._refusal_seen_at: int | None = None
        self._waiter: int | None = None
        self._next_failure, self._next_poll = 0.0, monotonic() + _SECONDS_BETWEEN_POLLS
        self._is_announced = False
        self._failure: tuple[DeniedRequest, BaseException | None] | None = None
        self._thread: int | None = None
        self._is_running = self._is_stopping = False
        self._alarm = allocate_lock()
        self._alarm.acquire()

    @property
    def saw_refusal(self) -> bool:
        """The allocator's latest refusal has been looked at, and no step has followed."""
        return self._refusal_seen_at == self.steps

    def after_fork(self) -> None:
        self.main = get_ident()
        self._reset()
        self.start()

    def start(self) -> None:
        """Not through `threading`, so that the program does not see it, nor get signals on it."""
        if self._is_running:
            return
        self._is_running, self._is_stopping = True, False
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            start_new_thread(self._serve, ())
        except RuntimeError:  # no thread is to be had, or Python is ending
            self._is_running = False
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def stop(self) -> None:
        """Before a fork too, since from Python 3.12 one beside a thread gives a warning."""
        self.wait()
        self._wait_while(self._runs_though_told_to_stop, _LONGEST_LOOK)
        self._wait_while(lambda: os.path.exists(f"/proc/self/task/{self._thread}"), 0.1)

    def _runs_though_told_to_stop(self) -> bool:
        """It is told each time, since another thread's fork may have started it again."""
        self._is_stopping = True
        self._wake()
        return self._is_running

    def wait(self) -> None:
        """Between two steps. It ends before the other ranks would time out."""
        self._waiter = get_ident()
        try:
            self._wait_while(lambda: self.is_busy, 1.5 * _seconds_for_a_look())
        finally:
            self._waiter = None

    def look_at_failure(
        self, failed: DeniedRequest, error: BaseException | None = None, *, is_fatal: bool = False
    ) -> None:
        """Without `error`, the request has only just been refused, and may yet be caught."""
        self._refusal_seen_at = None
        if self._is_running and (is_fatal or monotonic() >= self._next_failure):
            self._failure, self._waiter = (failed, error), get_ident()
            self._wake()
            try:
                self._wait_while(lambda: bool(self._failure), 1.5 * _seconds_for_a_look())
            finally:
                self._failure = self._waiter = None
        elif self.is_busy:  # or the look would hold what the program frees for its next try
            self.wait()

    def _at_exit(self) -> None:
        self._waiter = get_ident()
        self._wait_while(lambda: self._is_running and self._is_asked_by("watch"), 1.0)
        self.stop()
        self._withdraw()

    def _withdraw(self) -> None:
        with contextlib.suppress(OSError):
            os.unlink(looks.ready_file(self._folder, os.getpid()))

    def _wake(self) -> None:
        with contextlib.suppress(RuntimeError):  # it has been woken already
            self._alarm.release()

    def _wait_while(self, condition: Callable[[], bool], seconds: float) -> None:
        deadline, pause = monotonic() + seconds, _SHORT_SLEEP / 16
        while condition() and monotonic() < deadline:
            sleep(pause := min(2 * pause, 10 * _SHORT_SLEEP))

    def _serve(self) -> None:
        self._thread, pid = get_native_id(), os.getpid()
        try:
            while not self._is_stopping:
                self._alarm.acquire(timeout=max(0, self._next_poll - monotonic()))
                if is_worker := is_loader_worker():  # a spawned one shows it only late
                    self._withdraw()
                if is_worker or self._is_stopping:
                    break
                self._next_poll = monotonic() + _SECONDS_BETWEEN_POLLS
                with contextlib.suppress(Exception):  # the job is not to hear of it
                    if not self._is_announced:
                        self._is_announced = True
                        os.close(os.open(looks.ready_file(self._folder, pid), os.O_CREAT, 0o600))
                    if self._failure:
                        self._answer_failure(*self._failure)
                    for asker in filter(self._is_asked_by, looks.ASKERS):
                        self._answer(asker)
        finally:
            self._is_running = False

    def _is_asked_by(self, asker: Asker) -> bool:
        """After a refusal `watch` has its look, and another would hold what the program frees."""
        if asker == "watch" and self.saw_refusal:
            return False
        return os.access(looks.question_file(self._folder, os.getpid(), asker), os.F_OK)

    def _answer(self, asker: Asker) -> None:
        self.is_busy = True
        try:
            wanted = looks.take(looks.question_file(self._folder, os.getpid(), asker))
            assert isinstance(wanted, LookWanted)
            self._wait_while(self._awaits_a_step, _SECONDS_FOR_A_STEP if self.steps else 0)
            self._wait_while(
                lambda: self._awaits_a_step() and self._is_in_model(), _SECONDS_FOR_A_CALL
            )
            self._look(asker, wanted.most_objects)
        except Exception as error:
            answer = looks.answer_file(self._folder, os.getpid(), asker)
            looks.leave(answer, ProbeFailed(summarise(error)))
        finally:
            self.is_busy = False

    def _awaits_a_step(self) -> bool:
        return self._waiter is None and not self._is_stopping

    def _answer_failure(self, failed: DeniedRequest, error: BaseException | None) -> None:
        began, self.is_busy = monotonic(), True
        try:
            self._look("failure", looks.MOST_OBJECTS // 2, error, failed)
            self._refusal_seen_at = None if error else self.steps
        finally:
            self._next_failure = began + (monotonic() - began) / _SHARE_FOR_FAILURES
            self._failure, self._waiter, self.is_busy = None, None, False

    def _look(
        self,
        asker: Asker,
        most_objects: int,
        error: BaseException | None = None,
        failed: DeniedRequest | None = None,
    ) -> None:
        began, seconds = monotonic(), _seconds_for_a_look()

        def spent() -> float:
            return 1.0 if self._is_stopping else (monotonic() - began) / seconds

        # Autograd has a thread for each GPU, and only the one that was refused is waiting.
        is_refused = failed is not None and error is None
        is_still = is_refused and len(allocator.gpus_with_memory(sys.modules["torch.cuda"])) == 1
        bounds = self._looking.Bounds(most_objects, spent, is_still)
        look = self._looking.take_look(self._find_roots(error, self.main), bounds)
        look = dataclasses.replace(look, steps=self.steps, failed=failed)
        looks.leave(looks.answer_file(self._folder, os.getpid(), asker), look)


def _seconds_for_a_look() -> float:
    timeouts = (_SHARE_OF_A_TIMEOUT * seconds for seconds in process_group_timeouts())
    return min([_LONGEST_LOOK, *timeouts])
