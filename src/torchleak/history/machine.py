"""Everything that one machine measured. Nothing here ever looks at a second machine."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

from torchleak.history.entries import by_series
from torchleak.history.observation import Observation
from torchleak.history.series import ReleaseSeries
from torchleak.history.timed import TimedSeries
from torchleak.records.model import Record, Timing
from torchleak.releases.table import all_releases, version_key, version_order
from torchleak.targets.target import DEVICES, Target

_FIRST_WITH_MPS = (1, 12, 0)


@dataclass(frozen=True)
class KnownFault:
    series: ReleaseSeries
    found: Observation
    nearest_without: Sequence[Observation]
    workarounds: Sequence[tuple[ReleaseSeries, Observation]]
    """With what they show on the same release: a workaround can fail too."""

    @property
    def control_has_it(self) -> bool:
        return self.series.control_shares(self.found)

    @property
    def is_reported(self) -> bool:
        """It is the fault that the scenario describes, and PyTorch's own."""
        return self.series.is_reported_fault(self.found)


@dataclass(frozen=True)
class Claim:
    """What a scenario's report says of a release. None of it was measured here."""

    target: Target

    @property
    def device(self) -> str:
        return str(self.target.upstream.get("device") or "")

    @property
    def is_about_a_gpu(self) -> bool:
        """Without a link there is no report, and `claim` only says so."""
        upstream = self.target.upstream
        return self.device in ("cuda", "mps") and bool(
            upstream.get("claim") and upstream.get("url")
        )

    @property
    def is_about_torch(self) -> bool:
        """An injected fault was reported of other code, and so of no release."""
        variant = self.target.variants.get(self.target.default_variant or "")
        return not (variant and variant.injected)

    def covers(self, release: str) -> Literal["yes", "no", "unknown"]:
        key = version_key(release)
        introduced, fixed = self._release("introduced"), self._release("fixed")
        if self.device == "mps" and key < _FIRST_WITH_MPS:
            return "no"
        if (introduced and key < introduced) or (fixed and key >= fixed):
            return "no"
        return "yes" if introduced or key == self._release("seen") else "unknown"

    @property
    def affected_release(self) -> str | None:
        """The one that it was seen on, or else the newest in its range. None if it names none."""
        if seen := self._release("seen"):
            return ".".join(map(str, seen))
        if not (self._release("introduced") or self._release("fixed")):
            return None
        newest_first = (release.version for release in reversed(all_releases()))
        return next((release for release in newest_first if self.covers(release) != "no"), None)

    def _release(self, key: str) -> tuple[int, ...] | None:
        named = re.match(r"v?(\d+(?:\.\d+){1,2})", str(self.target.upstream.get(key)))
        return (*version_key(named[1]), 0)[:3] if named else None


@dataclass(frozen=True)
class KnownClaim:
    """A report about a GPU, beside what one release showed on the devices that were measured."""

    claim: Claim
    standing: Literal["claimed", "undated", "other_releases", "absent_here"]
    """Where the report's own range does not settle it: `absent_here` if this release was measured
    without the fault that others show, or else `undated`."""
    measured: Sequence[ReleaseSeries]
    """Its cases that are known on this release, on the devices where the fault applies."""


