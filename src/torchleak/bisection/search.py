"""Pure: which release to try next. It keeps no state, so it resumes from any timeline."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby, pairwise
from typing import Literal

from torchleak.bisection.evidence import Evidence, minor
from torchleak.history.change import Timeline, estimates_in
from torchleak.history.observation import Observation
from torchleak.support.units import KIB

# Trickles of small objects are common, and say nothing about a larger leak in between. Anything
# milder than a leak of this much a step is followed only after every minor release was tried.
_PLAIN_LEAK_BYTES = 4 * KIB
# The same exception on this many releases spread over the history is the target's own mistake.
_HOPELESS_ERRORS = 4
# A longer stretch between two releases that agree could hide a second range, or a fix undone.
_MOST_MINORS_INFERRED = 2
# A sparse search looks at this many releases for one that differs, and tries twice as many.
_MOST_PROBES = 16


@dataclass(frozen=True)
class ReleaseSearch:
    releases: Sequence[str]
    """Oldest first. When both `good` and `bad` are given, they are its ends."""
    good: str | None = None
    bad: str | None = None
    every: Literal["minor", "release"] | None = None
    is_sparse: bool = False
    """For a history of any length: it follows the first change that it meets, and no other."""
    stored: frozenset[str] = frozenset()
    installed: frozenset[str] = frozenset()
    hints: Mapping[str, bool] = field(default_factory=dict)
    """Releases to try first, and whether each is expected to be affected."""

    def next_release(self, timeline: Timeline) -> str | None:
        """None when the search is over."""
        evidence = Evidence(self.releases, timeline)
        return next((r for r in self._worth_measuring(evidence) if r and r not in timeline), None)

    def likely_after(self, release: str, timeline: Timeline) -> list[str]:
        """What comes next if `release` turns out clean, and if it turns out affected."""
        evidence = Evidence(self.releases, timeline)
        seen = evidence.unaffected[:1] + evidence.affected[:1]
        outcomes = [timeline[example] for example in seen] or [Observation("clean")]
        if release == self.bad:
            outcomes = [Observation("leak", {"heap": _PLAIN_LEAK_BYTES})]
        following = (self.next_release({**timeline, release: outcome}) for outcome in outcomes)
        return list(dict.fromkeys(filter(None, following)))

    def contradicted(self, timeline: Timeline) -> list[str]:
        """Those of `bad` and `good` that ran and did not behave as told, which ends the search."""
        told = Evidence([release for release in (self.bad, self.good) if release], timeline)
        wrong: list[str] = []
        if estimates_in(told.timeline) and len(told.conclusive) < 2:
            return wrong  # a peak or a time says nothing alone
        if self.bad in told.conclusive and not told.timeline[self.bad].faults:
            wrong.append(self.bad)
        # Alone, `good` has nothing to be held against: its fault may be a small, unrelated one.
        if self.bad in told.conclusive and self.good in told.affected:
            wrong.append(self.good)
        return wrong

    def bears_out_hints(self, evidence: Evidence) -> bool:
        """Those that were tried so far are as expected."""
        tried = [release for release in self.hints if release in evidence.timeline]
        if estimates_in(evidence.timeline) and len({self.hints[r] for r in tried}) < 2:
            return set(tried) <= set(evidence.conclusive)  # a peak or a time says nothing alone
        if not any(self.hints[release] for release in tried):
            return set(tried) <= set(evidence.conclusive)  # nor does a lesser fault
        states = {True: "affected", False: "unaffected"}
        return all(evidence.state(release) == states[self.hints[release]] for release in tried)

    def is_hopeless(self, timeline: Timeline) -> bool:
        errors = [found.reason for found in timeline.values() if found.verdict == "error"]
        return (
            not self.every
            and not any(found.is_conclusive for found in timeline.values())
            and max(map(errors.count, errors), default=0) >= _HOPELESS_ERRORS
        )

    def _worth_measuring(self, evidence: Evidence) -> Iterator[str | None]:
        """The most useful first. Each line relies on those above it."""
        yield self.bad
        yield self.good
        if self.contradicted(evidence.timeline) or self.is_hopeless(evidence.timeline):
            return
        ends = {self.good, self.bad}
        is_unseen = ends & {*evidence.in_doubt} and ends <= estimates_in(evidence.timeline).keys()
        if is_unseen and not self.every:
            return  # the change that was asked about lies where nullcuda cannot see
        if self.hints and not self.every and self.bears_out_hints(evidence):
            yield from self.hints
            for older, newer in evidence.boundaries():
                yield self._halve(evidence.untried(older, newer))
        elif (
            self.good in evidence.conclusive and self.bad in evidence.conclusive and not self.every
        ):
            allowed = 2 + _halvings(len(self.releases) - 1) - len(evidence.timeline)
            for older, newer in evidence.boundaries():
                yield self._halve(evidence.untried(older, newer), allowed)
        elif self.is_sparse and not self.every:
            yield from self._sample(evidence)
        else:
            yield from self._map(evidence)
        for older, newer in evidence.jumps():
            yield self._halve(evidence.untried(older, newer))

    def _sample(self, evidence: Evidence) -> Iterator[str | None]:
        yield self.releases[-1]
        yield self.releases[0]
        for older, newer in evidence.boundaries():
            yield self._halve(evidence.untried(older, newer))
        if not evidence.boundaries():
            if max(len(evidence.conclusive), len(evidence.timeline) // 2) < _MOST_PROBES:
                yield _in_widest_gap(evidence, self._newest_patches())
                yield _in_widest_gap(evidence, self.releases)
            return
        # Next to a release that does not run, a range may end sooner.
        for older, newer in pairwise(evidence.timeline):
            if {evidence.state(older), evidence.state(newer)} == {"affected", "unknown"}:
                yield self._halve(evidence.untried(older, newer))

    def _newest_patches(self) -> list[str]:
        return list({minor(release): release for release in self.releases}.values())

    def _map(self, evidence: Evidence) -> Iterator[str | None]:
        yield from (release for release in self.releases if release in self.stored)
        yield self.releases[-1]
        yield self.releases[0]
        newest_patches = self._newest_patches()
        tried_minors = {minor(release) for release in evidence.timeline}
        no_download = [
            release
            for release in evidence.untried()
            if release in self.installed and minor(release) not in tried_minors
        ]
        if self.every or not _has_plain_leak(evidence):
            yield _in_widest_gap(evidence, no_download)
            yield _in_widest_gap(evidence, newest_patches)
        for older, newer in evidence.boundaries():
            yield self._halve(evidence.untried(older, newer))
        # Any other change may hide a short-lived leak, such as one that x.y.1 all but fixed.
        for older, newer in pairwise(evidence.timeline):
            if evidence.behaviour(older) != evidence.behaviour(newer):
                yield self._halve(evidence.untried(older, newer))
        # A range is open-ended only if no minor release beyond it runs.
        for span in evidence.ranges():
            beyond = evidence.untried(span.before, span.first)
            beyond += evidence.untried(span.last, span.after)
            yield _in_widest_gap(evidence, [r for r in beyond if r in newest_patches])
        yield _in_widest_gap(evidence, no_download)
        for tried, run in groupby(newest_patches, lambda release: minor(release) in tried_minors):
            if not tried and len(gap := list(run)) > _MOST_MINORS_INFERRED:
                yield _in_widest_gap(evidence, gap)
        if self.every == "release":
            yield from self.releases

    def _halve(self, gap: Sequence[str], allowed: int | None = None) -> str | None:
        """The cheapest release that still lets `allowed` measurements find the change in `gap`."""
        if not gap:
            return None
        needed = _halvings(len(gap) + 1)
        widest = len(gap) if allowed is None else 1 << (max(allowed, needed) - 1)

        def places_left(index: int) -> int:
            return max(index + 1, len(gap) - index)

        def cost(index: int) -> tuple[int, ...]:
            work = gap[index] not in self.stored, gap[index] not in self.installed
            return *work, places_left(index), -index

        return gap[min((i for i in range(len(gap)) if places_left(i) <= widest), key=cost)]


def _halvings(places: int) -> int:
    """ceil(log2(places))"""
    return (places - 1).bit_length()


def _has_plain_leak(evidence: Evidence) -> bool:
    """Two leaking ends are no more an answer than two clean ones: a fix may have been undone."""
    fault = evidence.fault
    plain = fault and fault.verdict == "leak" and fault.weight >= _PLAIN_LEAK_BYTES
    return bool((plain or (fault and fault.verdict == "worse")) and evidence.unaffected)


def _in_widest_gap(evidence: Evidence, choices: Sequence[str]) -> str | None:
    """The untried choice that is furthest from any measured release; the newer of two."""
    place = {release: index for index, release in enumerate(evidence.releases)}

    def remoteness(release: str) -> tuple[int, int]:
        return min(abs(place[release] - place[r]) for r in evidence.timeline), place[release]

    return max((r for r in choices if r not in evidence.timeline), key=remoteness, default=None)
