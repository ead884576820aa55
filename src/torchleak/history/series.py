"""One variant on one device and machine, across releases."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

from torchleak.history.change import LEAST_RISE, Span, Timeline, against_earlier, find_spans
from torchleak.history.entries import cost_timeline
from torchleak.history.observation import Metric, Observation, observe
from torchleak.nullcuda.launch import is_too_old
from torchleak.records.model import Record, Timing
from torchleak.releases.table import is_release, version_order
from torchleak.targets.target import Target, Variant

Excuse = Literal["injected", "control_has_it", "api_removed"]
"""Why a case's fault is not the one that was reported of PyTorch."""

# A control shares a rise of N times if it rose by N to this power.
_SHARED_RISE_EXPONENT = 0.75


@dataclass(frozen=True, eq=False)
class ReleaseSeries:
    target: Target
    variant: str | None
    device: str
    all_records: Mapping[str, Record]
    """By release or build, oldest first."""
    positions: Mapping[str, int]
    """Every known release's place in line, measured or not."""
    all_timings: Sequence[Timing]
    """Oldest first."""
    peers: Sequence["ReleaseSeries"] = field(repr=False)
    """Every variant of its scenario on this device."""

    @cached_property
    def records(self) -> Mapping[str, Record]:
        """Of official releases. Other builds can be asked about, but start and end no span."""
        return {name: record for name, record in self.all_records.items() if not record.build_id}

    @cached_property
    def timings(self) -> Sequence[Timing]:
        return [timing for timing in self.all_timings if not timing.build_id]

    @property
    def name(self) -> str:
        return self.target.name + (f" [{self.variant}]" if self.variant else "")

    @cached_property
    def declared(self) -> Variant:
        return self.target.variants.get(self.variant or "", Variant())

    @cached_property
    def role(self) -> str:
        return self.declared.role

    @property
    def is_at_home(self) -> bool:
        return self.target.role_on(self.device) == "home"

    @property
    def is_measured(self) -> bool:
        return bool(self.all_records or self.costs)

    @cached_property
    def cases(self) -> list[str]:
        """The variants that a control or a workaround is for. A case is for itself."""
        variants = self.target.variants
        named = [self.variant] if self.role == "case" else self.declared.belongs_to or variants
        return [name for name, own in variants.items() if own.role == "case" and name in named]

    @cached_property
    def metric(self) -> Metric:
        """Where its fault shows. A clean verdict says nothing about a time or a peak."""
        figures = {self.target.variants[case].figure for case in self.cases} or {"leak"}
        return "leak" if "leak" in figures else "time" if "time" in figures else "peak"

    @cached_property
    def verdicts(self) -> Timeline:
        return {release: self.verdict_on(release) for release in self.records}

    @cached_property
    def _all_verdicts(self) -> dict[str, Observation]:
        """Of builds too; `verdict_on` adds each release without a record that it is asked about."""
        return {release: observe(record) for release, record in self.all_records.items()}

    @cached_property
    def costs(self) -> Timeline:
        if self.metric == "leak":
            return {}
        return against_earlier(cost_timeline(self.timings, self.metric), LEAST_RISE[self.metric])

    @cached_property
    def spans(self) -> list[Span]:
        """Those of a raised time or peak come last."""
        return [*find_spans(self.verdicts), *find_spans(self.costs)]

    @cached_property
    def own_spans(self) -> list[Span]:
        """Without those of a fault that its control has too, which has another cause."""
        return [span for span in self.spans if not self.control_shares(span.typical)]

    @cached_property
    def conclusive(self) -> list[Observation]:
        return [found for found in self.verdicts.values() if found.is_conclusive]

    @cached_property
    def worst(self) -> Observation | None:
        """Among its verdicts."""
        faulty = (found for found in self.conclusive if found.fault)
        return max(faulty, key=lambda found: found.severity, default=None)

    @cached_property
    def newest_at_worst(self) -> Observation | None:
        worst = self.worst
        alike = (o for o in reversed(self.conclusive) if worst and o.verdict == worst.verdict)
        whole = [found for found in alike if not self.is_leftover(found)]
        return min(whole, key=lambda found: bool(self.excuse_for(found)), default=None)

    def verdict_on(self, release: str) -> Observation:
        if found := self._all_verdicts.get(release):
            return found
        cannot_run = self.device == "nullcuda" and is_too_old(release)
        found = Observation("unsupported" if cannot_run else "not measured", release=release)
        return self._all_verdicts.setdefault(release, found)

    def cost_on(self, release: str) -> Observation:
        """A build is held against the releases before it."""
        costs, own = self.costs, [t for t in self.all_timings if t.build_id and t.torch == release]
        if own and self.metric != "leak":
            place = self.positions[release]
            earlier = [t for t in self.timings if self.positions[t.torch or ""] < place]
            timeline = cost_timeline([*earlier, *own], self.metric)
            costs = against_earlier(timeline, LEAST_RISE[self.metric])
        return costs.get(release) or Observation("not timed", release=release)

    def on(self, release: str) -> Observation:
        """What is known of its own fault. A leak shows even where that is a time or a peak."""
        verdict, cost = self.verdict_on(release), self.cost_on(release)
        if self.metric == "leak" or (verdict.fault and not cost.fault):
            return verdict
        return (
            verdict if verdict.verdict in ("unsupported", "error") and not cost.estimate else cost
        )

    def is_leftover(self, found: Observation) -> bool:
        """The same verdict as the series' worst, or as its case has, at under a tenth the size."""
        cases = (peer for peer in self.peers if peer.variant in self.cases and peer is not self)
        larger = filter(None, [self.worst, *(case.verdict_on(found.release) for case in cases)])
        return any(found.verdict == own.verdict and own.is_worse_than(found) for own in larger)

    def beside(self, role: str) -> list["ReleaseSeries"]:
        """A case's own controls, or its own workarounds."""
        peers = self.peers if self.role == "case" else ()
        return [peer for peer in peers if peer.role == role and self.variant in peer.cases]

    def control_shares(self, faulty: Observation) -> bool:
        """Then the scenario's mechanism does not explain the fault."""
        return bool(faulty.fault) and any(_shares(own, faulty) for own in self._controls)

    @cached_property
    def _controls(self) -> list["ReleaseSeries"]:
        return self.beside("control")

    def lacks_public_api(self, release: str) -> bool:
        """The scenario still runs there, on private names that the report does not use."""
        removed = self.target.upstream.get("removed")
        if not (isinstance(removed, str) and is_release(removed)):
            return False
        return version_order(release) >= version_order(removed)

    def excuse_for(self, found: Observation) -> Excuse | None:
        if not found.fault or self.role != "case":
            return None
        if self.declared.injected:
            return "injected"
        if self.control_shares(found):
            return "control_has_it"
        return "api_removed" if self.lacks_public_api(found.release) else None

    def is_reported_fault(self, found: Observation) -> bool:
        return bool(found.fault) and self.role == "case" and not self.excuse_for(found)

    def distance(self, one: Observation, other: Observation) -> int:
        """In releases; negative if `other` is the older."""
        return self.positions[other.release] - self.positions[one.release]

    def nearest_without(self, faulty: Observation) -> list[Observation]:
        """The closest newer and older releases measured without this fault, nearest first.

        Where the closest still has a milder fault, the closest that has none is given too.
        """
        timeline = self.costs if faulty.estimate else self.verdicts
        milder = list(filter(faulty.is_worse_than, timeline.values()))
        newer = [other for other in milder if self.distance(faulty, other) > 0]
        older = [other for other in reversed(milder) if self.distance(faulty, other) < 0]
        found = []
        for side in (newer, older):
            found += side[:1]
            if side and side[0].fault:
                found += [other for other in side if not other.fault][:1]
        return sorted(found, key=lambda other: abs(self.distance(faulty, other)))


def _shares(control: ReleaseSeries, faulty: Observation) -> bool:
    if faulty.baseline:
        now, then = control.cost_on(faulty.release), control.cost_on(faulty.baseline.release)
        return bool(now.held_against([then], faulty.size**_SHARED_RISE_EXPONENT).fault)
    own = control.verdict_on(faulty.release)
    return bool(own.fault) and not faulty.is_worse_than(own)
