"""One variant on one device and machine, across releases."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from torchleak.history.fault import gravity, is_fault, is_milder, is_same_fault
from torchleak.history.regressions import Cost, Regression, grade, regressions
from torchleak.history.timings import Figure
from torchleak.nullcuda.launch import is_too_old
from torchleak.records.model import Record, Timing
from torchleak.targets.target import Target
from torchleak.verdict.judge import CONCLUSIVE, FAULTS


@dataclass(frozen=True)
class Episode:
    """Successive verdicts that show one and the same fault."""

    records: Sequence[Record]
    before: Record | None
    """The last conclusive verdict before it."""
    after: Record | None


@dataclass(frozen=True, eq=False)
class ReleaseSeries:
    target: Target
    variant: str | None
    device: str
    records: Mapping[str, Record]
    """By release, oldest first."""
    positions: Mapping[str, int]
    """Every known release's place in line, measured or not."""
    timings: Sequence[Timing]
    """Oldest release first."""

    @property
    def name(self) -> str:
        return self.target.name + (f" [{self.variant}]" if self.variant else "")

    @property
    def role(self) -> str:
        return self.target.variants[self.variant].role if self.variant else "case"

    @property
    def about(self) -> str:
        return self.target.variants[self.variant].about if self.variant else ""

    @property
    def warning(self) -> str:
        return self.target.variants[self.variant].warning if self.variant else ""

    @cached_property
    def cases(self) -> list[str]:
        """The variants that a control or a workaround is for. A case is for itself."""
        if not self.variant:
            return []
        if self.role == "case":
            return [self.variant]
        variants = self.target.variants
        named = variants[self.variant].belongs_to or variants
        return [name for name, own in variants.items() if own.role == "case" and name in named]

    @cached_property
    def is_about_cost(self) -> bool:
        """Its fault is a raised time or peak, of which a clean verdict says nothing."""
        figures = {self.target.variants[case].figure for case in self.cases}
        return bool(figures) and "leak" not in figures

    @property
    def figure(self) -> Figure:
        """Which cost it is about, if it is about one."""
        is_time = any(self.target.variants[case].figure == "time" for case in self.cases)
        return "time" if is_time else "peak"

    @cached_property
    def costs(self) -> dict[str, Cost]:
        """By release, oldest first."""
        timings = self.timings if self.is_about_cost else ()
        read = ((t.torch, t.time if self.figure == "time" else t.work_peak) for t in timings)
        return grade(self.figure, {release: e for release, e in read if release and e})

    @cached_property
    def regressions(self) -> list[Regression]:
        return regressions(self.costs)

    def standing_on(self, release: str) -> str:
        """What is known of its own fault: a verdict or a cost's standing, or why there is none."""
        verdict, cost = self.verdict_on(release), self.costs.get(release)
        if cost and cost.standing == "raised":
            return cost.standing
        if not self.is_about_cost or is_fault(self.records.get(release)):
            return verdict
        if cost:
            return cost.standing
        return verdict if verdict in ("unsupported", "error") else "not timed"

    def is_known_on(self, release: str) -> bool:
        return self.standing_on(release) in (*CONCLUSIVE, "raised", "not raised")

    def is_affected_on(self, release: str) -> bool:
        return self.standing_on(release) in (*FAULTS, "raised")

    def verdict_on(self, release: str) -> str:
        """The verdict, or why there is no record."""
        if record := self.records.get(release):
            return record.verdict
        return (
            "unsupported" if self.device == "nullcuda" and is_too_old(release) else "not measured"
        )

    @property
    def is_injected(self) -> bool:
        return self.target.variants[self.variant].injected if self.variant else False

    @property
    def is_at_home(self) -> bool:
        return self.target.role_on(self.device) == "home"

    @property
    def is_measured(self) -> bool:
        return bool(self.records or self.costs)

    @cached_property
    def conclusive(self) -> list[Record]:
        return [record for record in self.records.values() if record.has_value]

    @cached_property
    def worst(self) -> Record | None:
        return max(filter(is_fault, self.conclusive), key=gravity, default=None)

    @cached_property
    def newest_at_worst(self) -> Record | None:
        worst = self.worst
        alike = (r for r in reversed(self.conclusive) if worst and r.verdict == worst.verdict)
        return next((record for record in alike if not self.is_leftover(record)), None)

    @cached_property
    def episodes(self) -> list[Episode]:
        runs: list[list[Record]] = []
        for record in self.conclusive:
            if runs and is_same_fault(runs[-1][-1], record):
                runs[-1].append(record)
            else:
                runs.append([record])
        befores = [None, *(run[-1] for run in runs)]
        afters = [*(run[0] for run in runs[1:]), None]
        return [
            Episode(run, before, after)
            for run, before, after in zip(runs, befores, afters, strict=False)
            if is_fault(run[0])
        ]

    def is_leftover(self, record: Record) -> bool:
        """The same verdict as the series' worst, at under a tenth of its size."""
        worst = self.worst
        return worst is not None and record.verdict == worst.verdict and is_milder(record, worst)

    def was_relieved(self, episode: Episode) -> bool:
        return episode.after is not None and is_milder(episode.after, episode.records[-1])

    def distance(self, one: Record, other: Record) -> int:
        """In releases; negative if `other` is the older."""
        return self.positions[other.torch or ""] - self.positions[one.torch or ""]

    def are_neighbours(self, older: str | None, newer: str | None) -> bool:
        return self.positions[newer or ""] - self.positions[older or ""] == 1

    def nearest_not_raised(self, raised: Cost) -> list[Cost]:
        """As `nearest_without`, for a raised cost."""
        spell = next(spell for spell in self.regressions if raised in spell.costs)
        here = self.positions[raised.release]
        ends = filter(None, (spell.after, spell.before))
        return sorted(ends, key=lambda cost: abs(self.positions[cost.release] - here))

    def nearest_without(self, fault: Record) -> list[Record]:
        """The closest newer and older releases measured without this fault, nearest first.

        Where the closest still has a milder fault, the closest that has none is given too.
        """
        milder = [record for record in self.conclusive if is_milder(record, fault)]
        newer = [record for record in milder if self.distance(fault, record) > 0]
        older = [record for record in reversed(milder) if self.distance(fault, record) < 0]
        found = []
        for side in (newer, older):
            found += side[:1]
            if side and is_fault(side[0]):
                found += [record for record in side if not is_fault(record)][:1]
        return sorted(found, key=lambda record: abs(self.distance(fault, record)))
