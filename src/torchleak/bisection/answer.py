"""Pure: what a finished search may claim."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from torchleak.bisection import pins
from torchleak.bisection.axis import Axis, SharedSetup
from torchleak.bisection.evidence import Evidence
from torchleak.bisection.metrics import MeasuredRelease
from torchleak.bisection.search import ReleaseSearch
from torchleak.history.change import LEAST_RISE, Span, Timeline
from torchleak.history.observation import Metric
from torchleak.measuring.request import Request
from torchleak.protocol.peak import Doubt
from torchleak.support.estimate import Estimate
from torchleak.support.units import MIB

Outcome = Literal[
    "found", "none_affected", "nothing_ran", "ends_contradicted", "disputed", "cannot_tell"
]
Standing = Literal["confirmed", "unconfirmed", "disputed"]

# A verdict's host peak is resident memory, which late imports and malloc's slack move too.
_HOST_PEAK_NOISE = 8 * MIB


@dataclass(frozen=True)
class Confirmation:
    """Both sides of a boundary, measured again with as little else between them as can be."""

    older: str
    newer: str
    setup: SharedSetup | None
    """None if the two share no Python."""
    timeline: Timeline

    @property
    def is_whole(self) -> bool:
        return sum(found.is_conclusive for found in self.timeline.values()) == 2


@dataclass(frozen=True)
class BisectionAnswer:
    search: ReleaseSearch
    request: Request
    measured: Mapping[str, MeasuredRelease]
    axis: Axis
    metric: Metric
    confirmations: Sequence[Confirmation] = ()

    @cached_property
    def evidence(self) -> Evidence:
        return Evidence(self.search.releases, {r: m.found for r, m in self.measured.items()})

    @cached_property
    def contradicted(self) -> list[str]:
        return self.search.contradicted(self.evidence.timeline)

    @property
    def outcome(self) -> Outcome:
        if self.evidence.in_doubt and not self.evidence.affected:
            return "cannot_tell"
        if not self.evidence.conclusive:
            return "nothing_ran"
        if self.contradicted:
            return "ends_contradicted"
        if any(self.dissenters(confirmation) for confirmation in self.confirmations):
            return "disputed"
        return "found" if self.evidence.affected else "none_affected"

    def dissenters(self, confirmation: Confirmation) -> list[str]:
        """The sides whose second verdict says the opposite of their first."""
        evidence = self.evidence
        if self.metric != "leak" and not confirmation.is_whole:
            return []
        return [
            release
            for release, found in confirmation.timeline.items()
            if found.is_conclusive and found.shows(evidence.fault) != (release in evidence.affected)
        ]

    def standing(self, confirmation: Confirmation) -> Standing:
        if self.dissenters(confirmation):
            return "disputed"
        return "confirmed" if confirmation.is_whole else "unconfirmed"

    def introduced(self, span: Span) -> str | None:
        return span.first if self._is_established(span.before, span.first) else None

    def fixed(self, span: Span) -> str | None:
        return span.after if self._is_established(span.last, span.after) else None

    def up_to(self, older: str, newer: str) -> list[str]:
        """The releases in which a change between the two may have come, `newer` included."""
        known = self.axis.known
        return list(known[known.index(older) + 1 : known.index(newer) + 1])

    @cached_property
    def safe(self) -> list[str]:
        """Measured without the fault.

        After a dispute, none: whatever changed that verdict may have decided the others too.
        """
        return list(self.evidence.unaffected) if self.outcome == "found" else []

    def upgrade(self, span: Span) -> str | None:
        newer = self.evidence.between(span.last, None)
        return next((release for release in newer if release in self.safe), None)

    def downgrade(self, span: Span) -> str | None:
        older = self.evidence.between(None, span.first)
        return next((release for release in reversed(older) if release in self.safe), None)

    @cached_property
    def excluded(self) -> list[str]:
        if self.outcome != "found" or not self.axis.has_pins:
            return []
        return pins.excluded(self.axis.known, self.evidence.affected, self.safe)

    @property
    def pin(self) -> str | None:
        return pins.specifier(self.axis.known, self.excluded)

    @property
    def device_notes(self) -> tuple[str, ...]:
        here = (each for each in self.measured.values() if each.device == self.request.device)
        return next((each.device_notes for each in here if each.device_notes), ())

    @property
    def doubts(self) -> dict[Doubt, list[str]]:
        """The releases that each is about."""
        doubts = sorted({doubt for each in self.measured.values() for doubt in each.doubts})
        return {d: [r for r, each in self.measured.items() if d in each.doubts] for d in doubts}

    @property
    def peak_change(self) -> tuple[tuple[str, int], tuple[str, int]] | None:
        """Where no leak was found: the lowest and the highest peak seen, if they are far apart."""
        records = {
            r: record for r in self.evidence.conclusive if (record := self.measured[r].found.record)
        }
        on_host = self.request.device == "cpu"
        seen = {
            r: v.peak_host_bytes if on_host else v.peak_device_bytes for r, v in records.items()
        }
        peaks = sorted(((r, v) for r, v in seen.items() if v is not None), key=lambda p: p[1])
        if not peaks or any(record.verdict == "leak" for record in records.values()):
            return None
        lowest = Estimate.around(peaks[0][1], _HOST_PEAK_NOISE if on_host else MIB)
        is_far = Estimate.around(peaks[-1][1], 0).is_worse_than(lowest, LEAST_RISE["peak"])
        return (peaks[0], peaks[-1]) if is_far else None

    def _is_established(self, older: str | None, newer: str | None) -> bool:
        disputed = [(c.older, c.newer) for c in self.confirmations if self.dissenters(c)]
        return bool(older and newer and not self.contradicted and (older, newer) not in disputed)
