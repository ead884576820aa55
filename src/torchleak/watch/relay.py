"""Runs the command as if nothing stood between it and whoever started us."""

import contextlib
import os
import queue
import resource
import select
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from torchleak.support.errors import UsageError

_RELAYED = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGALRM", "SIGXCPU")
# A batch scheduler signals each of a job's processes in turn.
_SECONDS_FOR_THE_REST = 0.05
_SECONDS_FOR_AN_ANSWER = 2.0


class Relay:
    """The command shares our process group, so the terminal and job control reach it directly."""

    def __init__(
        self,
        command: Sequence[str],
        variables: Mapping[str, str],
        before_exec: Callable[[], None] | None = None,
    ) -> None:
        self._received: queue.SimpleQueue[int] = queue.SimpleQueue()
        numbers = [getattr(signal, name) for name in _RELAYED]
        # One that is ignored, as under nohup, stays so for the command too.
        numbers = [number for number in numbers if signal.getsignal(number) != signal.SIG_IGN]
        self._witness = _start_witness(numbers)
        for number in (*numbers, signal.SIGCHLD):
            signal.signal(number, lambda number, frame: self._received.put(number))
        try:
            self._job = subprocess.Popen(
                command, env=variables, close_fds=False, preexec_fn=before_exec
            )
        except OSError as error:
            raise UsageError(
                f"cannot start {command[0]}: {error.strerror}; check its #! line and permissions"
            ) from None
        with open(os.devnull, "r+b") as nothing:  # a pipe must end when the command closes it
            os.dup2(nothing.fileno(), 0)
            os.dup2(nothing.fileno(), 1)

    @property
    def pid(self) -> int:
        return self._job.pid

    def wait(self) -> int:
        """The exit code, or minus the signal."""
        while self._job.poll() is None:
            with contextlib.suppress(queue.Empty):
                if (number := self._received.get(timeout=1)) != signal.SIGCHLD:
                    self._pass_on(number)
        if self._witness:
            self._witness.kill()
            self._witness.communicate()
        return self._job.returncode

    def _pass_on(self, first: int) -> None:
        time.sleep(_SECONDS_FOR_THE_REST)
        sent_to_the_group, numbers = self._ask_witness(), [first]
        while not self._received.empty():
            numbers.append(self._received.get())
        with contextlib.suppress(OSError):
            is_in_the_group = os.getpgid(self._job.pid) == os.getpgrp()
            for number in numbers:
                if number != signal.SIGCHLD and not (
                    is_in_the_group and number in sent_to_the_group
                ):
                    self._job.send_signal(number)

    def _ask_witness(self) -> bytes:
        answer, witness = b"", self._witness
        with contextlib.suppress(OSError):
            if witness and witness.stdin and witness.stdout:
                witness.stdin.write(b"?")
                while 0 not in answer:
                    is_ready = select.select([witness.stdout], [], [], _SECONDS_FOR_AN_ANSWER)[0]
                    if not is_ready or not (more := witness.stdout.read(256)):
                        break
                    answer += more
        return answer


@contextlib.contextmanager
def ready_for_another() -> Iterator[None]:
    """Afterwards, we have the streams and signal handlers again that a Relay takes away."""
    numbers = [getattr(signal, name) for name in (*_RELAYED, "SIGCHLD")]
    handlers = {number: signal.getsignal(number) for number in numbers}
    copies = {}
    for stream in (0, 1):
        with contextlib.suppress(OSError):  # it was closed
            copies[stream] = os.dup(stream)
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for stream, copy in copies.items():
            os.dup2(copy, stream)
            os.close(copy)


def end_like(status: int) -> int:
    """A death by signal is repeated, since a shell treats it otherwise than any exit code."""
    if status >= 0:
        return status
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # ours would overwrite the program's
    with contextlib.suppress(OSError):
        signal.signal(-status, signal.SIG_DFL)
    signal.raise_signal(-status)
    return 128 - status


def _start_witness(numbers: list[int]) -> subprocess.Popen[bytes] | None:
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, numbers)  # until it has its handlers
    try:
        witness = Path(__file__).with_name("witness.py")
        return subprocess.Popen(
            [sys.executable, "-I", "-S", witness, *(str(int(n)) for n in numbers)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            bufsize=0,
        )
    except OSError:
        return None
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
