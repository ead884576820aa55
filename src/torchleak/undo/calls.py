"""The system calls that change a file, read one or send data, and what their arguments mean."""

from __future__ import annotations

import errno
import os
import re
import struct
from typing import NamedTuple

from torchleak.undo.seccomp import HANDOVER_FLAG, MACHINE, Call, Rule, read_memory

_AT_FDCWD, _AT_SYMLINK_NOFOLLOW, _AT_SYMLINK_FOLLOW, _AT_EMPTY_PATH = -100, 0x100, 0x400, 0x1000
_LONGEST_PATH = 4096
WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_EXCLUSIVE = os.O_CREAT | os.O_EXCL
_OWN_FOLDER = re.compile(r"^/proc/(?:self|thread-self)(?=/)|^/dev(?=/fd/)")
_STREAM = re.compile(r"/dev/std(?:in|out|err)|/(?:dev|proc/[^/]+)/fd/[012]")
_DESCRIPTOR = re.compile(r"/proc/\d+/fd/\d+")
_BAD_PATH = (errno.ENOENT, errno.ENOTDIR, errno.EACCES, errno.ELOOP, errno.ENAMETOOLONG)


class Kind(NamedTuple):
    """`arguments` has a letter for each.

    d a folder's descriptor, p a path, D and P those of the new name, f a file's descriptor,
    x flags, a a socket address, m a message header, . anything else.
    """

    action: str
    arguments: str
    x86_64: int
    aarch64: int | None = None
    flags: int = 0
    """What the call's name implies."""


AT_REMOVEDIR = 0x200
KINDS = {
    "open": Kind("open", "px", 2),
    "creat": Kind("open", "p", 85, flags=os.O_CREAT | os.O_WRONLY | os.O_TRUNC),
    "openat": Kind("open", "dpx", 257, 56),
    "openat2": Kind("open", "dph", 437, 437),  # h: the flags lie in a structure
    "truncate": Kind("resize", "p", 76, 45),
    "ftruncate": Kind("resize", "f", 77, 46),
    "fallocate": Kind("resize", "f", 285, 47),
    "unlink": Kind("remove", "p", 87),
    "rmdir": Kind("remove", "p", 84, flags=AT_REMOVEDIR),
    "unlinkat": Kind("remove", "dpx", 263, 35),
    "rename": Kind("rename", "pP", 82),
    "renameat": Kind("rename", "dpDP", 264, 38),
    "renameat2": Kind("rename", "dpDPx", 316, 276),
    "link": Kind("link", "pP", 86),
    "linkat": Kind("link", "dpDPx", 265, 37),
    "mkdir": Kind("create", "p", 83),
    "mkdirat": Kind("create", "dp", 258, 34),
    "mknod": Kind("create", "p", 133),
    "mknodat": Kind("create", "dp", 259, 33),
    "symlink": Kind("create", ".p", 88),
    "symlinkat": Kind("create", ".dp", 266, 36),
    "bind": Kind("create", ".a", 49, 200),
    "chmod": Kind("attributes", "p", 90),
    "fchmod": Kind("attributes", "f", 91, 52),
    "fchmodat": Kind("attributes", "dp", 268, 53),
    "fchmodat2": Kind("attributes", "dp.x", 452, 452),
    "chown": Kind("attributes", "p", 92),
    "fchown": Kind("attributes", "f", 93, 55),
    "lchown": Kind("attributes", "p", 94, flags=_AT_SYMLINK_NOFOLLOW),
    "fchownat": Kind("attributes", "dp..x", 260, 54),
    "utime": Kind("attributes", "p", 132),
    "utimes": Kind("attributes", "p", 235),
    "futimesat": Kind("attributes", "dp", 261),
    "utimensat": Kind("attributes", "dp.x", 280, 88),
    "setxattr": Kind("attributes", "p", 188, 5),
    "lsetxattr": Kind("attributes", "p", 189, 6, _AT_SYMLINK_NOFOLLOW),
    "fsetxattr": Kind("attributes", "f", 190, 7),
    "setxattrat": Kind("attributes", "dpx", 463, 463),
    "removexattr": Kind("attributes", "p", 197, 14),
    "lremovexattr": Kind("attributes", "p", 198, 15, _AT_SYMLINK_NOFOLLOW),
    "fremovexattr": Kind("attributes", "f", 199, 16),
    "removexattrat": Kind("attributes", "dpx", 466, 466),
    "stat": Kind("read", "p", 4),
    "lstat": Kind("read", "p", 6),
    "newfstatat": Kind("read", "dp.x", 262, 79),
    "statx": Kind("read", "dpx", 332, 291),
    "access": Kind("read", "p", 21),
    "faccessat": Kind("read", "dp", 269, 48),
    "faccessat2": Kind("read", "dp", 439, 439),
    "execve": Kind("read", "p", 59, 221),
    "connect": Kind("connect", "fa", 42, 203),
    "sendto": Kind("send", "f...a", 44, 206),
    "sendmsg": Kind("send", "fmx", 46, 211),
    "sendmmsg": Kind("send", "fm", 307, 269),
    "write": Kind("send", "f", 1, 64),
    "writev": Kind("send", "f", 20, 66),
    "sendfile": Kind("send", "f", 40, 71),
    "splice": Kind("send", "..f", 275, 76),
}
_BY_NUMBER = {
    number: kind for kind in KINDS.values() if (number := getattr(kind, MACHINE, None)) is not None
}


