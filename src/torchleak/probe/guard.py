"""Where the kernel does not report a process's writes, Python, torch and safetensors do.

That is so on macOS and old Linux, and for a process that a scheduler starts on the program's
behalf. The journal stays with the fork server, so that it takes none of the measured memory.
"""

from __future__ import annotations

import _socket
import _thread
import contextlib
import fcntl
import functools
import json
import os
import sys
from typing import Any, Callable
from urllib.parse import unquote, urlsplit

from torchleak.probe.program.imports import after_import
from torchleak.protocol.jobs import KEEPER_FILE, KERNEL_QUESTION, TRAINED_FILE, Guard

_WRITING = os.O_ACCMODE | os.O_CREAT | os.O_TRUNC
_REPLACING = os.O_WRONLY | os.O_CREAT | os.O_TRUNC
_F_GETPATH = 50  # macOS
_BESIDE_A_DATABASE = ("", "-journal", "-wal", "-shm")
# For each audit event: the action, and where its path and that path's folder descriptor stand.
_ON_ONE_PATH = {
    "os.mkdir": ("create", 0, 2),
    "os.symlink": ("create", 1, 2),
    "os.truncate": ("resize", 0, None),
    "os.chmod": ("attributes", 0, 2),
    "os.chown": ("attributes", 0, 3),
    "os.utime": ("attributes", 0, 3),
    "os.setxattr": ("attributes", 0, None),
    "os.removexattr": ("attributes", 0, None),
}
_ON_THE_NETWORK = ("socket.connect", "socket.sendto", "socket.sendmsg")
_EVENTS = {
    *("open", "os.remove", "os.rmdir", "os.rename", "os.link", "sqlite3.connect"),
    *(*_ON_ONE_PATH, *_ON_THE_NETWORK),
}


def report_writes(guard: Guard | None, folder: str) -> None:
    if guard and (guard.undoes or guard.keeps_offline):
        try:
            os.rmdir(os.path.join(folder, KERNEL_QUESTION))
        except FileNotFoundError:
            _Reporter(guard, folder).install()


def mark_as_trained(guard: Guard) -> None:
    """What it adds to ~/.cache from now on may be a checkpoint."""
    with contextlib.suppress(OSError):
        os.close(os.open(os.path.join(guard.journal, TRAINED_FILE), os.O_CREAT, 0o600))


class _LikeBuiltin:
    """Unlike a function it becomes no method in a class, where old `pathlib` keeps `os.open`."""

    def __init__(self, call: Callable[..., Any], original: Callable[..., Any]) -> None:
        self._call = call
        functools.update_wrapper(self, original)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, **kwargs)


