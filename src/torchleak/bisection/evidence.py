"""Pure: what the verdicts so far say about each release, and about the one fault being followed."""

from collections.abc import Sequence
from functools import cache
from itertools import pairwise
from typing import Literal

from packaging.version import Version

from torchleak.history.change import (
    CANNOT_TELL,
    Span,
    Timeline,
    against_best,
    estimates_in,
    find_spans,
)
from torchleak.history.observation import Observation, ObservedFault, most_severe

State = Literal["affected", "unaffected", "unknown"]


class Evidence:
    """It follows the most severe fault seen so far, so a later release can regrade earlier ones."""

    def __init__(self, releases: Sequence[str], timeline: Timeline) -> None:
        self.releases = list(releases)
        tried = against_best({r: timeline[r] for r in releases if r in timeline})
        self.fault = most_severe([f for found in tried.values() for f in found.faults])
        self.timeline = {r: self._as_evidence(found) for r, found in tried.items()}
        self.conclusive = [r for r, found in self.timeline.items() if found.is_conclusive]
        self.skipped = [r for r, found in self.timeline.items() if not found.is_conclusive]
        self.in_doubt = [r for r in self.skipped if self.timeline[r].reason == CANNOT_TELL]
        self.out_of_memory = [r for r in self.conclusive if self.timeline[r].ran_out]
        self.affected = [r for r in self.conclusive if self.timeline[r].shows(self.fault)]
        self.unaffected = [r for r in self.conclusive if r not in self.affected]

    def between(self, older: str | None, newer: str | None) -> list[str]:
        """Without the two themselves. None is that end of the history."""
        start = self.releases.index(older) + 1 if older else 0
        return self.releases[start : self.releases.index(newer) if newer else None]

    def untried(self, older: str | None = None, newer: str | None = None) -> list[str]:
        return [release for release in self.between(older, newer) if release not in self.timeline]

    def state(self, release: str) -> State:
        """As measured, or else as inferred from two neighbours that agree."""
        if release in self.timeline:
            if release in self.skipped:
                return "unknown"
            return "affected" if release in self.affected else "unaffected"
        sides = (self.between(None, release)[::-1], self.between(release, None))
        measured = [[self.state(r) for r in side if r in self.timeline] for side in sides]
        if all(states[:1] == ["unknown"] for states in measured):
            return "unknown"
        older, newer = ([state for state in side if state != "unknown"] for side in measured)
        return older[0] if older and older[:1] == newer[:1] else "unknown"

    def behaviour(self, release: str) -> object:
        other = self.other_fault(release)
        return self.state(release), other and other.kind

    def ranges(self) -> list[Span]:
        """Of affected releases, oldest first."""
        return [span for span in self._spans() if span.first in self.affected]

    def other_faults(self) -> list[Span]:
        return [span for span in self._spans() if span.first not in self.affected]

    def boundaries(self) -> list[tuple[str, str]]:
        """(older, newer) wherever the fault comes or goes, the newest first."""
        pairs = pairwise(self.conclusive)
        return [(a, b) for a, b in pairs if self.state(a) != self.state(b)][::-1]

    def jumps(self) -> list[tuple[str, str]]:
        """(older, newer), both affected, between which a figure makes most of its whole change."""
        found, half = estimates_in(self.timeline), self.fault.size / 2 if self.fault else 0
        return [
            (a, b)
            for a, b in pairwise(self.conclusive if found else ())
            if {a, b} <= {*self.affected} & found.keys()
            and abs(found[a].value - found[b].value) > half
            and found[a].differs_from(found[b])
        ]

    def other_fault(self, release: str) -> ObservedFault | None:
        """What is wrong with a release that does not have the followed fault."""
        return most_severe(self.timeline[release].faults) if release in self.unaffected else None

    def _spans(self) -> list[Span]:
        return find_spans(self.timeline, lambda a, b: self.behaviour(a) == self.behaviour(b))

    def _as_evidence(self, found: Observation) -> Observation:
        if not (found.is_conclusive and found.could_miss(self.fault)):
            return found
        reason = (
            f"it reads {found.verdict}, but this build hides its tensors from the heap counter, "
            "and the fault is too fine for resident memory to show"
        )
        return Observation("inconclusive", reason=reason)


@cache
def minor(release: str) -> str:
    """`2.5` of `2.5.1`, and of `2.5.post1`."""
    version = Version(release)
    return f"{version.epoch}!" * bool(version.epoch) + f"{version.major}.{version.minor}"
