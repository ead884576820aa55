"""On nullcuda a watched job computes nothing real, so it is undone like any trial run."""

import contextlib
import ctypes
import os
import signal
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

from torchleak.measuring.interruption import Interruption
from torchleak.measuring.process_tree import ProcessTree
from torchleak.measuring.undoing import Undoing
from torchleak.protocol.jobs import MISSED_TRITON_FILE, UNSEEN_FILE, Guard
from torchleak.undo.keeper import Keeper

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_SECONDS_BETWEEN_LOOKS = 0.02
_LIBC = ctypes.CDLL(None)


@contextlib.contextmanager
def guarding(guard: Guard, folder: Path, undoing: Undoing) -> Iterator[Callable[[], None]]:
    """Gives the function that the job's first process calls before it starts the command."""
    tree, is_over = ProcessTree(os.getpid()), threading.Event()
    tree.journal, missed_triton = guard.journal, folder / MISSED_TRITON_FILE

    def is_undone_whole() -> bool:
        return guard.undoes and keeper.has_kernel and not (folder / UNSEEN_FILE).exists()

    def serve() -> None:
        try:
            while not (is_over.is_set() or undoing.refusals or missed_triton.exists()):
                keeper.serve(_SECONDS_BETWEEN_LOOKS)
            if not is_undone_whole():
                interruption = Interruption(tree)
                if not is_over.is_set():
                    interruption.press_ctrl_c()
                while not interruption.is_finished():
                    keeper.serve(_SECONDS_BETWEEN_LOOKS)
        finally:
            tree.kill()

    def enter() -> None:
        _LIBC.prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL), 0, 0, 0)
        keeper.enter()

    _LIBC.prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1), 0, 0, 0)  # orphans must stay in sight
    with contextlib.closing(Keeper(guard, str(folder), undoing.refusals.append)) as keeper:
        thread = threading.Thread(target=serve, daemon=True)
        thread.start()
        try:
            yield enter
        finally:
            is_over.set()
            thread.join()
            undoing.lacks_kernel = guard.undoes and not is_undone_whole()
