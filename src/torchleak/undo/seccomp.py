"""Has Linux pause a process's system calls until its ancestor has seen them: seccomp_unotify(2).

Only an ancestor can listen, since under Yama's usual setting no other process may read the paths
from the caller's memory. It guards against accidents, and is no sandbox.
"""

from __future__ import annotations

import array
import contextlib
import ctypes
import errno
import fcntl
import functools
import os
import platform
import select
import socket
import struct
import sys
from typing import NamedTuple, Sequence

# The kernel's number for the architecture, and that of the `seccomp` call there.
_MACHINES = {"x86_64": (0xC000003E, 317), "aarch64": (0xC00000B7, 277)}
MACHINE = platform.machine() if sys.platform == "linux" and sys.maxsize > 1 << 32 else ""

_LOAD, _IF_EQUAL, _IF_AT_LEAST, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x35, 0x45, 0x06
_ALLOW, _NOTIFY, _FAIL = 0x7FFF0000, 0x7FC00000, 0x00050000
_X32_CALLS, _IO_URING_SETUP = 0x40000000, 425
_PR_SET_NO_NEW_PRIVS, _SET_MODE_FILTER = 38, 1
_SPEC_ALLOW, _NEW_LISTENER, _WAIT_KILLABLE_RECV = 4, 8, 32
_RECEIVE, _SEND, _SET_FLAGS = 0xC0502100, 0xC0182101, 0x40082104
_CONTINUE = _SYNC_WAKE_UP = 1
_NOTIFICATION, _RESPONSE = struct.Struct("QIIiIQ6Q"), struct.Struct("QqiI")
HANDOVER_FLAG = socket.MSG_DONTROUTE
"""The filter must let a `sendmsg` with it pass: that is how its listener leaves the process."""
_LIBC = ctypes.CDLL(None, use_errno=True)


class Rule(NamedTuple):
    """Pause this call; or, with `bits`, only where an argument has any of them, or has none."""

    number: int
    argument: int = 0
    bits: int = 0
    if_none: bool = False


class Call(NamedTuple):
    id: int
    thread: int
    number: int | None
    """None for a call of another architecture, such as a 32-bit program's."""
    arguments: Sequence[int]


def build_filter(rules: Sequence[Rule]) -> bytes:
    program = [
        *((_LOAD, 0, 0, 4), (_IF_EQUAL, 1, 0, _MACHINES[MACHINE][0]), (_RETURN, 0, 0, _NOTIFY)),
        *((_LOAD, 0, 0, 0), (_IF_AT_LEAST, 0, 1, _X32_CALLS), (_RETURN, 0, 0, _NOTIFY)),
        # io_uring would change files with no system call. Its users expect it to be missing.
        *((_IF_EQUAL, 0, 1, _IO_URING_SETUP), (_RETURN, 0, 0, _FAIL | errno.ENOSYS)),
    ]
    for rule in rules:
        body = [(_RETURN, 0, 0, _NOTIFY)]
        if rule.bits:
            test = (_IF_ANY_BIT, int(rule.if_none), int(not rule.if_none), rule.bits)
            body = [(_LOAD, 0, 0, 16 + 8 * rule.argument), test, *body, (_RETURN, 0, 0, _ALLOW)]
        program += [(_IF_EQUAL, 0, len(body), rule.number), *body]
    return b"".join(struct.pack("HBBI", *each) for each in (*program, (_RETURN, 0, 0, _ALLOW)))


def enter(program: bytes, line: socket.socket) -> None:
    """Filters this process, which has one thread, and all its descendants. Sends the listener."""
    code = ctypes.create_string_buffer(program)
    description = struct.pack("HP", len(program) // 8, ctypes.addressof(code))

    def install(flags: int) -> int:
        numbers = map(ctypes.c_long, (_MACHINES[MACHINE][1], _SET_MODE_FILTER, flags))
        return int(_LIBC.syscall(*numbers, description))

    # Without the last flag, new in Linux 5.19, a signal can interrupt a call while it is kept.
    for flags in (_SPEC_ALLOW | _NEW_LISTENER | _WAIT_KILLABLE_RECV, _SPEC_ALLOW | _NEW_LISTENER):
        listener = install(flags)
        if listener < 0 and ctypes.get_errno() == errno.EACCES:
            _LIBC.prctl(*map(ctypes.c_long, (_PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)))
            listener = install(flags)
        if listener >= 0:
            rights = socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", [listener])
            line.sendmsg([b"."], [rights], HANDOVER_FLAG)
            os.close(listener)
            return
    raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


class Listener:
    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        os.set_inheritable(descriptor, False)
        with contextlib.suppress(OSError):  # from Linux 6.6: hand over on the same core
            fcntl.ioctl(descriptor, _SET_FLAGS, _SYNC_WAKE_UP)

    @classmethod
    def sent_on(cls, line: socket.socket) -> Listener | None:
        parts = line.recvmsg(1, socket.CMSG_SPACE(4))[1]
        return cls(array.array("i", parts[0][2])[0]) if parts else None

    def receive(self) -> Call | None:
        """Call it once the descriptor is readable. None if the caller has died or moved on."""
        buffer = bytearray(_NOTIFICATION.size)
        try:
            fcntl.ioctl(self.descriptor, _RECEIVE, buffer)
        except (FileNotFoundError, InterruptedError):
            return None
        key, thread, _, number, architecture, _, *arguments = _NOTIFICATION.unpack(buffer)
        is_native = architecture == _MACHINES[MACHINE][0] and number < _X32_CALLS
        return Call(key, thread, number if is_native or number < 0 else None, arguments)

    def answer(self, call: Call, error: int | None = None) -> None:
        """The call goes ahead; or, with `error`, it is not made and ends so. 0 is success."""
        response = _RESPONSE.pack(call.id, 0, -(error or 0), _CONTINUE if error is None else 0)
        with contextlib.suppress(FileNotFoundError):
            fcntl.ioctl(self.descriptor, _SEND, bytearray(response))


def read_memory(thread: int, address: int, size: int) -> bytes:
    """Fewer bytes where the memory ends, and none for a bad address."""
    descriptor = os.open(f"/proc/{thread}/mem", os.O_RDONLY)
    try:
        return os.pread(descriptor, size, address)
    except (OSError, OverflowError):
        return b""
    finally:
        os.close(descriptor)


@functools.lru_cache(maxsize=None)
def is_available() -> bool:
    """Tried, since a kernel's version says nothing of a container, Yama or an earlier listener."""
    if MACHINE not in _MACHINES:
        return False
    ours, theirs = socket.socketpair()
    mark = ctypes.create_string_buffer(b"mark")
    program = build_filter([Rule({"x86_64": 110, "aarch64": 173}[MACHINE])])  # getppid
    child = os.fork()
    if child == 0:
        try:
            enter(program, theirs)
            os._exit(os.getppid() <= 0)
        finally:
            os._exit(1)
    theirs.close()
    can_read = False
    with ours, contextlib.ExitStack() as held, contextlib.suppress(OSError):
        if listener := Listener.sent_on(ours):
            held.callback(os.close, listener.descriptor)
            select.select([listener.descriptor, ours.fileno()], [], [])
            if call := listener.receive():
                can_read = read_memory(call.thread, ctypes.addressof(mark), 4) == b"mark"
                listener.answer(call)
    return os.waitpid(child, 0)[1] == 0 and can_read
