"""A journal's folder, from its making to its undoing, whoever lives to do that."""

from __future__ import annotations

import contextlib
import dataclasses
import fcntl
import json
import os
import shutil
import socket
import tempfile
import time
from pathlib import Path
from typing import Iterator

from torchleak.undo.log import LOG_FILE, RESERVE_FILE, RESERVED_BYTES, Log
from torchleak.undo.places import Places
from torchleak.undo.restore import Outcome, restore
from torchleak.undo.shelf import Shelf
from torchleak.undo.store import KEPT_FOLDER

_RUNNING, _UNTOLD, _OWNER_FILE = "running", "untold", "owner"
_SECONDS_TO_DIE = 0.5


def make_journal(root: str, command: str, places: Places) -> tuple[str, int]:
    """Its folder, and a descriptor that marks it as in use for as long as it is open."""
    running = os.path.join(root, _RUNNING)
    os.makedirs(running, exist_ok=True)
    folder = os.path.realpath(tempfile.mkdtemp(prefix=f"{_machine()}.", dir=running))
    with contextlib.ExitStack() as on_failure:
        on_failure.callback(shutil.rmtree, folder, ignore_errors=True)
        owner = os.open(os.path.join(folder, _OWNER_FILE), os.O_RDWR | os.O_CREAT, 0o600)
        on_failure.callback(os.close, owner)
        fcntl.flock(owner, fcntl.LOCK_EX)
        os.mkdir(os.path.join(folder, KEPT_FOLDER))
        Path(folder, RESERVE_FILE).write_bytes(os.urandom(RESERVED_BYTES))  # zeros would compress
        with open(os.path.join(folder, "new"), "w") as log:
            for record in (["about", "command", command], ["about", "places", places]):
                print(json.dumps(record), file=log)
        os.rename(log.name, os.path.join(folder, LOG_FILE))  # only now can others find it
        on_failure.pop_all()
    return folder, owner


def undo(folder: str, *, after_crash: bool = False) -> Outcome | None:
    """None if another process has done it. After a failure the journal stays, for another try."""
    try:
        log = Log(folder)
    except FileNotFoundError:
        return None
    with contextlib.closing(log):
        outcome = restore(log, Shelf(log), after_crash=after_crash)
        if not outcome.failures:
            os.unlink(log.path)
            for each in (*log.stores, folder):
                shutil.rmtree(each, ignore_errors=True)
    return outcome


def abandoned(root: str) -> list[str]:
    """This machine's journals whose torchleak has died, the latest first."""
    running, found = os.path.realpath(os.path.join(root, _RUNNING)), []
    with contextlib.suppress(OSError):
        for name in os.listdir(running):
            folder = os.path.join(running, name)
            with contextlib.suppress(OSError):
                if name.rpartition(".")[0] == _machine() and is_abandoned(folder):
                    found.append((os.path.getmtime(os.path.join(folder, LOG_FILE)), folder))
    return [folder for _, folder in sorted(found, reverse=True)]


def is_abandoned(folder: str) -> bool:
    try:
        with open(os.path.join(folder, _OWNER_FILE), "rb") as owner:
            fcntl.flock(owner, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError:
        return False
    return True


def undo_for_a_dead_owner(folder: str) -> None:
    """The outcome waits for the next torchleak to tell of it."""
    deadline = time.monotonic() + _SECONDS_TO_DIE
    while not is_abandoned(folder):
        if time.monotonic() > deadline:
            return
        time.sleep(0.005)
    outcome = undo(folder)
    if outcome and not outcome.failures:
        untold = os.path.join(os.path.dirname(os.path.dirname(folder)), _UNTOLD)
        with contextlib.suppress(OSError):
            os.makedirs(untold, exist_ok=True)
            with open(os.path.join(untold, f"{time.time_ns()}.json"), "w") as file:
                json.dump(dataclasses.asdict(outcome), file)


def take_untold(root: str) -> Iterator[Outcome]:
    with contextlib.suppress(OSError):
        for entry in list(os.scandir(os.path.join(root, _UNTOLD))):
            with open(entry) as file, contextlib.suppress(ValueError):
                os.unlink(entry)
                yield Outcome(**json.load(file))


def _machine() -> str:
    """A cluster's nodes share the cache, but neither their /tmp nor always their locks."""
    return socket.gethostname().replace(os.sep, "_")
