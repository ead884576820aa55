"""What the probe sees when it runs a workload again for `explain`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from torchleak.protocol.messages import Final, Message
from torchleak.trace.steps import Identity


@dataclass(frozen=True)
class Frame:
    function: str
    file: str
    line: int
    origin: Literal["user", "library", "native"]
    source: str | None = None
    """Only in a notebook's cell, which has no file to read it from."""


@dataclass(frozen=True)
class LiveStack:
    counter: str
    frames: tuple[Frame, ...]
    """Outermost first."""
    live: list[int]
    """Bytes at each mark."""


@dataclass(frozen=True)
class AllocationTrace(Final):
    marks: list[int]
    stacks: list[LiveStack]


@dataclass
class Tensors:
    shape: tuple[int | None, ...]
    """None stands for a length that varies."""
    dtype: str
    device: str
    grad_fn: str | None
    count_per_step: float
    """0 for a single tensor that grows, or that pins a segment."""
    chain: list[str] | None
    """None where Python cannot reach them."""


@dataclass
class GrowingObject:
    kind: Literal["user", "library"]
    scope: str
    chain: list[str]
    same_graph: list[str]
    alike: int
    visible: float
    """Bytes a step that Python can see behind it."""
    graph_nodes: float
    kept_at: Frame | None = None
    """The user's line during which it grows."""
    freed: float = 0.0
    """Bytes a step that letting go of it gave back."""


@dataclass
class Survey(Message):
    """Sent before any holder is let go, so that it stands if that crashes the process."""

    holders: list[GrowingObject]
    tensors: list[Tensors]
    descriptors: dict[str, float]
    threads: dict[str, float]
    symptoms: dict[str, float]
    """Counts that rise with well-known mistakes."""
    ownerless: dict[str, float]
    """Objects that only native code keeps, by type. Like the three above, in counts a step."""
    autocast_cache: float = 0.0
    only_infers: bool = False
    """The steps call a model and take no gradient."""


class WeighedSurvey(Survey, Final):
    """Sent after the holders were let go of, with the bytes that each freed."""


@dataclass(frozen=True)
class Cycle:
    loop: str
    """An expression that leads from a member back to itself."""
    members: list[str]
    holds: list[str]
    """The chain from that member to the largest thing behind it."""
    count_per_step: float
    bytes_per_step: int
    """What Python can see behind it."""


@dataclass(frozen=True)
class Cycles(Final):
    cycles: list[Cycle]
    tensors: list[Tensors]


@dataclass(frozen=True)
class Pins(Final):
    """The live blocks in part-used segments. Each has its share of the segment's free bytes."""

    stacks: list[LiveStack]
    tensors: list[tuple[int, Tensors]]


@dataclass(frozen=True)
class ReachedStep(Message):
    step: int
    is_early_mark: bool = False
    """A mark was taken here, earlier than planned, to keep to the time budget."""


@dataclass
class LiveHolder:
    """What holds memory at one point. The fields are those of `explain --at --json`."""

    kind: Literal["user", "library", "cycle", "cublas", "pinned_cache", "allocator_cache", "native"]
    counter: str
    bytes: int
    chain: tuple[str, ...] = ()
    scope: str = ""
    released: bool = False
    """Whether letting go of it gave the memory back."""
    has_graph: bool = False
    """Its bytes include what an autograd graph behind it has saved."""
    advice: str | None = None
    entries: int | None = None
    """Of a list, dictionary or other collection."""
    also_held_by: tuple[str, ...] = ()
    is_estimate: bool = False
    """Only a sample of its entries was weighed."""
    grown_bytes: int | None = None
    """Since an earlier look at a running job."""
    file: None = None
    line: None = None
    """One look cannot tell which statement kept it."""


@dataclass(frozen=True)
class Alive(Message):
    """Sent before the holders are let go of, in case that crashes the process, and again after."""

    process: Identity
    holders: list[LiveHolder]
    stacks: list[LiveStack]
    device: dict[str, int]
    """The allocator's counters."""
    raised: str | None
    missing: list[str]
    notes: list[str]
