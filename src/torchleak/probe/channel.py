"""One process's connection to the controller's socket."""

from __future__ import annotations

import contextlib
import errno
import os
import signal
import socket
import sys
import threading
import time
from typing import Callable, NoReturn

from torchleak.protocol.jobs import INTERRUPTED_FILE, JOB_FILE, SOCKET_FILE, STOP_FILE, Job, Reply
from torchleak.protocol.messages import Final, Hello, Message, Question
from torchleak.protocol.wire import Decoder, encode

_NO_SIGPIPE = getattr(socket, "MSG_NOSIGNAL", 0)
# The kernel pauses each look at a file for the journal, which costs more than a quick step.
_SECONDS_BETWEEN_LOOKS = 0.02


def read_job(folder: str) -> Job:
    with open(os.path.join(folder, JOB_FILE), "rb") as file:
        job: Job = Decoder().feed(file.read())[0]
    return job


def rank_from_launcher() -> int | None:
    rank = os.environ.get("RANK", "")
    return int(rank) if rank.isdecimal() else None


class Interrupted(KeyboardInterrupt):
    """The controller has pressed Ctrl-C, and left the program to end in its own way."""


class Channel:
    def __init__(self, folder: str, before_end: Callable[[], object] = tuple) -> None:
        self.folder, self._before_end = folder, before_end
        self._stop_file = os.path.join(folder, STOP_FILE)
        self._pid, self._looked_at = os.getpid(), 0.0
        self._lock, self._decoder = threading.RLock(), Decoder()
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.settimeout(None)  # whatever default the program has set
        with contextlib.suppress(FileNotFoundError, ConnectionError):
            self._socket.connect(os.path.join(folder, SOCKET_FILE))
        self.send(Hello(self._pid, os.getppid(), sys.executable, rank_from_launcher()))

    @property
    def is_stopping(self) -> bool:
        """Whether another process of the program has been stopped."""
        if (now := time.monotonic()) - self._looked_at < _SECONDS_BETWEEN_LOOKS:
            return False
        self._looked_at = now
        return os.access(self._stop_file, os.F_OK)

    def send(self, message: Message) -> None:
        if os.getpid() == self._pid:  # and not a fork made by the workload
            with self._lock:
                try:
                    self._socket.sendall(encode(message), _NO_SIGPIPE)
                except OSError as error:
                    if error.errno not in (errno.EPIPE, errno.ECONNRESET, errno.ENOTCONN):
                        raise
                    self._end_unless_interrupted()

    def ask(self, question: Question) -> Reply:
        if os.getpid() != self._pid:
            return Reply()
        with self._lock:
            self.send(question)
            replies: list[Reply] = []
            while not replies:
                if not (data := self._receive()):
                    return Reply("stop")
                replies = self._decoder.feed(data)
        return replies[0]

    def close(self, message: Final) -> NoReturn:
        """The process waits to be ended: on its exit, a shell would go on to its next line."""
        if os.getpid() != self._pid:
            os._exit(0)
        self._before_end()
        with self._lock:
            self.send(message)
            while self._receive():
                pass
        raise Interrupted

    def _receive(self) -> bytes:
        try:
            data = self._socket.recv(4096)
        except OSError as error:
            if error.errno not in (errno.ECONNRESET, errno.ENOTCONN, errno.EINVAL):
                raise
            data = b""
        if not data:
            self._end_unless_interrupted()
        return data

    def _end_unless_interrupted(self) -> None:
        """The controller has hung up. No one would end a task of `srun`: it is no descendant."""
        if not os.access(os.path.join(self.folder, INTERRUPTED_FILE), os.F_OK):
            os.kill(self._pid, signal.SIGKILL)
