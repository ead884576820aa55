"""A trace: what was asked, what each process read, and how the run ended. It holds no verdict."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal, Mapping

from torchleak.trace.counters import Resource
from torchleak.trace.steps import SOURCES, Identity, LoopProgress, StepKind

Stop = Literal["quiet", "steps", "budget", "piled", "ended"]
"""Why no more of a process's steps were followed."""
Depth = Literal["containers", "logs", "records"]
"""What a census weighs. Each takes longer than the one before, and includes it."""


@dataclass(frozen=True)
class Limits:
    """Stored keys hash its `repr`, so its name and fields must stay as they are."""

    budget: float = 15.0
    max_steps: int = 2500
    min_steps: int = 0


@dataclass(frozen=True)
class Policy:
    """What the user asked for."""

    observer: Literal["check", "catalogue", "api", "watch"] = "check"
    limits: Limits = Limits()
    tolerate: float | None = None
    """Bytes of growth a step that pass."""
    is_step_named: bool = False
    is_command: bool = False
    """Another program may follow the one that is running, as in a shell script."""
    patience: float = 0.0
    """The longest wait, in seconds, for a loop that may be set-up to end."""
    memory_cap: int | None = None


@dataclass(frozen=True, order=True)
class Room:
    free: int
    place: str = "host"
    """`host`, `cgroup`, `shared memory` or `device`."""


@dataclass(eq=False)
class Series:
    """The readings after the steps of one kind.

    Beside the counters each has `step`; `pass`, which rises when the steps start afresh; and
    `waited`, the microseconds that the process has so far lost to other work and to the probe.
    """

    step_kind: StepKind
    samples: dict[str, list[int]] = field(default_factory=dict)
    times: list[float] = field(default_factory=list)
    """By the machine's monotonic clock, as the probe read it."""
    deepest_falls: dict[str, int] = field(default_factory=dict)
    """Of late, for each counter. Only under `watch`, where thinning the readings hides them."""

    def add(self, values: Mapping[str, int], time: float) -> None:
        for name in values.keys() - self.samples.keys():  # a GPU may come into use late
            self.samples[name] = [0] * len(self.times)
        for name, column in self.samples.items():
            column.append(values.get(name, 0))
        self.times.append(time)

    @property
    def steps(self) -> int:
        return self.samples["step"][-1]

    @property
    def passes(self) -> int:
        return self.samples["pass"][-1]

    @property
    def rank(self) -> tuple[int, int]:
        """Higher for a better source, and then for more steps."""
        return -SOURCES.index(self.step_kind.source), self.steps

    def own_time(self, index: int) -> float:
        """The time of a reading, had the program had the machine to itself."""
        waited = self.samples["waited"][index] if "waited" in self.samples else 0
        return self.times[index] - waited / 1e6


@dataclass(frozen=True)
class Weighed:
    """Memory that a census found to have a harmless owner."""

    cause: Literal["log", "records", "limited", "dataset", "gathered"]
    """`gathered` is in a loop's own variables. That is harmless only if the loop is set-up."""
    amounts: dict[str, int]
    """Bytes, by counter."""
    error: int = 0
    """How far the amounts may be off."""
    name: str = ""
    length: int = 0
    limit: int = 0


@dataclass(frozen=True)
class Census:
    step_kind: StepKind
    step: int
    owners: dict[str, Weighed]
    """An owner has the same key in every census."""
    has_worked: bool = True


@dataclass(frozen=True)
class PlainRun:
    """The same steps once more, with malloc as the user has it: `rss`, `heap` and `free`."""

    step_kind: StepKind
    samples: dict[str, list[int]]
    mmap_threshold: int | None = None
    """The remedy that this run tried."""


@dataclass(eq=False)
class ProcessTrace:
    pid: int
    identity: Identity = field(default_factory=Identity)
    role: Literal["main", "rank", "worker"] = "main"
    device: str = "cpu"
    series: list[Series] = field(default_factory=list)
    running: tuple[LoopProgress, ...] = ()
    """At the latest reading, outermost first."""
    censuses: list[Census] = field(default_factory=list)
    plain_runs: list[PlainRun] = field(default_factory=list)
    stop: Stop = "ended"
    warned_at: float | None = None
    """Under `watch`: the time of the latest reading at which its growth was sure."""
    peak_host_bytes: int | None = None
    peak_device_bytes: int | None = None
    device_free_bytes: int | None = None
    notes: tuple[str, ...] = ()
    details: dict[str, Any] = field(default_factory=dict)

    def series_of(self, step_kind: StepKind) -> Series | None:
        return next((series for series in self.series if series.step_kind == step_kind), None)

    @property
    def latest(self) -> Series:
        return max(self.series, key=lambda series: series.times[-1])


@dataclass(frozen=True)
class Exhaustion:
    """Something ran out."""

    resource: Resource
    message: str
    stranded: int = 0
    shortfall: int | None = None


@dataclass(frozen=True)
class Ending:
    how: Literal[
        "running", "well", "left", "stalled", "busy", "cut_short", "failed", "unsupported"
    ] = "running"
    """`stalled`: it had no more steps to take. `busy`: it went on working, and took none.

    `cut_short`: ended through no bug of its. `left`: it goes on, and is watched no longer.
    """
    reason: str = ""
    exhaustion: Exhaustion | None = None
    was_killed: bool = False
    """Under `watch`: by SIGKILL, which is how the kernel ends a job when memory runs out."""


@dataclass(eq=False)
class Trace:
    policy: Policy
    room: Room
    machine_bytes: int = 0
    """All of the host's memory; 0 if it is not known."""
    most_descriptors: int = 0
    processes: list[ProcessTrace] = field(default_factory=list)
    ending: Ending = Ending()
    header: dict[str, Any] = field(default_factory=dict)
    """What was run, and where: the fields that a record begins with."""
    notes: list[str] = field(default_factory=list)
    details: dict[str, Any] = field(default_factory=dict)
