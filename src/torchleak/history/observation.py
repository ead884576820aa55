"""What one release showed, in one form for a verdict, a time and a peak, and which is worse."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal

from torchleak.records.model import Record
from torchleak.support.estimate import LEAST_CHANGE, Estimate
from torchleak.support.units import KIB
from torchleak.trace.counters import BYTE_COUNTERS, COUNTERS
from torchleak.trace.outcomes import CONCLUSIVE, FAULTS

Metric = Literal["leak", "peak", "time"]

_MOST_SEVERE_FIRST = (*FAULTS, "worse")
# A descriptor, thread or process ranks as a page of memory: above a trickle of small objects,
# below a lost tensor.
_HANDLE_BYTES = 4 * KIB
# Growth that is under a tenth of a fault's size is taken to be another, smaller fault.
_DISTINCT_FAULT_FACTOR = 10
# Where a build's allocator hides from the heap counter, the probe reads resident memory instead.
_SAME_MEMORY = {"resident": "heap"}
_HOST_MEMORY = ("heap", "mapped", "resident")
# Resident memory moves in lumps, so it is trusted to show a leak only well above its floor.
_SURELY_RESIDENT = 2 * BYTE_COUNTERS["resident"].floor


@dataclass(frozen=True)
class ObservedFault:
    verdict: str
    """For a raised time or peak this is `worse`, and `counter` is the metric."""
    counter: str
    size: float
    """Growth per step; stranded bytes for fragmentation; the size of the rise if `worse`."""
    is_coarse: bool = field(default=False, compare=False)
    """Found in resident memory, because the heap counter could not see tensors."""

    @property
    def is_count(self) -> bool:
        return self.counter in COUNTERS and self.counter not in BYTE_COUNTERS

    @property
    def weight(self) -> float:
        return self.size * _HANDLE_BYTES if self.is_count else self.size

    @property
    def rank(self) -> int:
        return -_MOST_SEVERE_FIRST.index(self.verdict)

    @cached_property
    def kind(self) -> tuple[str, str]:
        return self.verdict, _SAME_MEMORY.get(self.counter, self.counter)

    def outweighs(self, other: "ObservedFault") -> bool:
        """A more severe verdict, or the same one at over ten times the size in the same unit."""
        if self.verdict != other.verdict or self.verdict == "worse":
            return self.rank > other.rank
        return self.is_count == other.is_count and self.size > other.size * _DISTINCT_FAULT_FACTOR


@dataclass(frozen=True)
class Observation:
    verdict: str
    """A verdict; `raised` or `not raised` for a time or a peak; or why there is nothing."""
    sizes: Mapping[str, float] = field(default_factory=dict)
    """For a fault: its size in every counter that shows it, not only in the largest."""
    reason: str = ""
    release: str = ""
    metric: Metric = "leak"
    record: Record | None = None
    estimate: Estimate | None = None
    baseline: "Observation | None" = None
    """The release that a time or a peak was held against."""
    ran_out: bool = False
    """Of a peak: it did not fit, which is a fault whatever the other releases take."""
    has_unseen_memory: bool = False
    """Of a peak: a real GPU would add memory that nullcuda can at best put a bound on."""

    @cached_property
    def is_conclusive(self) -> bool:
        return self.verdict in (*CONCLUSIVE, "raised", "not raised")

    @cached_property
    def is_coarse(self) -> bool:
        """The heap counter could not see tensors, as on aarch64 from torch 2.10."""
        return self.record is not None and "blind_counter" in self.record.details

    @cached_property
    def faults(self) -> list[ObservedFault]:
        verdict = "worse" if self.verdict == "raised" else self.verdict
        sizes = self.sizes if verdict in _MOST_SEVERE_FIRST else {}
        return [ObservedFault(verdict, *each, self.is_coarse) for each in sizes.items()]

    @cached_property
    def fault(self) -> ObservedFault | None:
        """The one in the counter that the verdict names."""
        faults, counter = self.faults, self.record and self.record.counter
        return most_severe([fault for fault in faults if fault.counter == counter] or faults)

    @property
    def size(self) -> float:
        """Whole bytes, or a count. For a time or a peak, its ratio to the baseline."""
        if self.estimate:
            unit = self.baseline and self.baseline.estimate
            return self.estimate.ratio_to(unit) if unit else 1.0
        if fault := self.fault:
            return fault.size if fault.is_count else round(fault.size)
        return (self.record and self.record.bytes_per_step) or 0

    @property
    def severity(self) -> tuple[int, float]:
        return (fault.rank if (fault := self.fault) else -len(_MOST_SEVERE_FIRST)), self.size

    def held_against(
        self, baselines: Sequence["Observation"], factor: float = 1 + LEAST_CHANGE, gap: float = 0.0
    ) -> "Observation":
        """A time or a peak is a fault only beside a lower one: the first of these that is lower."""
        for baseline in baselines:
            own, other = self.estimate, baseline.estimate
            if own and other and own.is_worse_than(other, factor, gap):
                excess: dict[str, float] = {self.metric: own.value - other.value}
                return replace(self, verdict="raised", sizes=excess, reason="", baseline=baseline)
        return replace(self, verdict="not raised", reason="", baseline=next(iter(baselines), None))

    def is_worse_than(self, other: "Observation") -> bool:
        """Whether `other` was measured to be without this fault, and with none nearly as severe."""
        fault = self.fault
        if fault is None or other.shows(fault) or not self.is_comparable_with(other):
            return False
        return other.fault is None or fault.outweighs(other.fault)

    def has_same_fault_as(self, other: "Observation") -> bool:
        return self.shows(other.fault) and other.shows(self.fault)

    def is_comparable_with(self, other: "Observation") -> bool:
        is_hidden = self.could_miss(other.fault) or other.could_miss(self.fault)
        return self.is_conclusive and other.is_conclusive and not is_hidden

    def shows(self, fault: ObservedFault | None) -> bool:
        return fault is not None and any(
            own.kind == fault.kind and not fault.outweighs(own) for own in self.faults
        )

    def could_miss(self, fault: ObservedFault | None) -> bool:
        """Whether a change of counter, and no fix, may be why it does not show this fault."""
        if not self.is_coarse or fault is None or fault.is_coarse or self.shows(fault):
            return False
        is_plain = fault.verdict == "leak" and fault.size >= _SURELY_RESIDENT
        return fault.counter in _HOST_MEMORY and not is_plain


def observe(record: Record) -> Observation:
    sizes = record.growth or {record.counter or "": record.bytes_per_step or 0}
    if record.verdict == "fragmentation":  # holes in the heap come with a little growth
        sizes = {record.counter or "": record.stranded_bytes or 0}
    return Observation(record.verdict, sizes, record.reason, record.torch or "", record=record)


def most_severe(faults: Iterable[ObservedFault]) -> ObservedFault | None:
    return max(faults, key=lambda fault: (fault.rank, fault.weight, fault.counter), default=None)
