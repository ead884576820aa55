"""What `peak` asks of the probe, and what it is told."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal, get_args

from torchleak.protocol.findings import Frame
from torchleak.protocol.jobs import Task
from torchleak.protocol.messages import Message, Question
from torchleak.trace.steps import Identity, LoopProgress, StepKind

CATEGORIES = ("parameters", "gradients", "optimizer", "activations", "temporaries", "other")
Phase = Literal["setup", "forward", "backward", "optimizer", "evaluation", "step"]
"""`step` is any part of a step that is none of the others."""
Doubt = Literal[
    "read_back",
    "value_shapes",
    "cudnn",
    "cufft",
    "unsized_workspace",
    "unimplemented",
    "tensors_only",
    "sampled",
    "resident",
    "events_lost",
]
GuessKind = Literal["largest", "unbounded", "size", "branch"]
"""A shape that took its largest size, or has none; or what a made-up value was used as."""
Variation = Literal["constant", "passes_agree", "one_pass", "larger_ahead", "varied"]
"""Of the steps' sizes. `passes_agree` and `one_pass` vary, but have been through whole passes of
their loop. With `larger_ahead`, the data or the source shows a change that is yet to come."""
VARIATIONS: tuple[Variation, ...] = get_args(Variation)
BUDGETS_FOR_A_PASS = 30
"""How long a whole pass through data of varying size may take."""
ZERO_BUCKETS = "ZeRO's buckets"


@dataclass(frozen=True)
class FindPeak(Task):
    device: str
    limit: int | None = None
    """The most that a real GPU's allocator may reserve."""
    snapshot: bool = False
    only_total: bool = False
    """The figure that a history stores. No hooks are installed, so it has no parts."""
    step_kind: StepKind | None = None
    """With `only_total`, the steps that count. None means the whole run."""
    budget: float | None = None
    """The user's, in seconds. With it, the data is looked through for its largest batch."""
    has_room_enough: bool = False
    """nullcuda grants whatever is asked for, beyond the capacity that it reports."""
    communicator_bytes: int = 0
    """What each of NCCL's communicators takes of nullcuda's capacity."""
    observer = "peak.observer:PeakObserver"
    at_import = "peak.observer:start"

    @property
    def exact_heap(self) -> bool:  # type: ignore[override]
        return self.only_total

    def wants(self, step_kind: StepKind, process: Identity) -> bool:
        return not self.only_total or step_kind == self.step_kind


@dataclass(frozen=True)
class Stepped(Question):
    """A reply of `census` asks for a Profile."""

    step_kind: StepKind
    step: int
    running: tuple[LoopProgress, ...]
    is_evaluating: bool
    has_optimizer: bool
    mentions_validation: bool
    awaits_largest: bool = False
    """A loader's largest batch is yet to be found, or to go through the model."""
    variation: Variation = "constant"


@dataclass(frozen=True)
class BlockGroup:
    """Blocks that are alike in every way, and alive at one moment."""

    category: str
    size: int
    """Of each block, before the allocator rounds it."""
    count: int
    site: Frame | None
    phase: Phase
    """The one in which they were made."""
    module: str | None
    shape: tuple[int, ...] | None
    dtype: str | None
    is_per_batch: bool = False
    """Made in a pass through the model, and not in the shape of a parameter."""
    is_unused_graph: bool = False
    """Kept for a backward pass that never came."""
    is_spare_output: bool = False
    """A model's output that only a variable keeps."""
    operator: str | None = None
    """The node of the backward pass that made them. `site` is then its forward line."""
    name: str | None = None
    """For what torch or a library keeps for itself, such as a workspace."""

    @property
    def bytes(self) -> int:
        return self.size * self.count


@dataclass(frozen=True)
class Moment:
    allocated: int
    """It exceeds the sum of the holdings by the allocator's rounding, and by untraced blocks."""
    step: int
    phase: Phase | None
    site: Frame | None
    holdings: tuple[BlockGroup, ...]
    operator: str | None = None
    forward_site: Frame | None = None
    batch: int | None = None
    """The number of the batch that was brought forward for it."""


@dataclass(frozen=True)
class Guess:
    """A line at which nullcuda had no value to go by."""

    kind: GuessKind
    site: Frame | None


@dataclass(frozen=True)
class LoaderScan:
    """A look through one DataLoader's batches, without the model."""

    seen: int
    length: int | None
    is_whole: bool
    varies: bool
    whole_seconds: float | None
    """What a whole look takes, at its pace."""
    largest: int | None
    """The number of the batch that was brought forward."""
    has_run: bool = False
    """That batch has been through the model."""
    is_a_share: bool = False
    """The program's own loader has only its rank's batches."""


@dataclass(frozen=True)
class FailedRequest:
    """A request that the device could not meet."""

    requested: int
    free: int
    reserved: int
    moment: Moment


@dataclass(frozen=True)
class PinnedSegment:
    size: int
    allocated: int
    pin: BlockGroup
    """Its largest live block."""


@dataclass(frozen=True)
class TimelinePoint:
    phase: Phase
    levels: tuple[int, ...]
    """In the order of CATEGORIES."""


@dataclass(frozen=True)
class MemoryPractices:
    """How the program already treats memory. Advice depends on it."""

    autocast: bool = False
    checkpoints: bool = False
    foreach: bool = False
    expandable_segments: bool = False
    allocator_settings: str = ""
    """The variable that is in force, with its value."""
    batch: int | None = None
    shards: bool = False
    zero_stage: int | None = None
    """None without DeepSpeed."""


@dataclass(frozen=True)
class Profile(Message):
    """One process so far. A later one replaces an earlier."""

    process: Identity
    peak: Moment
    reserved: int | None
    steps: int
    is_rising: bool
    """The last steps each ended with more than the one before."""
    refusal: FailedRequest | None
    phases: dict[Phase, int]
    """The highest level in each."""
    timeline: tuple[TimelinePoint, ...]
    """Over the step that ran out of memory, or else that of the peak."""
    highest: tuple[int, ...]
    """Each category's own highest level in that step."""
    device_size: int | None
    pinned: tuple[PinnedSegment, ...]
    practices: MemoryPractices
    doubts: tuple[Doubt, ...]
    other_devices: int
    snapshot: dict[str, Any] | None
    resident: int = 0
    """The peak of this process alone, with its imports and without mapped files."""
    gpu: int = 0
    """The fullest of those that the process used. The figures are for that one."""
    host_peak: int = 0
    """With its workers, and without mapped files."""
    host_at_import: int = 0
    pinned_bytes: int | None = None
    convolution_workspace: tuple[int, int] = (0, 0)
    """The least and the most that cuDNN would take on top of the peak."""
    nccl_bytes: int = 0
    """The most that nullcuda set aside for NCCL's buffers."""
    guesses: tuple[Guess, ...] = ()
    scans: tuple[LoaderScan, ...] = ()
    variation: Variation = "constant"
    unused_loader_ratio: float = 0.0
    """How many times as large as the steps' the batches of a loader that has not begun are."""
    skips_training: bool = False
    """It has an optimizer or a model in training, and took no step with it."""
    rise_per_step: int = 0
    """What each of the last steps has added at least."""
