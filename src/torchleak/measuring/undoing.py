"""The controller's part in undoing trial runs: one journal for each, and what came of them all."""

import contextlib
import os
import secrets
import signal
import stat
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from torchleak.measuring.process_tree import kill_together, processes_of
from torchleak.support.errors import TorchleakError
from torchleak.support.paths import PACKAGE_DIR, cache_dir
from torchleak.undo import folder
from torchleak.undo.places import find_places
from torchleak.undo.restore import Outcome
from torchleak.undo.shelf import clear_old_shelves

_SECONDS_TO_DIE = 10.0
_INTERRUPTS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class NotUndone(TorchleakError):
    def __init__(self, journal: str, failures: dict[str, str]) -> None:
        path, cause = next(iter(failures.items()))
        more = f" and {len(failures) - 1:,} more" if len(failures) > 1 else ""
        super().__init__(
            f"{path}{more} could not be put back ({cause}). The originals are safe: mend that and "
            f"start torchleak again, which finishes the job. To give them up, remove {journal}"
        )


class Undoing:
    """All the trial runs of one command."""

    def __init__(self, *, keeps_writes: bool = False) -> None:
        self.keeps_writes = keeps_writes
        self.outcomes: list[Outcome] = []
        self.refusals: list[str] = []
        self.lacks_kernel = False
        """Only the writes that the probe reports were seen."""
        self._name = f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"

    @property
    def undone(self) -> list[str]:
        return sorted({p for each in self.outcomes for p in (*each.put_back, *each.taken_away)})

    @contextlib.contextmanager
    def journal(self) -> Iterator[str]:
        """For one run. Whatever is left of the program afterwards is killed."""
        journal, owner = self._make_journal()
        try:
            yield journal
        finally:
            with _uninterrupted(), contextlib.ExitStack() as held:
                held.callback(os.close, owner)
                self.outcomes += _undo(journal, after_crash=False)

    def _make_journal(self) -> tuple[str, int]:
        places = find_places(os.environ, ours=[str(PACKAGE_DIR), str(cache_dir())])
        causes = []
        for root in _roots():
            try:
                root.parent.mkdir(parents=True, exist_ok=True)
                root.mkdir(0o700, exist_ok=True)
                if _is_private(root):
                    return folder.make_journal(str(root), self._name, places)
                causes.append(f"{root} is another user's")
            except OSError as error:
                causes.append(f"{error.strerror} at {root}")
        raise TorchleakError(
            f"the program was not started, as there is nowhere to keep its files safe "
            f"({'; '.join(causes)}); make room, or set TORCHLEAK_CACHE to another folder"
        )


def recover() -> Iterator[Outcome | NotUndone]:
    """Undoes the runs of a torchleak that was killed, and clears what was set aside long ago."""
    for root in map(str, filter(_is_private, _roots())):
        for journal in folder.abandoned(root):
            try:
                with _uninterrupted():
                    outcomes = _undo(journal, after_crash=True)
                yield from outcomes
            except NotUndone as error:
                yield error
        yield from folder.take_untold(root)
        clear_old_shelves(root)


def _undo(journal: str, *, after_crash: bool) -> list[Outcome]:
    deadline = time.monotonic() + _SECONDS_TO_DIE
    while (strays := processes_of(journal)) and time.monotonic() < deadline:
        kill_together(strays)
        time.sleep(0.01)
    outcome = folder.undo(journal, after_crash=after_crash)
    if outcome and outcome.failures:
        raise NotUndone(journal, outcome.failures)
    return [outcome] if outcome else []


def _roots() -> Iterator[Path]:
    """The second is for a cache that is full or read-only."""
    yield cache_dir() / "undo"
    yield Path(os.environ.get("TMPDIR") or "/tmp", f"torchleak-undo-{os.getuid()}")


def _is_private(root: Path) -> bool:
    """A journal says which files to overwrite, so only our own is trusted."""
    try:
        status = root.lstat()
    except OSError:
        return False
    return stat.S_ISDIR(status.st_mode) and status.st_uid == os.getuid()


@contextlib.contextmanager
def _uninterrupted() -> Iterator[None]:
    """A Ctrl-C takes effect afterwards."""
    received: list[int] = []
    with contextlib.ExitStack() as held:
        for number in _INTERRUPTS if threading.current_thread() is threading.main_thread() else ():
            if callable(signal.getsignal(number)):
                before = signal.signal(number, lambda number, frame: received.append(number))
                held.callback(signal.signal, number, before)
        yield
    if received:
        signal.raise_signal(received[0])