@dataclass(frozen=True, eq=False)
class Machine:
    name: str
    is_yours: bool
    hardware: Mapping[str, Any]
    series: Sequence[ReleaseSeries]
    """Every variant of the catalogue on each device that was used, measured or not."""
    all_timings: Sequence[Timing]
    """Oldest release or build first."""
    timed_models: frozenset[str] = frozenset()

    @cached_property
    def timings(self) -> Sequence[Timing]:
        """Of official releases."""
        return [timing for timing in self.all_timings if not timing.build_id]

    @cached_property
    def build_ids(self) -> dict[str, str]:
        """By version, of what was measured and is no official release."""
        records = (record for series in self.series for record in series.all_records.values())
        return {
            e.torch: e.build_id for e in (*records, *self.all_timings) if e.torch and e.build_id
        }

    @cached_property
    def builds(self) -> list[str]:
        return sorted(self.build_ids, key=version_order)

    @cached_property
    def timed_series(self) -> list[TimedSeries]:
        return list(map(TimedSeries, by_series(self.all_timings)))

    @cached_property
    def records(self) -> list[Record]:
        return [record for series in self.series for record in series.records.values()]

    @cached_property
    def releases(self) -> list[str]:
        measured = {entry.torch for entry in (*self.records, *self.timings) if entry.torch}
        return sorted(measured, key=version_key)

    @cached_property
    def devices(self) -> list[str]:
        return [device for device in DEVICES if any(s.device == device for s in self.series)]

    @cached_property
    def devices_by_release(self) -> dict[str, set[str]]:
        """Those with a record, of builds too."""
        names = (*self.releases, *self.builds)
        return {name: {s.device for s in self.series if name in s.all_records} for name in names}

    def devices_of(self, target: Target) -> list[str]:
        """Those that it applies to; where it is only a control comes last."""
        applicable = filter(target.role_on, self.devices)
        return sorted(applicable, key=lambda device: target.role_on(device) != "home")

    def variants(self, target: Target, device: str) -> list[ReleaseSeries]:
        return [s for s in self.series if s.target is target and s.device == device]

    def cases(self, target: Target | None = None, device: str | None = None) -> list[ReleaseSeries]:
        chosen = (s for s in self.series if s.role == "case" and device in (None, s.device))
        return [series for series in chosen if target is None or series.target is target]

    def timings_of(self, target: Target, device: str | None = None) -> list[Timing]:
        return [t for t in self.timings if t.scenario == target.name and device in (None, t.device)]

    def has_verdicts(self, release: str) -> bool:
        """Whether anything is known of any case on this release."""
        return any(series.on(release).is_conclusive for series in self.cases())

    def is_only_claimed(self, target: Target) -> bool:
        """Whether its report is about a GPU that it was not measured on. nullcuda is no GPU."""
        claim = Claim(target)
        measured = (s.conclusive or s.costs for s in self.variants(target, claim.device))
        return claim.is_about_a_gpu and not any(measured)

    def cases_at_home(self, target: Target) -> list[ReleaseSeries]:
        return [series for series in self.cases(target) if series.is_at_home]

    def claims(self, targets: Sequence[Target], release: str) -> list[KnownClaim]:
        """Of GPUs on which this release was not measured. What nothing here shows comes first."""
        found = [
            self._known_claim(claim, release)
            for claim in map(Claim, targets)
            if claim.is_about_a_gpu and claim.is_about_torch
            if not _known_on(release, self.variants(claim.target, claim.device))
        ]
        return sorted(found, key=lambda known: (bool(known.measured), known.claim.device != "mps"))

    def faults(self, release: str) -> list[KnownFault]:
        """The most severe first, but those that were reported come before the others."""
        shown = [(series, series.verdict_on(release)) for series in self.series]
        shown += [(series, series.cost_on(release)) for series in self.cases()]
        known = [self._known_fault(series, found) for series, found in shown if found.fault]
        known.sort(key=lambda k: (k.is_reported, k.found.severity), reverse=True)
        return known

    def without_verdict(self, release: str) -> dict[str, list[ReleaseSeries]]:
        """The cases of which nothing is known on this release, by the reason."""
        reasons: dict[str, list[ReleaseSeries]] = {}
        for series in self.cases():
            if not (found := series.on(release)).is_conclusive:
                reasons.setdefault(found.verdict, []).append(series)
        return reasons

    def _known_fault(self, series: ReleaseSeries, found: Observation) -> KnownFault:
        show = ReleaseSeries.cost_on if found.estimate else ReleaseSeries.verdict_on
        return KnownFault(
            series,
            found,
            series.nearest_without(found),
            [(s, show(s, found.release)) for s in series.beside("workaround")],
        )

    def _known_claim(self, claim: Claim, release: str) -> KnownClaim:
        cases = self.cases_at_home(claim.target)
        measured, covers = _known_on(release, cases), claim.covers(release)
        if covers != "unknown":
            return KnownClaim(claim, "claimed" if covers == "yes" else "other_releases", measured)
        records = filter(None, (series.all_records.get(release) for series in cases))
        lacks_api = any(record.details.get("lacks_api") for record in records)
        is_shown = any(s.on(release).fault and not s.control_shares(s.on(release)) for s in cases)
        is_absent = any(s.own_spans for s in cases) and not is_shown and bool(measured or lacks_api)
        return KnownClaim(claim, "absent_here" if is_absent else "undated", measured)


def _known_on(release: str, among: Sequence[ReleaseSeries]) -> list[ReleaseSeries]:
    return [series for series in among if series.on(release).is_conclusive]
