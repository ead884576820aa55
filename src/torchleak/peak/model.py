"""The answer of `peak`, and the ways in which one moment's memory is added up."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import TypeVar

from torchleak.measuring.output import Output
from torchleak.measuring.request import Request
from torchleak.protocol.peak import CATEGORIES, BlockGroup, Moment, Profile

K = TypeVar("K")


@dataclass(frozen=True)
class Capacity:
    capacity: int | None = None
    context: int = 0
    """Set aside for what a real device takes before the first tensor."""
    per_communicator: int = 0
    """Set aside on nullcuda for NCCL's buffers, unless the user has chosen the context."""
    nccl: int = 0
    """What that came to in a run."""

    @property
    def set_aside(self) -> int:
        return self.context + self.nccl

    @property
    def usable(self) -> int | None:
        return None if self.capacity is None else self.capacity - self.set_aside


@dataclass(frozen=True)
class Peak:
    request: Request
    """With the device that was measured."""
    room: Capacity
    torch: str | None = None
    profile: Profile | None = None
    """Of the process that ran out of memory, or else of the fullest."""
    processes: tuple[Profile, ...] = ()
    fits: bool | None = None
    """None without a capacity, unless it ran out of memory all the same; after an error; and
    where there is a reason to be `unsure`."""
    failure: str | None = None
    """What ended the program, if it did not end well."""
    traceback: str = ""
    step_source: str | None = None
    misses_validation: bool = False
    """It was stopped while it trained, and no validation pass had come."""
    was_stopped: bool = False
    output: Output = field(default_factory=Output)
    device_notes: tuple[str, ...] = ()
    gpus: int | None = None
    """How many were simulated."""
    host_peak: int | None = None
    """On cpu, of all the job's processes. Otherwise of the fullest, with its workers."""
    unsure: tuple[str, ...] = ()
    """Why the program may need more than was seen."""
    is_tight: bool = False
    """The only such reason is that it came close to the capacity."""
    with_room: "Peak | None" = None
    """Where it did not fit in nullcuda, a second run that was refused nothing."""

    @property
    def is_undecided(self) -> bool:
        has_limit = self.room.capacity is not None or self.request.device == "cuda"
        return self.fits is None and has_limit and bool(self.unsure)

    @property
    def least_needed(self) -> int | None:
        """What the program has been seen to ask for at one time."""
        if self.profile is None:
            return self.host_peak
        figures = [self.profile.peak.allocated]
        if self.request.device == "cpu":
            figures.append(self.host_peak or 0)
        if self.request.device == "mps":
            figures.append(self.profile.reserved or 0)
        if refusal := self.profile.refusal:
            figures.append(refusal.moment.allocated + refusal.requested)
        return max([*figures, (self.with_room and self.with_room.least_needed) or 0])

    @property
    def needed(self) -> int | None:
        """The peak that it reaches with room enough, if a run has shown that."""
        if self.with_room:
            return self.with_room.needed
        is_whole = self.profile and not (self.failure or self.profile.refusal or self.unsure)
        return self.least_needed if is_whole else None

    @property
    def shortfall(self) -> int | None:
        """Where the tensors alone would fit, it is what the failed request lacked."""
        if self.fits is not False:
            return None
        usable = self.room.usable or (self.profile and self.profile.device_size)
        lacking = (self.least_needed or 0) - usable if usable else 0
        if lacking <= 0 and self.profile and self.profile.refusal:
            lacking = self.profile.refusal.requested - self.profile.refusal.free
        return lacking if lacking > 0 else None

    @property
    def is_error(self) -> bool:
        return self.failure is not None and self.fits is not False

    @property
    def shown(self) -> Moment | None:
        """The moment to report: where it ran out of memory, or else the peak."""
        if self.profile is None:
            return None
        return self.profile.refusal.moment if self.profile.refusal else self.profile.peak


def categories(moment: Moment) -> dict[str, int]:
    sizes = dict.fromkeys(CATEGORIES, 0) | dict(add_up(moment.holdings, lambda h: h.category))
    sizes["other"] += moment.allocated - sum(sizes.values())
    return sizes


def add_up(
    holdings: Iterable[BlockGroup], key: Callable[[BlockGroup], K | None]
) -> list[tuple[K, int]]:
    """Largest first. Those with no key are left out."""
    sizes: Counter[K] = Counter()
    for holding in holdings:
        if (name := key(holding)) is not None:
            sizes[name] += holding.bytes
    return sizes.most_common()


def highest_in_step(profile: Profile) -> dict[str, int]:
    """Each category at its own highest: gradients, for one, may be gone at the peak."""
    return dict(zip(CATEGORIES, profile.highest, strict=True))
