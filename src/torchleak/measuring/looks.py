"""Asks a process under `watch` for a look, and takes its answer."""

import contextlib
import os
from pathlib import Path

from torchleak.protocol import looks
from torchleak.protocol.looks import Asker, Look, LookWanted
from torchleak.protocol.messages import ProbeFailed
from torchleak.support.errors import TorchleakError
from torchleak.trace.model import Room

# Of the memory that is left, for all the looks that are taken at once.
_SHARE_OF_THE_ROOM = 0.25
_LEAST_OBJECTS = 50_000


def answers(folder: Path, pid: int) -> bool:
    return os.path.exists(looks.ready_file(str(folder), pid))


def objects_that_fit(room: Room, processes: int) -> int:
    """For each one's look. 0 where looking could itself be what kills the job."""
    fitting = int(_SHARE_OF_THE_ROOM * room.free / processes / looks.BYTES_PER_OBJECT)
    return min(fitting, looks.MOST_OBJECTS) if fitting >= _LEAST_OBJECTS else 0


def ask(folder: Path, pid: int, asker: Asker, most_objects: int) -> None:
    looks.leave(looks.question_file(str(folder), pid, asker), LookWanted(most_objects))


def withdraw(folder: Path, pid: int, asker: Asker) -> bool:
    """False if the process has taken the question."""
    with contextlib.suppress(FileNotFoundError):
        os.unlink(looks.question_file(str(folder), pid, asker))
        return True
    return False


def take_answers(folder: Path, asker: Asker) -> list[Look]:
    pattern = os.path.basename(looks.answer_file("", 0, asker)).replace("0", "*")
    found = [looks.take(str(path)) for path in (folder / looks.LOOKS_FOLDER).glob(pattern)]
    for answer in found:
        if isinstance(answer, ProbeFailed) and asker == "user":
            raise TorchleakError(f"the look failed, and the job is unaffected: {answer.reason}")
    return [look for look in found if isinstance(look, Look)]
