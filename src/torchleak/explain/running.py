"""`--pid`: what is alive now in a job under `watch`, and what has grown since it was last asked."""

import contextlib
import os
import time
from collections.abc import Iterator
from pathlib import Path

import psutil
from filelock import FileLock

from torchleak.explain.model import RunningInventory
from torchleak.measuring import looks
from torchleak.measuring.holders import holders_seen, limits_reached
from torchleak.measuring.process_tree import host_room
from torchleak.protocol.jobs import FOLDER_VARIABLE, SOCKET_FILE
from torchleak.protocol.looks import LOOKS_FOLDER, Look, leave, take
from torchleak.support.errors import TorchleakError, UsageError
from torchleak.support.masking import Mask
from torchleak.support.secrets.files import related_files
from torchleak.support.units import format_bytes

_SECONDS_TO_BE_READY, _SECONDS_TO_BE_HEARD, _SECONDS_TO_ANSWER = 2.0, 30.0, 90.0
_SECONDS_BETWEEN_POLLS = 0.05


def look_into(pid: int) -> tuple[RunningInventory, Mask]:
    """With a mask for the job's secrets. For `watch` or a launcher: the child that holds most."""
    try:
        process = psutil.Process(pid)
        if process.uids().effective != os.geteuid():
            raise TorchleakError(
                f"process {pid} belongs to {process.username()}, and only a job's owner can ask "
                "it. Run this as that user."
            )
        folder = _folder_of(process)
        with FileLock(folder / LOOKS_FOLDER / "asking.lock"):
            family = _answering(folder, process)
            found = _ask(folder, [each for each in family if each == process])
            if not any(look.steps for look in found):  # it may be a launcher
                found += _ask(folder, [each for each in family if each != process])
            if not found:
                raise TorchleakError(
                    f"process {pid} does not answer: it has ended, is stopped, or is in native "
                    "code that keeps Python's lock. Ask again while it runs."
                )
            look = max(found, key=_held)
            earlier = {each.pid: _swap_with_the_last(folder, each) for each in found}[look.pid]
        looked_at = psutil.Process(look.pid)
        command, place = looked_at.cmdline(), Path(looked_at.cwd())
        mask = Mask(command, "", related_files(command, "", place), looked_at.environ())
    except (psutil.NoSuchProcess, OverflowError):
        raise UsageError(
            f"there is no process {pid}. A job that has ended leaves its last look in the file "
            "of `watch --report`."
        ) from None
    except psutil.AccessDenied:
        raise TorchleakError(f"process {pid} cannot be read. Run this as its owner.") from None
    scripts = (os.path.basename(word) for word in command if word.endswith(".py"))
    others = f"Of {len(found)} processes this one holds most; name another with --pid."
    return RunningInventory(
        scenario=next(scripts, os.path.basename(command[0]) if command else str(pid)),
        device=look.device_name,
        torch=look.torch,
        file=None,
        line=None,
        raised=None,
        process={"rank": look.process.rank, "name": look.process.name, "pid": look.pid},
        device_allocated_bytes=look.device.get("device_allocated"),
        device_reserved_bytes=look.device.get("device_reserved"),
        holders=holders_seen(look, earlier),
        sites=[],
        notes=[others] * (len(found) > 1),
        missing=limits_reached(look),
        seconds_since_last_look=look.time - earlier.time if earlier else None,
    ), mask


def _folder_of(process: psutil.Process) -> Path:
    for folder in _named_folders(process):
        if (folder / LOOKS_FOLDER).is_dir() and folder.stat().st_uid == os.geteuid():
            return folder
    raise TorchleakError(
        f"process {process.pid} ({process.name()}, {format_bytes(process.memory_info().rss)} "
        "resident) is not under `torchleak watch`, so its holders cannot be had. "
        f"`torchleak watch --pid {process.pid}` follows its growth from outside; for the holders, "
        "start it with `torchleak watch -- COMMAND`. In a notebook, use `%load_ext torchleak`."
    )


def _named_folders(process: psutil.Process) -> Iterator[Path]:
    """A server that sets its title overwrites its variables, so `watch`'s socket is sought too."""
    with contextlib.suppress(KeyError):
        yield Path(process.environ()[FOLDER_VARIABLE])
    for each in (process, *process.parents()):
        with contextlib.suppress(psutil.Error):
            paths = [Path(str(socket.laddr)) for socket in each.net_connections("unix")]
            yield from (path.parent for path in paths if path.name == SOCKET_FILE)


def _ask(folder: Path, asked: list[psutil.Process]) -> list[Look]:
    if not (most_objects := looks.objects_that_fit(host_room(), len(asked) or 1)):
        raise TorchleakError("too little memory is left for a look, which could kill the job.")
    with contextlib.suppress(TorchleakError):
        looks.take_answers(folder, "user")  # those that an interrupted question has left
    found: list[Look] = []
    began = time.monotonic()
    try:
        for each in asked:
            looks.ask(folder, each.pid, "user", most_objects)
        while asked and (waited := time.monotonic() - began) < _SECONDS_TO_ANSWER:
            time.sleep(_SECONDS_BETWEEN_POLLS)
            alive = [each for each in asked if each.is_running() and each.status() != "zombie"]
            found += looks.take_answers(folder, "user")
            asked = [each for each in alive if all(look.pid != each.pid for look in found)]
            if waited > _SECONDS_TO_BE_HEARD:
                asked = [each for each in asked if not looks.withdraw(folder, each.pid, "user")]
    finally:
        for each in asked:
            looks.withdraw(folder, each.pid, "user")
    return found


def _answering(folder: Path, process: psutil.Process) -> list[psutil.Process]:
    deadline = time.monotonic() + _SECONDS_TO_BE_READY
    while time.monotonic() < deadline:
        family = (process, *process.children(recursive=True))
        if found := [each for each in family if looks.answers(folder, each.pid)]:
            return found
        time.sleep(_SECONDS_BETWEEN_POLLS)
    raise TorchleakError(
        f"process {process.pid} is watched, but has not imported torch, or is a DataLoader's "
        "worker. Ask again later, or name the process that runs the model."
    )


def _held(look: Look) -> tuple[int, int]:
    return look.device.get("device_allocated", 0), sum(each.bytes for each in look.holders)


def _swap_with_the_last(folder: Path, look: Look) -> Look | None:
    earlier = take(path := str(folder / LOOKS_FOLDER / f"{look.pid}.last"))
    leave(path, look)
    return earlier if isinstance(earlier, Look) else None
