"""What `explain` asks of the probe."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from torchleak.protocol.jobs import Reply, SeriesTask, Task
from torchleak.protocol.messages import Question
from torchleak.trace.steps import Identity, StepKind

Inspection = Literal["host_trace", "device_trace", "holders", "cycles", "pins"]
# A tensor that pins a segment, or a thread that keeps a leak, may come before the first step.
_AT_IMPORT = {
    "pins": "explain.device_trace:record_stacks",
    "holders": "explain.keeping:follow_new_threads",
}


@dataclass(frozen=True)
class Inspect(SeriesTask):
    """Run the program again, and inspect one series of steps in one process."""

    what: Inspection
    marks: tuple[int, ...]
    """The steps after which to look."""
    counter: str
    cycle: bool
    budget: float
    observer = "explain.inspector:open_inspector"

    @property
    def at_import(self) -> str | None:
        return _AT_IMPORT.get(self.what)


@dataclass(frozen=True)
class Breakpoint:
    """A statement. The program is stopped just before it first runs."""

    file: str
    line: int
    last_line: int


@dataclass(frozen=True)
class LookAt(Task):
    """`explain --at`"""

    point: Breakpoint | None
    """None is the program's end."""
    device: str
    exact_heap = False
    observer = "explain.point:PointObserver"
    at_import = "explain.point:wait_for_point"

    def wants(self, step_kind: StepKind, process: Identity) -> bool:
        return False


class MayInspect(Question):
    """This process has the wanted steps. `stop` answers that a later process is meant."""


@dataclass(frozen=True)
class MemrayWanted(Question):
    executable: str


@dataclass(frozen=True)
class MemrayLocation(Reply):
    folders: tuple[str, ...] = ()
    why_not: str | None = None
