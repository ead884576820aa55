"""Looks into a running job. They are asked for and answered in files, in the job's own folder.

Only the job's owner can enter that folder, and the job keeps no socket open for it.
"""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import Literal

from torchleak.protocol.findings import LiveHolder
from torchleak.protocol.messages import Message
from torchleak.protocol.wire import Decoder, encode
from torchleak.support.units import KIB, MIB
from torchleak.trace.steps import Identity

Asker = Literal["watch", "user", "failure"]
"""The last is the process itself, when it has been refused memory."""
ASKERS: tuple[Asker, ...] = ("watch", "user")
LOOKS_FOLDER = "looks"

LEAST_ON_HOST = 64 * KIB
LEAST_OF_A_LIBRARY = 8 * MIB  # each keeps some tables of its own
MOST_OBJECTS = 500_000
BYTES_PER_OBJECT = 400
"""What a look takes of the host's memory, while it lasts."""


@dataclass(frozen=True)
class LookWanted(Message):
    most_objects: int


@dataclass(frozen=True)
class DeniedRequest:
    requested_bytes: int | None
    file: str | None
    line: int | None


@dataclass(frozen=True)
class Look(Message):
    pid: int
    process: Identity
    torch: str
    device_name: str
    device: dict[str, int]
    """The allocator's counters."""
    holders: list[LiveHolder]
    cut_short: tuple[str, ...]
    """The kinds of holder whose sizes are lower bounds, since the look reached a limit."""
    time: float
    """When it began, by the machine's monotonic clock."""
    seconds: float
    steps: int = 0
    """Of all kinds, so far."""
    failed: DeniedRequest | None = None
    has_all_outsized: bool = True
    """Each sampled collection was searched to its end for huge entries."""

    @property
    def is_whole(self) -> bool:
        return not self.cut_short


def ready_file(folder: str, pid: int) -> str:
    """It exists once that process answers."""
    return os.path.join(folder, f"answers-{pid}")


def question_file(folder: str, pid: int, asker: Asker) -> str:
    return os.path.join(folder, LOOKS_FOLDER, f"{pid}.{asker}-asks")


def answer_file(folder: str, pid: int, asker: Asker) -> str:
    return os.path.join(folder, LOOKS_FOLDER, f"{pid}.for-{asker}")


def leave(path: str, message: Message) -> None:
    with open(draft := f"{path}.draft", "wb") as file:
        file.write(encode(message))
    os.replace(draft, path)


def take(path: str) -> Message | None:
    """The file is gone afterwards."""
    try:
        os.replace(path, taken := f"{path}.taken")
    except FileNotFoundError:
        return None
    with open(taken, "rb") as file:
        os.unlink(taken)
        message: Message = Decoder().feed(file.read())[0]
    return message