def rules(*, reads: bool, network: bool) -> list[Rule]:
    found = []
    for number, kind in _BY_NUMBER.items():
        is_wanted = {"read": reads, "connect": network, "send": network}.get(kind.action, True)
        flags = kind.arguments.find("x")
        if is_wanted and flags >= 0 and kind.action in ("read", "send"):
            spared = _AT_EMPTY_PATH if kind.action == "read" else HANDOVER_FLAG
            found.append(Rule(number, flags, spared, if_none=True))
        elif is_wanted:
            only_writing = kind.action == "open" and flags >= 0 and not reads
            found.append(Rule(number, flags, WRITING) if only_writing else Rule(number))
    return found


class Paused:
    """One paused call. Reading it raises an OSError if its process may not be looked at."""

    def __init__(self, call: Call) -> None:
        self.kind = _BY_NUMBER[call.number or 0]
        self._call, self._process = call, f"/proc/{call.thread}"
        self.nameless: str | None = None
        """After `real_path`: the link in /proc to a file that it reaches by no name."""

    @property
    def flags(self) -> int:
        if (structure := self._argument("h")) is not None:
            return int.from_bytes(read_memory(self._call.thread, structure, 4), "little")
        return self.kind.flags | (self._argument("x") or 0) & 0xFFFFFFFF

    @property
    def descriptor(self) -> str | None:
        number = self._argument("f")
        return None if number is None else f"{self._process}/fd/{_signed(number)}"

    @property
    def address(self) -> bytes:
        pointer, header = self._argument("a"), self._argument("m")
        if header is not None:
            fields = read_memory(self._call.thread, header, 12).ljust(12, b"\0")
            pointer, size = struct.unpack("QI", fields)
        elif pointer:
            size = self._call.arguments[self.kind.arguments.index("a") + 1]
        return read_memory(self._call.thread, pointer, min(size, 128)) if pointer else b""

    def spelled_path(self) -> str | None:
        """Absolute, with its links as the program met them."""
        start, name = self._path("d", "p")
        if not name or name.startswith(os.sep):
            return name or None
        return os.path.join(os.readlink(start), name)

    def status(self) -> os.stat_result | None:
        """Of the file that the path leads to. Much cheaper than `real_path`."""
        start, name = self._path("d", "p")
        try:
            return os.stat(self._whole(start, name)) if name else None
        except OSError:
            return None

    def real_path(self, *, new: bool = False) -> str | None:
        """None where the call is bound to fail, or is about no file."""
        start, name = self._path("D", "P") if new else self._path("d", "p")
        if name is None or _STREAM.fullmatch(name):
            return None
        name = _OWN_FOLDER.sub(self._process, name)
        if not name or (_DESCRIPTOR.fullmatch(name) and not new and self._follows(name)):
            if (target := _target(name or start)) is None:
                self.nameless = name or start
            return target
        whole = self._whole(start, name)
        folder, last = os.path.split(whole.rstrip(os.sep))
        if last in (os.curdir, os.pardir):
            folder, last = whole, ""
        try:
            descriptor = os.open(folder, os.O_PATH | os.O_DIRECTORY)
        except OSError as error:
            if error.errno in _BAD_PATH:
                return None
            raise
        try:
            folder = os.readlink(f"/proc/self/fd/{descriptor}")
            if folder.endswith(" (deleted)") and not os.fstat(descriptor).st_nlink:
                return None
            if not folder.startswith(("/dev", "/proc")) and not _is(folder, descriptor):
                raise OSError(0, "it lies in a container that torchleak is not in", name)
        finally:
            os.close(descriptor)
        path = os.path.join(folder, last) if last else folder
        if name.endswith(os.sep) and os.path.isfile(path):
            return None
        return os.path.realpath(path) if not new and self._follows(path) else path

    def _whole(self, start: str, name: str) -> str:
        return f"{self._process}/root{name}" if name[0] == os.sep else f"{start}/{name}"

    def _follows(self, path: str) -> bool:
        action = self.kind.action
        if action in ("create", "remove", "rename") or not os.path.islink(path):
            return False
        if action == "link":
            return bool(self.flags & _AT_SYMLINK_FOLLOW)
        if action == "open":
            return not self.flags & os.O_NOFOLLOW and self.flags & _EXCLUSIVE != _EXCLUSIVE
        return not self.flags & _AT_SYMLINK_NOFOLLOW

    def _path(self, folder: str, path: str) -> tuple[str, str | None]:
        """Where it starts, as a link in /proc, and the name: empty for that itself."""
        if self.descriptor:
            return self.descriptor, ""
        number = self._argument(folder)
        start = "cwd" if number is None or _signed(number) == _AT_FDCWD else f"fd/{_signed(number)}"
        pointer = self._argument(path)
        if pointer is None:  # a Unix socket's address, whose first two bytes are its family
            address = self.address
            text = address[2:].partition(b"\0")[0] if address[:2] == b"\1\0" else b""
            return f"{self._process}/{start}", os.fsdecode(text) or None
        data = read_memory(self._call.thread, pointer, _LONGEST_PATH) if pointer else b"\0"
        text, end, _ = data.partition(b"\0")
        may_be_empty = self.kind.action in ("attributes", "link") and start != "cwd"
        is_valid = end and (text or may_be_empty)
        return f"{self._process}/{start}", os.fsdecode(text) if is_valid else None

    def _argument(self, letter: str) -> int | None:
        index = self.kind.arguments.find(letter)
        return None if index < 0 else self._call.arguments[index]


def _signed(descriptor: int) -> int:
    return int(struct.unpack("i", struct.pack("I", descriptor & 0xFFFFFFFF))[0])


def _target(link: str) -> str | None:
    """Of a descriptor: None for a pipe, a socket, or a file that has lost this name."""
    try:
        path = os.readlink(link)
        return path if os.path.samestat(os.stat(link), os.lstat(path)) else None
    except (FileNotFoundError, NotADirectoryError):
        return None


def _is(folder: str, descriptor: int) -> bool:
    try:
        return os.path.samestat(os.stat(folder), os.fstat(descriptor))
    except FileNotFoundError:  # it has just been moved, unless its name means nothing here
        return os.readlink(f"/proc/self/fd/{descriptor}") != folder