class _Reporter:
    def __init__(self, guard: Guard, folder: str) -> None:
        self._guard, self._address = guard, os.path.join(folder, KEEPER_FILE)
        self._open_starts_at: dict[int, int | None] = {}
        """For each thread that is in `os.open`: its `dir_fd`, which the audit event lacks."""

    def install(self) -> None:
        def audit(event: str, arguments: tuple[Any, ...]) -> None:
            if event in _EVENTS:
                self._hear(event, arguments)

        sys.addaudithook(audit)
        for name in ("open", "mkfifo", "mknod"):
            self._wrap_os(name)
        after_import("torch", self._wrap_torch)
        after_import("safetensors._safetensors_rust", self._wrap_safetensors)

    def _hear(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open":
            if arguments[2] & _WRITING and not isinstance(arguments[0], int):
                start, flags = self._open_starts_at.get(_thread.get_ident()), arguments[2]
                stays = flags & os.O_NOFOLLOW or (flags & os.O_CREAT and flags & os.O_EXCL)
                # No event tells of a file object's `truncate`, so an append needs a copy too.
                opened = _real(arguments[0], start, follows=not stays)
                self._tell("open", opened, flags & ~os.O_APPEND)
        elif event in ("os.remove", "os.rmdir"):
            self._tell("remove", _real(*arguments), event == "os.rmdir")
        elif event in ("os.rename", "os.link"):
            old, new, old_folder, new_folder = arguments
            self._tell(event[3:], _real(old, old_folder), _real(new, new_folder))
        elif event == "sqlite3.connect":
            self._before_database(os.fsdecode(arguments[0]))
        elif event in _ON_THE_NETWORK:
            if self._guard.keeps_offline and isinstance(arguments[1], tuple):
                self._tell("reach", str(arguments[1][0]), arguments[1][1])
        # Whoever opened a descriptor has told of it, unless it is shared memory, which is no file.
        elif event != "os.truncate" or not isinstance(arguments[0], int):
            action, path, folder = _ON_ONE_PATH[event]
            start = -1 if folder is None else arguments[folder]
            self._tell(action, _real(arguments[path], start, follows=action != "create"))

    def _before_database(self, name: str) -> None:
        if name.startswith("file:"):
            address = urlsplit(name)
            is_spared = any(f"mode={mode}" in address.query for mode in ("ro", "memory"))
            name = "" if is_spared else unquote(address.path)
        for ending in _BESIDE_A_DATABASE if name not in ("", ":memory:") else ():
            self._tell("unseen_writes", _real(name, follows=True) + ending, os.O_RDWR | os.O_CREAT)

    def _wrap_os(self, name: str) -> None:
        original = getattr(os, name)

        def call(path: Any, *args: Any, **kwargs: Any) -> Any:
            if name != "open":  # these have no audit event
                self._tell("create", _real(path, kwargs.get("dir_fd")))
            self._open_starts_at[_thread.get_ident()] = kwargs.get("dir_fd")
            try:
                return original(path, *args, **kwargs)
            finally:
                self._open_starts_at.pop(_thread.get_ident(), None)

        wrapper = _LikeBuiltin(call, original)
        if original in os.supports_dir_fd:
            os.supports_dir_fd.add(wrapper)
        setattr(os, name, wrapper)

    def _wrap_torch(self, torch: Any) -> None:
        for owner, name in (
            ("PyTorchFileWriter", "__init__"),
            *(("ScriptModule", each) for each in ("save", "_save_for_mobile")),
            ("ScriptFunction", "save"),
        ):
            writer = getattr(getattr(torch, "_C", None), owner, None)
            if writer and hasattr(writer, name):
                self._wrap(writer, name, "open")

    def _wrap_safetensors(self, module: Any) -> None:
        self._wrap(module, "serialize_file", "unseen_writes")

    def _wrap(self, owner: Any, name: str, action: str) -> None:
        """Each of these takes the file as its second argument, or as `filename`."""
        original: Callable[..., Any] = getattr(owner, name)

        @functools.wraps(original)
        def write(*args: Any, **kwargs: Any) -> Any:
            path = args[1] if len(args) > 1 else kwargs.get("filename")
            if isinstance(path, (str, os.PathLike)):
                self._tell(action, _real(path, follows=True), _REPLACING)
            return original(*args, **kwargs)

        setattr(owner, name, write)

    def _tell(self, action: str, *arguments: object) -> None:
        """Raises, and so stops the change, unless the original is safe."""
        request = json.dumps([_thread.get_native_id(), action, *arguments])
        answer = b""
        while not answer:  # the keeper hangs up on a process that was halted in between
            # Not `socket`, which gevent replaces with one that lets other code run.
            with contextlib.closing(_socket.socket(_socket.AF_UNIX)) as line:
                line.settimeout(None)
                line.connect(self._address)
                with contextlib.suppress(BrokenPipeError, ConnectionResetError):
                    line.sendall(request.encode() + b"\n")
                    answer = line.recv(16)
        if error := int(answer):
            raise OSError(error, os.strerror(error), arguments[0])


def _real(path: Any, folder: int | None = -1, *, follows: bool = False) -> str:
    if isinstance(path, int):
        return _path_of(path)
    start = _path_of(folder) if folder is not None and folder >= 0 else ""
    whole = os.path.join(start, os.fsdecode(path))
    if whole.startswith(("/dev/std", "/dev/fd/")):  # whoever opened it has told of it
        return os.devnull
    if whole.endswith(os.sep) and os.path.isfile(whole.rstrip(os.sep)):  # the call will fail
        return os.devnull
    above, name = os.path.split(whole.rstrip(os.sep))
    if follows or name in ("", os.curdir, os.pardir):
        return os.path.realpath(whole)
    return os.path.join(os.path.realpath(above), name)


def _path_of(descriptor: int) -> str:
    if sys.platform == "darwin":
        return os.fsdecode(fcntl.fcntl(descriptor, _F_GETPATH, bytes(1024)).partition(b"\0")[0])
    return os.path.realpath(f"/proc/self/fd/{descriptor}")
