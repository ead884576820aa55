"""The task and the message with which workloads are timed in turns."""

from __future__ import annotations

from dataclasses import dataclass

from torchleak.protocol.jobs import Task
from torchleak.protocol.messages import Question
from torchleak.trace.steps import Identity, StepKind


@dataclass(frozen=True)
class TakeTurns(Task):
    step_kind: StepKind | None
    """None times the whole run, from the import of torch to the exit."""
    process: Identity
    warm_up: int
    """Steps before the first turn."""
    turn_seconds: float
    """A turn ends with the first step that ends after this long."""
    device: str
    core: int | None
    keeps_heap: bool
    """malloc has been told never to give memory back."""
    exact_heap = False
    observer = "turns:TurnTaker"

    @property
    def at_import(self) -> str | None:
        return None if self.step_kind else "turns:time_whole_run"

    def wants(self, step_kind: StepKind, process: Identity) -> bool:
        return (step_kind, process) == (self.step_kind, self.process)


@dataclass(frozen=True)
class Turn(Question):
    """The answer begins the next turn."""

    seconds: float | None
    """For each step of the turn that has just ended, if one has."""
