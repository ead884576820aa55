"""The Unix socket on which the controller receives, and answers, a job's processes."""

import contextlib
import selectors
import socket
from collections.abc import Callable
from pathlib import Path

from torchleak.protocol.jobs import SOCKET_FILE, Reply
from torchleak.protocol.messages import Hello, Message, Question
from torchleak.protocol.wire import Decoder, encode

_READ_BYTES = 1 << 20

Hear = Callable[[int, Message], Reply | None]
"""Takes the sender's process id and its message. A question with no Reply gets `go_on`."""


class Switchboard:
    """It registers its sockets with `selector`, each with the function that serves it."""

    def __init__(self, folder: Path, selector: selectors.BaseSelector, hear: Hear) -> None:
        self._path, self._selector, self._hear = folder / SOCKET_FILE, selector, hear
        self._lines: dict[socket.socket, _Line] = {}
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(str(self._path))
        self._listener.listen(socket.SOMAXCONN)
        self._listener.setblocking(False)
        selector.register(self._listener, selectors.EVENT_READ, self._accept)

    def hear_what_waits(self) -> None:
        self._accept()
        for connection in list(self._lines):
            while self._receive(connection):
                pass

    def close(self, *, is_deaf: bool = False) -> None:
        """Unless `is_deaf`, what the processes said before they ended is still heard."""
        if not is_deaf:
            self.hear_what_waits()
        for connection in (*self._lines, self._listener):
            self._selector.unregister(connection)
            connection.close()
        self._path.unlink(missing_ok=True)

    def _accept(self) -> None:
        with contextlib.suppress(BlockingIOError):
            while True:
                self._add(self._listener.accept()[0])

    def _add(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        self._lines[connection] = _Line()
        self._selector.register(connection, selectors.EVENT_READ, lambda: self._receive(connection))

    def _receive(self, connection: socket.socket) -> bool:
        try:
            data = connection.recv(_READ_BYTES)
        except BlockingIOError:
            return False
        except ConnectionError:
            data = b""
        line = self._lines[connection]
        for message in line.decoder.feed(data):
            if isinstance(message, Hello):
                line.pid = message.pid
            reply = self._hear(line.pid, message)
            if isinstance(message, Question):
                with contextlib.suppress(OSError):
                    connection.sendall(encode(reply or Reply()))
        if not data:
            self._selector.unregister(connection)
            del self._lines[connection]
            connection.close()
        return bool(data)


class _Line:
    def __init__(self) -> None:
        self.pid = 0
        self.decoder = Decoder()
