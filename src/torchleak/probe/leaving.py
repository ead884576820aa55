"""Flushes a scenario's files and removes its temporary folders, before it is killed."""

from __future__ import annotations

import atexit
import contextlib
import fcntl
import gc
import io
import os
import stat
import sys
import threading
import weakref
from typing import Any

_inherited: set[object] = set()


def tidy_up() -> None:
    streams: list[Any] = [sys.stdout, sys.stderr]
    if _has_file_open_for_writing():
        gc.unfreeze()
        kinds = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)
        streams += [item for item in gc.get_objects() if type(item) in kinds]
    for stream in streams:
        with contextlib.suppress(Exception):
            stream.flush()
    for finalizer in _temporary_folders() - _inherited:
        with contextlib.suppress(Exception):
            finalizer()


def leave_as_python_does() -> None:
    """A scenario's process has been interrupted, and is about to skip the interpreter's exit."""
    with contextlib.suppress(BaseException):
        threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()
    tidy_up()


def _temporary_folders() -> set[Any]:
    """The finalisers of `tempfile.TemporaryDirectory`. Importing torch makes one."""
    registered = list(weakref.finalize._registry.items())  # type: ignore[attr-defined]
    return {f for f, info in registered if getattr(info.func, "__module__", "") == "tempfile"}


def _has_file_open_for_writing() -> bool:
    try:
        descriptors = list(map(int, os.listdir("/dev/fd")))
    except OSError:  # the workload has used them all up
        return True
    for descriptor in descriptors:
        with contextlib.suppress(OSError):
            writes = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE != os.O_RDONLY
            if writes and stat.S_ISREG(os.fstat(descriptor).st_mode):
                return True
    return False


os.register_at_fork(after_in_child=lambda: _inherited.update(_temporary_folders()))
