"""What a bisection varies: the releases of torch, or those of another package."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field

from torchleak.measuring.measurer import Measurer, Torch
from torchleak.measuring.request import Request
from torchleak.releases.builds import Build
from torchleak.support.errors import UsageError

Moves = Mapping[str, tuple[str, str]]
"""For each package that could not be held still: its usual version, and the one that was taken."""


@dataclass(frozen=True)
class PreparedRelease:
    """One release, as a torch and a request to measure on it."""

    torch: Torch
    request: Request
    python: str | None = None
    numpy: str | None = None
    is_repeat: bool = False
    """A confirmation with the same settings, for which the first verdict must not be reused."""
    moved: Moves = field(default_factory=dict)

    @property
    def overrides(self) -> dict[str, str | None]:
        """What sets its stored verdict apart from the standard one."""
        repeat = "repeat" if self.is_repeat else None
        build = self.torch.id if isinstance(self.torch, Build) else None
        return {"python": self.python, "numpy": self.numpy, "repeat": repeat, "build": build}

    def measurer(self) -> Measurer:
        return Measurer(self.torch, self.python, self.numpy)


@dataclass(frozen=True)
class SharedSetup:
    """How alike the two sides of a boundary were made."""

    python: str | None = None
    numpy: str | None = None
    differing: Sequence[str] = ()
    """The other packages of which no version suits both."""


class Axis(ABC):
    package: str
    known: Sequence[str]
    """Every release that pip could choose, oldest first."""
    held_torch: str | None = None
    """Where the package is another."""
    has_pins = True
    """pip can be told to avoid its releases."""

    @property
    def commits(self) -> Mapping[str, str]:
        """Of the builds that were installed."""
        return {}

    def date_of(self, release: str) -> str | None:
        return None

    def revision_of(self, release: str) -> str | None:
        """Its tag or commit in PyTorch's repository."""
        return None

    def may_run(self, release: str) -> bool:
        """False where that can be told without an install."""
        return True

    def installed(self) -> frozenset[str]:
        return frozenset()

    def foreseen(self, release: str) -> PreparedRelease | None:
        """None where it takes an install to say what would be measured."""
        return None

    @abstractmethod
    def prepare(
        self, release: str, upcoming: Iterator[str]
    ) -> AbstractContextManager[PreparedRelease]:
        """Raises Unavailable. `upcoming` may be wanted next, the likeliest first."""

    @abstractmethod
    def pair(
        self, older: str, newer: str
    ) -> tuple[SharedSetup, PreparedRelease, PreparedRelease] | None:
        """The two, with as little else between them as can be."""


def within_ends(releases: Sequence[str], good: str | None, bad: str | None) -> list[str]:
    if good and good == bad:
        raise UsageError(f"--good and --bad both name {good}; give two different releases")
    first, last = sorted(map(releases.index, (good, bad))) if good and bad else (0, len(releases))
    return list(releases[first : last + 1])
