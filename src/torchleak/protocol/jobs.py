"""What the controller asks of the probe."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar, Literal

from torchleak.trace.model import Depth, Limits
from torchleak.trace.steps import Identity, StepKind

FOLDER_VARIABLE = "TORCHLEAK_PROBE"
"""Names the private folder through which every process of a job finds it, and the controller."""
JOB_FILE, SOCKET_FILE, STOP_FILE, KEEPER_FILE = "job", "socket", "stop", "keeper"
INTERRUPTED_FILE, FINISHED_FILE = "interrupted", "finished"
"""The program is left to end in its own way from when the first exists until the second does."""
APART_FILE = "apart"
"""Under `watch`: the processes with a verdict of their own, which are nobody's `children`."""
UNSEEN_FILE = "unseen"
"""Made by a process whose calls the kernel does not report, such as a task of `srun`."""
COMPILE_CACHE = "torchinductor_cache"
"""On nullcuda: a folder in place of the user's caches. `origin_of` knows it by its name."""
MISSED_TRITON_FILE = "missed-triton"
"""Under `watch`, in place of the message."""
IMPORTERS_MARK = "/.//./."
"""Added to a folder's name, it lists that same folder and says that only modules are sought."""
KERNEL_QUESTION = "is-the-kernel-reporting"
"""No such folder exists, but removing it succeeds for a process whose calls the keeper sees."""
CHANGED_FILE, TRAINED_FILE, READ_BACK_FILE = "changed", "trained", "read-back"
"""Empty files in the journal's folder, each made when the run gets that far."""
JOURNAL_VARIABLE, UNDOES_VARIABLE = "TORCHLEAK_JOURNAL", "TORCHLEAK_UNDOES"
"""Every process of a trial run has the first, and so can be found wherever it has got to."""


@dataclass(frozen=True)
class Scenario:
    path: str
    source: str
    arguments: tuple[str, ...]
    variant: str | None
    size: str


@dataclass(frozen=True)
class Step:
    """What the user named as the step. With no field set, it is found as the program runs."""

    source: str | None = None
    """`optimizer`, `backward`, `model`, `batch`, `function`, `loop` or `run`."""
    function: str | None = None
    """`MODULE:FUNCTION`"""
    file: str | None = None
    """The loop's; None is the file that Python was started with."""
    line: int | None = None


@dataclass(frozen=True)
class Program:
    command: tuple[str, ...]
    step: Step = Step()
    path: str | None = None
    source: str | None = None
    """For a script: the Python that runs in place of the file at `path`, such as a notebook."""


class Task:
    """What to do with a workload."""

    exact_heap: ClassVar[bool] = True
    """Whether the allocators are set up for counting, which slows a step down."""
    calibrates: ClassVar[bool] = True
    """Whether the heap counter is tried on a large block, which moves malloc's thresholds."""

    @property
    def observer(self) -> str:
        """`module:Class` in the probe. It takes a Setting, and is told of the steps."""
        raise NotImplementedError

    @property
    def at_import(self) -> str | None:
        """`module:function` in the probe, called with the task as soon as torch is imported."""
        return None

    def wants(self, step_kind: StepKind, process: Identity) -> bool:
        """Whether the observer is to hear of these steps."""
        return True


@dataclass(frozen=True)
class Measure(Task):
    limits: Limits
    segments: bool = False
    observer = "observers:Measurement"


@dataclass(frozen=True)
class TimeImport(Task):
    exact_heap = False


@dataclass(frozen=True)
class Watch(Task):
    """The program runs to its own end, and its processes ask nothing and wait for nothing."""

    exact_heap = False


@dataclass(frozen=True)
class SeriesTask(Task):
    """About the one kind of step, in the one process, that an earlier run has chosen."""

    step_kind: StepKind | None
    process: Identity

    def wants(self, step_kind: StepKind, process: Identity) -> bool:
        return (step_kind, process) == (self.step_kind, self.process)


@dataclass(frozen=True)
class FollowResident(SeriesTask):
    """Follow resident memory, with the allocator as the user has it."""

    step_kind: StepKind
    steps: int
    seconds: float
    most_bytes: int
    layout: int = 0
    """0 leaves the heap as it is, 1 provokes holes, and each other number rearranges it."""
    exact_heap = calibrates = False
    observer = "plain_run:ResidentFollower"


@dataclass(frozen=True)
class TakeTurns(SeriesTask):
    """Time the steps. With no `step_kind`, the whole run from the import of torch to the exit."""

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


@dataclass(frozen=True)
class Guard:
    """How a user's program is kept from changing files or sending made-up values."""

    journal: str
    undoes: bool = True
    keeps_offline: bool = False
    """From the moment that nullcuda's made-up values are read back."""
    notes_reads: bool = False

    @property
    def variables(self) -> dict[str, str]:
        return {JOURNAL_VARIABLE: self.journal, UNDOES_VARIABLE: "1" * self.undoes}


@dataclass(frozen=True)
class Job:
    task: Task
    workload: Scenario | Program
    device: str
    preload: tuple[str, ...] = ()
    package_dirs: tuple[str, ...] = ()
    guard: Guard | None = None
    """None for the catalogue's scenarios, which change no one's files."""
    offers_triton: bool = False
    """If the program misses Triton, the controller will install it and start the job again."""


@dataclass(frozen=True)
class Prepare:
    """The fork server's first order: what to import once for all of its jobs."""

    modules: tuple[str, ...]
    package_dirs: tuple[str, ...]


@dataclass(frozen=True)
class Reply:
    """The answer to a question. The process stands still until it comes."""

    action: Literal["go_on", "census", "repeat", "stop"] = "go_on"
    measured_apart: tuple[int, ...] = ()
    """Processes with a verdict of their own, which are nobody's `children`."""
    depth: Depth = "containers"
