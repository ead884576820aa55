"""Stands between one run and the disk: hears of each change first, from the kernel or the probe."""

from __future__ import annotations

import contextlib
import errno
import json
import os
import select
import socket
import time
from typing import Any, Callable, Sequence

from torchleak.protocol.jobs import KEEPER_FILE, KERNEL_QUESTION, READ_BACK_FILE, Guard
from torchleak.undo import calls, network, seccomp
from torchleak.undo.journal import Denial, Journal, Refusal
from torchleak.undo.log import Log
from torchleak.undo.places import is_under

_SECONDS_BETWEEN_BEATS = 0.05
_SECONDS_FOR_A_REQUEST = 2.0
_RENAME_NOREPLACE, _RENAME_EXCHANGE = 1, 2
_MOST_READS = 20_000
_WAY_OUT = "--keep-writes runs it with nothing undone"


class Keeper:
    """Made before the program's first process, which calls `enter`. Then `serve` until its end."""

    def __init__(self, guard: Guard, folder: str, on_refusal: Callable[[str], object]) -> None:
        """`folder` is the probe's, whose files are not the program's."""
        self._guard, self._folder, self._on_refusal = guard, os.path.realpath(folder), on_refusal
        self.has_kernel = (guard.undoes or guard.keeps_offline) and seccomp.is_available()
        self.reads: set[str] | None = set() if guard.notes_reads and self.has_kernel else None
        """Every path that it read or looked for, a listed folder's with a final slash."""
        self._log = Log(guard.journal)
        self._journal = Journal(self._log)
        self._peers = network.Peers()
        self._read_back_file = os.path.join(guard.journal, READ_BACK_FILE)
        self._listener: seccomp.Listener | None = None
        self._line, self._their_line = socket.socketpair()
        self._requests = socket.socket(socket.AF_UNIX)
        self._requests.bind(os.path.join(folder, KEEPER_FILE))
        self._requests.listen(socket.SOMAXCONN)
        self._poll = select.poll()
        for each in (self._line, self._requests):
            self._poll.register(each, select.POLLIN)
        self._beaten_at = 0.0

    def enter(self) -> None:
        """In the forked child."""
        if self.has_kernel:
            rules = calls.rules(reads=self.reads is not None, network=self._guard.keeps_offline)
            seccomp.enter(seccomp.build_filter(rules), self._their_line)
        self._close_descriptors()

    def serve(self, seconds: float) -> None:
        """Returns after at most so long, unless an original takes longer to keep."""
        until = time.monotonic() + seconds
        while (now := time.monotonic()) < until:
            if now - self._beaten_at >= _SECONDS_BETWEEN_BEATS:
                self._beaten_at = now
                self._log.beat()
                self._journal.writers.settle()
            for descriptor, events in self._poll.poll(1000 * min(seconds, _SECONDS_BETWEEN_BEATS)):
                if descriptor == self._requests.fileno():
                    self._serve_request()
                elif descriptor == self._line.fileno():
                    self._poll.unregister(descriptor)
                    if listener := seccomp.Listener.sent_on(self._line):
                        self._listener = listener
                        self._poll.register(listener.descriptor, select.POLLIN)
                elif events & select.POLLIN:
                    self._serve_call()
                else:  # its last process has ended
                    self._poll.unregister(descriptor)
                    return

    def close(self) -> None:
        """When none of the program's processes is left."""
        self._journal.writers.hear_last_events()
        self._log.beat()
        self._close_descriptors()
        with contextlib.suppress(OSError):
            os.unlink(os.path.join(self._folder, KEEPER_FILE))
        if self.reads is not None:
            made = {path for path, original in self._log.originals.items() if original is None}
            self.reads -= {path for path in made if self._journal.is_scratch(path)}

    def _close_descriptors(self) -> None:
        for each in (self._line, self._their_line, self._requests, self._journal.writers):
            each.close()
        self._log.close()
        if self._listener:
            os.close(self._listener.descriptor)

    def _serve_call(self) -> None:
        assert self._listener
        if call := self._listener.receive():
            self._listener.answer(call, self._decide(self._look_at_call, call))

    def _serve_request(self) -> None:
        """A line of JSON from the probe, or from the controller: an action and its arguments.

        The probe puts the number of its thread first.
        """
        with contextlib.suppress(OSError, ValueError), self._requests.accept()[0] as line:
            line.settimeout(_SECONDS_FOR_A_REQUEST)
            with line.makefile("rb") as stream:
                request = json.loads(stream.readline())
            if isinstance(request[0], int):
                self._journal.writers.begin_call(request.pop(0))
            action, *arguments = request
            line.sendall(b"%d" % (self._decide(self._act, action, arguments) or 0))

    def _decide(self, look: Callable[..., int | None], *arguments: object) -> int | None:
        """None to let the call go ahead, or else its error."""
        try:
            return look(*arguments)
        except Denial:
            return errno.EACCES
        except Refusal as refusal:
            self._on_refusal(str(refusal))
            return errno.EPERM

    def _look_at_call(self, call: seccomp.Call) -> int | None:
        if call.number is None:
            raise Refusal(f"it started a 32-bit program, whose writes cannot be seen; {_WAY_OUT}")
        paused = calls.Paused(call)
        try:
            return self._look_at(paused, call.thread)
        except (FileNotFoundError, ProcessLookupError):  # it has died, or has no such descriptor
            return None
        except OSError as error:
            if paused.kind.action == "read" or _only_reads(paused):
                self.reads = None
                return None
            raise Refusal(
                f"it was about to write where torchleak cannot look ({error}); {_WAY_OUT}"
            ) from None

    def _look_at(self, paused: calls.Paused, thread: int) -> int | None:
        action = paused.kind.action
        if action in ("connect", "send"):
            self._look_at_traffic(paused)
            return None
        flags = paused.flags
        if self.reads is not None and action in ("read", "open"):
            self._note_read(paused, flags if action == "open" else 0)
        if action == "read" or (action == "open" and not flags & calls.WRITING):
            return None
        writers = self._journal.writers
        writers.begin_call(thread)
        status = paused.status() if action == "open" and writers.reopenings else None
        if status and writers.expect_reopening(status, flags):  # a log, at every step
            return None
        path = paused.real_path()
        if action == "link":
            if (path or paused.nameless) and (new_path := paused.real_path(new=True)):
                self._act(action, [path, new_path])
        elif action == "rename":
            new_path = paused.real_path(new=True)
            if path and new_path and not (flags & _RENAME_NOREPLACE and os.path.lexists(new_path)):
                self._act(action, [path, new_path, bool(flags & _RENAME_EXCHANGE)])
        elif path == os.path.join(self._folder, KERNEL_QUESTION):
            return 0
        elif path and action == "open":
            self._act(action, [path, flags])
        elif path and action == "remove":
            self._act(action, [path, bool(flags & calls.AT_REMOVEDIR)])
        elif path:
            self._act(action, [path])
        if paused.nameless and os.path.isfile(paused.nameless):
            self._act("writing_removed", [paused.nameless, action in ("resize", "attributes")])
        return None

    def _note_read(self, paused: calls.Paused, flags: int) -> None:
        assert self.reads is not None
        overwrites = flags & os.O_TRUNC or flags & os.O_ACCMODE == os.O_WRONLY
        path = None if overwrites else paused.spelled_path()
        if path and not path.startswith(self._folder) and not self._journal.is_fixed(path):
            self.reads.add(path.rstrip(os.sep) + (os.sep if flags & os.O_DIRECTORY else ""))
            if len(self.reads) > _MOST_READS:
                self.reads = None

    def _look_at_traffic(self, paused: calls.Paused) -> None:
        descriptor = paused.descriptor or ""
        if paused.kind.action == "connect":
            self._peers.forget()
        if not os.path.exists(self._read_back_file):
            return
        address = network.unpack_address(paused.address)
        if paused.kind.action == "send":
            address = address or self._peers.of(descriptor)
        elif not network.is_a_stream(descriptor):
            return
        if address:
            self._act("reach", address)

    def _act(self, action: str, arguments: Sequence[Any]) -> None:
        journal = self._journal
        if action == "reach":
            host, port = arguments
            if os.path.exists(self._read_back_file) and network.leaves_this_machine((host, port)):
                raise Refusal(
                    f"it turned to another machine ({host}, port {port}) after reading nullcuda's "
                    "made-up values back; switch its uploads and online logging off"
                )
        elif action == "still_open":
            journal.writers.settle_all_but(*arguments)
        elif self._guard.undoes and not is_under(str(arguments[0]), [self._folder]):
            before = getattr(journal, f"before_{action}")
            try:
                with contextlib.suppress(FileNotFoundError):  # another process has just removed it
                    before(*arguments)
                    return
                before(*arguments)
            except OSError as error:
                raise Refusal(
                    f"it was about to change {arguments[0]}, which could not be kept safe "
                    f"({error.strerror}); make room or move it, or else {_WAY_OUT}"
                ) from None


def _only_reads(paused: calls.Paused) -> bool:
    if paused.kind.action != "open" or "h" in paused.kind.arguments:
        return False
    return not paused.flags & calls.WRITING
