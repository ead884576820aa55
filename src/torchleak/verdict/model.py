"""What the judge finds. `Verdict.outcome` is the only place where an answer is decided."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from torchleak.trace.counters import BYTE_COUNTERS, Samples
from torchleak.trace.model import ProcessTrace, Series
from torchleak.trace.outcomes import FAULTS, Outcome
from torchleak.trace.steps import StepKind


@dataclass(frozen=True)
class Fault:
    kind: Literal["leak", "cycle", "fragmentation"]
    counter: str
    evidence: Literal[
        "steady",
        "passes",
        "jumps",
        "epoch",
        "copies",
        "device_filled",
        "garbage",
        "collector_off",
        "stranded",
        "shortfall",
        "holes",
    ]
    step_kind: StepKind
    rate: float = 0.0
    """Per step, in the counter's own unit."""
    size: int = 0
    """Bytes that are stranded, or in holes, or that a whole epoch would pile up."""
    detection_limit: float | None = None

    @property
    def bytes_per_step(self) -> int:
        return round(self.rate) if self.counter in BYTE_COUNTERS else 0

    @property
    def is_growth(self) -> bool:
        return self.kind == "leak" or self.evidence == "collector_off"

    @property
    def order(self) -> int:
        """Lower is graver."""
        return FAULTS.index(self.kind)


@dataclass(frozen=True)
class Allowance:
    """Growth with a harmless cause. It is subtracted, and decides nothing."""

    cause: Literal[
        "log", "records", "limited", "dataset", "segments", "trickle", "ordinary", "tolerated"
    ]
    counter: str
    rate: float
    name: str = ""
    """Of a container."""
    limit: int = 0
    """Of a container, in entries."""
    full_bytes: int = 0
    otherwise: str = ""
    """What tolerated growth would have been called."""

    @property
    def is_notable(self) -> bool:
        return self.counter in BYTE_COUNTERS and self.rate >= BYTE_COUNTERS[self.counter].floor / 2


@dataclass(frozen=True)
class Doubt:
    cause: Literal[
        "no_step",
        "few_steps",
        "min_steps",
        "rising",
        "few_passes",
        "jump",
        "set_up",
        "too_early",
        "busy",
    ]
    counter: str | None = None
    amount: float = 0.0
    """The gain of a pass or a jump; the steps that ran; otherwise growth per step."""


@dataclass(frozen=True)
class Plateau:
    counter: str
    size: float
    """Where the growth stopped, or will stop."""
    cache_rate: float = 0.0
    """Per step, where it is the device's cache that grows."""


@dataclass(frozen=True)
class BuildUp:
    """A steady climb within one pass."""

    step_kind: StepKind
    counter: str
    rate: float
    size: int
    """At the end of the pass."""
    first_step: int
    last_step: int
    overflows_in: int | None = None
    """The steps of the whole pass, where that does not fit."""


@dataclass(frozen=True)
class Verdict:
    faults: tuple[Fault, ...] = ()
    """Gravest first."""
    doubts: tuple[Doubt, ...] = ()
    plateau: Plateau | None = None
    allowances: tuple[Allowance, ...] = ()
    failure: Literal["error", "unsupported"] | None = None
    steps: int = 0
    detection_limit: float | None = None
    """Growth per step below this would have gone unseen."""
    stranded: int | None = None
    let_go: int = 0
    """Bytes that build up in each pass, and are then freed."""
    build_up: BuildUp | None = None
    """One that does not fit; else, where there is no fault, the largest that was let go."""
    too_large: tuple[Allowance, ...] = ()
    """Containers whose limit is no excuse, since they would not fit."""
    process: ProcessTrace | None = None
    series: Series | None = None
    samples: Samples = field(default_factory=dict)
    """The readings that it rests on: for a sawtooth, only the troughs."""
    unexplained: Samples = field(default_factory=dict)
    """All of the series' readings, less the allowances."""
    left_out: tuple[Series, ...] = ()
    """Set-up and single passes, which ended beside the program's real work."""
    processes: tuple[Verdict, ...] = ()

    @property
    def outcome(self) -> Outcome:
        if self.faults:
            return self.faults[0].kind
        if self.failure:
            return self.failure
        if self.doubts:
            return "inconclusive"
        return "bounded" if self.plateau else "clean"

    @property
    def growth(self) -> dict[str, float]:
        return {fault.counter: fault.rate for fault in reversed(self.faults) if fault.is_growth}

    @property
    def evidence(self) -> str | None:
        """For the gravest fault."""
        return self.faults[0].evidence if self.faults else None
