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

    @property
    def usable(self) -> int | None:
        return None if self.capacity is None else self.capacity - self.context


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
    """None without a capacity, unless it ran out of memory all the same; and after an error."""
    failure: str | None = None
    """What ended the program, if it did not end well."""
    traceback: str = ""
    step_source: str | None = None
    misses_validation: bool = False
    """It was stopped while it trained, and no validation pass had come."""
    was_stopped: bool = False
    output: Output = field(default_factory=Output)
    device_notes: tuple[str, ...] = ()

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
