"""On nullcuda a watched job computes nothing real, so it is undone like any trial run."""

import contextlib
import ctypes
import os
import signal
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

from torchleak.measuring.process_tree import ProcessTree
from torchleak.measuring.undoing import Undoing
from torchleak.protocol.jobs import Guard
from torchleak.undo.keeper import Keeper

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_SECONDS_BETWEEN_LOOKS = 0.02
_LIBC = ctypes.CDLL(None)


@contextlib.contextmanager
def guarding(guard: Guard, folder: Path, undoing: Undoing) -> Iterator[Callable[[], None]]:
    """Gives the function that the job's first process calls before it starts the command."""
    tree, is_over = ProcessTree(os.getpid()), threading.Event()

    def refuse(reason: str) -> None:
        undoing.refusals.append(reason)
        if guard.undoes:
            tree.kill()

    def serve() -> None:
        try:
            while not is_over.is_set():
                keeper.serve(_SECONDS_BETWEEN_LOOKS)
        finally:
            tree.kill()

    def enter() -> None:
        _LIBC.prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL), 0, 0, 0)
        keeper.enter()

    _LIBC.prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1), 0, 0, 0)  # orphans must stay in sight
    with contextlib.closing(Keeper(guard, str(folder), refuse)) as keeper:
        undoing.lacks_kernel = guard.undoes and not keeper.has_kernel
        thread = threading.Thread(target=serve, daemon=True)
        thread.start()
        try:
            yield enter
        finally:
            is_over.set()
            thread.join()
