"""Everything that one machine measured. Nothing here ever looks at a second machine."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

from torchleak.history.claims import Claim
from torchleak.history.fault import gravity, is_fault, is_milder
from torchleak.history.regressions import Cost, has_risen
from torchleak.history.series import ReleaseSeries
from torchleak.records.model import Record, Timing
from torchleak.releases.table import version_key
from torchleak.targets.target import DEVICES, Target


@dataclass(frozen=True)
class KnownFault:
    series: ReleaseSeries
    record: Record
    nearest_without: Sequence[Record]
    workarounds: Sequence[tuple[ReleaseSeries, Record | None]]
    """With their own verdicts on the same release: a workaround can fail too."""
    control_has_it: bool
    """Then the scenario's mechanism does not explain it."""


@dataclass(frozen=True)
class KnownRegression:
    """As a KnownFault, for a raised time or peak."""

    series: ReleaseSeries
    cost: Cost
    nearest_without: Sequence[Cost]
    workarounds: Sequence[tuple[ReleaseSeries, Cost | None]]
    control_has_it: bool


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
    timings: Sequence[Timing]
    """Oldest release first."""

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

    def devices_of(self, target: Target) -> list[str]:
        """Those that it applies to; where it is only a control comes last."""
        applicable = filter(target.role_on, self.devices)
        return sorted(applicable, key=lambda device: target.role_on(device) != "home")

    def variants(self, target: Target, device: str) -> list[ReleaseSeries]:
        return [s for s in self.series if s.target is target and s.device == device]

    def timings_of(self, target: Target, device: str | None = None) -> list[Timing]:
        return [t for t in self.timings if t.scenario == target.name and device in (None, t.device)]

    def has_verdicts(self, release: str) -> bool:
        """Whether anything is known of any case on this release."""
        return any(s.is_known_on(release) for s in self.series if s.role == "case")

    def is_only_claimed(self, target: Target) -> bool:
        """Whether its report is about a GPU that it was not measured on. nullcuda is no GPU."""
        claim = Claim(target)
        measured = (s.conclusive or s.costs for s in self.variants(target, claim.device))
        return claim.is_about_a_gpu and not any(measured)

    def cases_at_home(self, target: Target) -> list[ReleaseSeries]:
        return [s for s in self.series if s.target is target and s.role == "case" and s.is_at_home]

    def claims(self, targets: Sequence[Target], release: str) -> list[KnownClaim]:
        """Of GPUs on which this release was not measured. What nothing here shows comes first."""
        found = [
            self._known_claim(claim, release)
            for claim in map(Claim, targets)
            if claim.is_about_a_gpu
            if not any(s.is_known_on(release) for s in self.variants(claim.target, claim.device))
        ]
        return sorted(found, key=lambda known: (bool(known.measured), known.claim.device != "mps"))

    def faults(self, release: str) -> list[KnownFault]:
        """Gravest and largest first, but what a scenario injects comes last."""
        found = [
            self._known_fault(series, series.records[release])
            for series in self.series
            if is_fault(series.records.get(release))
        ]
        found.sort(key=lambda f: (not f.series.is_injected, gravity(f.record)), reverse=True)
        return found

    def regressions(self, release: str) -> list[KnownRegression]:
        """Of the cases, the steepest first."""
        found = [
            self._known_regression(series, series.costs[release])
            for series in self.series
            if series.role == "case" and series.standing_on(release) == "raised"
        ]
        return sorted(found, key=lambda known: -known.cost.ratio)

    def without_verdict(self, release: str) -> dict[str, list[ReleaseSeries]]:
        """The cases of which nothing is known on this release, by the reason."""
        reasons: dict[str, list[ReleaseSeries]] = {}
        for series in self.series:
            if series.role == "case" and not series.is_known_on(release):
                reasons.setdefault(series.standing_on(release), []).append(series)
        return reasons

    def _beside(self, case: ReleaseSeries, role: str) -> list[ReleaseSeries]:
        """Its own controls, or its own workarounds."""
        others = self.variants(case.target, case.device) if case.role == "case" else []
        return [other for other in others if other.role == role and case.variant in other.cases]

    def _known_fault(self, series: ReleaseSeries, record: Record) -> KnownFault:
        release = record.torch or ""
        controls = filter(None, (s.records.get(release) for s in self._beside(series, "control")))
        return KnownFault(
            series,
            record,
            series.nearest_without(record),
            [(s, s.records.get(release)) for s in self._beside(series, "workaround")],
            any(is_fault(found) and not is_milder(found, record) for found in controls),
        )

    def _known_regression(self, series: ReleaseSeries, cost: Cost) -> KnownRegression:
        def rose_nearly_as_much(control: ReleaseSeries) -> bool:
            now = control.costs.get(cost.release)
            then = control.costs.get(cost.baseline.release) if cost.baseline else None
            return bool(now and then and has_risen(now.estimate, then.estimate, cost.ratio**0.75))

        return KnownRegression(
            series,
            cost,
            series.nearest_not_raised(cost),
            [(s, s.costs.get(cost.release)) for s in self._beside(series, "workaround")],
            any(map(rose_nearly_as_much, self._beside(series, "control"))),
        )

    def _known_claim(self, claim: Claim, release: str) -> KnownClaim:
        cases = self.cases_at_home(claim.target)
        measured = [series for series in cases if series.is_known_on(release)]
        covers, is_shown = claim.covers(release), any(s.is_affected_on(release) for s in cases)
        if covers != "unknown":
            return KnownClaim(claim, "claimed" if covers == "yes" else "other_releases", measured)
        records = filter(None, (series.records.get(release) for series in cases))
        lacks_api = any(record.details.get("lacks_api") for record in records)
        is_ever_shown = any(series.worst or series.regressions for series in cases)
        is_absent = is_ever_shown and not is_shown and bool(measured or lacks_api)
        return KnownClaim(claim, "absent_here" if is_absent else "undated", measured)
