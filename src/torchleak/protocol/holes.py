"""Following resident memory with the allocator as the user has it."""

from __future__ import annotations

from dataclasses import dataclass

from torchleak.protocol.jobs import Task
from torchleak.protocol.messages import Final
from torchleak.trace.steps import Identity, StepKind


@dataclass(frozen=True)
class FollowResident(Task):
    step_kind: StepKind
    process: Identity
    steps: int
    seconds: float
    most_bytes: int
    exact_heap = calibrates = False
    observer = "plain_run:ResidentFollower"

    def wants(self, step_kind: StepKind, process: Identity) -> bool:
        return (step_kind, process) == (self.step_kind, self.process)


@dataclass(frozen=True)
class Followed(Final):
    samples: dict[str, list[int]]
