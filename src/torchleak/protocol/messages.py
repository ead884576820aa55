"""What the probe tells the controller. Every message also shows that the job has not hung."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from torchleak.trace.model import Census, Ending, Exhaustion
from torchleak.trace.steps import Identity, LoopProgress, StepKind


class Message:
    pass


class Question(Message):
    """The sender waits for a Reply."""


class Final(Message):
    """The job is done, and the sender waits to be ended."""


@dataclass(frozen=True)
class Ready(Message):
    """From the fork server, as are the next four."""

    folder: str


@dataclass(frozen=True)
class Started(Message):
    pid: int
    sees_every_write: bool


@dataclass(frozen=True)
class Refused(Message):
    """The program was kept from doing something, and must end."""

    reason: str


@dataclass(frozen=True)
class Exited(Message):
    status: int
    """The exit code, or minus the signal."""


@dataclass(frozen=True)
class Cleared(Message):
    """No process of the job is left."""

    reads: tuple[str, ...] | None
    """Every path that it read, listed or looked for. None where some may have been missed."""


@dataclass(frozen=True)
class Hello(Message):
    """A Python process has started. It opens every connection."""

    pid: int
    parent: int
    executable: str
    rank: int | None = None
    """If its launcher gave it one."""


@dataclass(frozen=True)
class Environment(Message):
    """The process has imported torch."""

    torch: str
    python: str
    numpy: str | None


@dataclass(frozen=True)
class AskedForCuda(Message):
    """The program looked for a GPU and found none, or is about to try to start CUDA."""

    place: str
    """`FILE:LINE` of the user's, or empty."""


@dataclass(frozen=True)
class StartedCuda(Message):
    pass


@dataclass(frozen=True)
class OnDevice(Message):
    """The process has had memory on `cuda` or `mps`."""

    name: str


@dataclass(frozen=True)
class PlaysRank(Message):
    """On nullcuda: the process is one of the few ranks that stand for all."""

    rank: int
    ranks: int


@dataclass(frozen=True)
class WakesRank(Message):
    """On nullcuda: no other rank can stand for this one."""

    rank: int


@dataclass(frozen=True)
class MissedTriton(Final):
    pass


@dataclass(frozen=True)
class Progress(Message):
    pass


@dataclass(frozen=True)
class Reading(Question):
    """Under `watch` its sender waits for no answer."""

    step_kind: StepKind
    values: dict[str, int]
    time: float
    """By the machine's monotonic clock, since the controller may read it much later."""
    running: tuple[LoopProgress, ...]
    process: Identity


@dataclass(frozen=True)
class CensusTaken(Question):
    census: Census


@dataclass(frozen=True)
class ScriptEnded(Question):
    pass


@dataclass(frozen=True)
class Peaks(Message):
    host: int
    device: int | None
    device_free: int | None


@dataclass(frozen=True)
class Remarks(Message):
    """What a reader of the result has to know. A later one replaces an earlier."""

    notes: tuple[str, ...]
    details: dict[str, str | list[str]] = field(default_factory=dict)


@dataclass(frozen=True)
class Segment:
    size: int
    allocated: int
    count: int
    """How many of the allocator's segments it stands for."""
    blocks: list[list[int]]
    """`[size, allocated]` in address order."""


@dataclass(frozen=True)
class Segments(Message):
    segments: list[Segment]


@dataclass(frozen=True)
class Raised(Message):
    """An exception that nothing caught. The program may yet survive that process."""

    reason: str
    traceback: str = ""
    lack: Literal["api", "device"] | None = None
    exhaustion: Exhaustion | None = None
    lost_other_node: bool = False
    """A rank on another machine went away, as it does once it has its own verdict."""

    @property
    def ending(self) -> Ending:
        if self.lack and not self.exhaustion:
            return Ending("unsupported", self.reason)
        return Ending(
            "cut_short" if self.lost_other_node else "failed", self.reason, self.exhaustion
        )


@dataclass(frozen=True)
class Failed(Raised, Final):
    pass


@dataclass(frozen=True)
class Stopped(Final):
    follow_up_fits: bool | None = None
    cannot_repeat: str | None = None
    """What a script raised when it was started a second time."""


@dataclass(frozen=True)
class Timed(Final):
    """The import of torch."""

    seconds: float
    peak_resident_bytes: int


@dataclass(frozen=True)
class Followed(Final):
    samples: dict[str, list[int]]


@dataclass(frozen=True)
class Turn(Question):
    """The answer begins the next turn."""

    seconds: float | None
    """For each step of the turn that has just ended, if one has."""


@dataclass(frozen=True)
class ProbeFailed(Message):
    """The probe cannot do its work in this process. The program goes on."""

    reason: str
