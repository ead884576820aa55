"""What ends a step, and where in the program."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Iterator, Literal, get_args

Source = Literal[
    "scenario", "run", "function", "optimizer", "backward", "model", "batch", "loop", "time"
]
SOURCES: tuple[Source, ...] = get_args(Source)
"""What can end a step, the most informative first."""
TRAINING = ("optimizer", "backward")
TICKS_PER_SECOND = 100
"""A process that is followed from outside has ticks of the clock for steps: the source `time`."""


@dataclass(frozen=True)
class Loop:
    """A `for` or `while` of the user's, where the program reached it."""

    file: str
    line: int
    around: Loop | None = None
    way_in: tuple[int, ...] = ()
    """The calling lines, and the number of the case: one loop may be run for two experiments."""
    has_sequel: bool = False
    """The program has more to run after it than Python's built-in functions."""
    before_loop: bool = False
    """Another loop comes after it."""
    in_model: bool = False
    """It runs inside a method of a model, such as `generate`."""

    def outwards(self) -> Iterator[Loop]:
        yield self
        if self.around:
            yield from self.around.outwards()


@dataclass(frozen=True)
class StepKind:
    """One source of steps, in one loop."""

    source: Source
    loop: Loop | None = None

    @property
    def outermost(self) -> Loop | None:
        return list(self.loop.outwards())[-1] if self.loop else None

    @property
    def is_repeated(self) -> bool:
        """torchleak itself calls the step again and again, so there are no epochs or phases."""
        return self.source in ("scenario", "run")

    @property
    def is_by_the_clock(self) -> bool:
        return self.source == "time"


@dataclass(frozen=True)
class LoopProgress:
    """How far a running loop, or a DataLoader where `loop` is None, has got."""

    loop: Loop | None
    seconds_left: float | None
    """None where its length is not known."""
    share_done: float | None = None


@dataclass(frozen=True)
class Identity:
    """Tells a program's processes apart, from one run to the next."""

    rank: int | None = None
    name: str = "MainProcess"
    """As `multiprocessing` has it."""
