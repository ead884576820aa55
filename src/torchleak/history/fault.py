"""Pure: when two verdicts show the same fault. A bisection and the history both ask here."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from torchleak.records.model import Record
from torchleak.support.units import KIB
from torchleak.verdict.judge import BYTE_COUNTERS, CONCLUSIVE, COUNTERS, FAULTS

# A descriptor, thread or process ranks as a page of memory: above a trickle of small objects,
# below a lost tensor.
HANDLE_BYTES = 4 * KIB
# What is left below a tenth of a fault is some other, smaller one.
_LEFTOVER_RATIO = 10
# Where a build's allocator hides from the heap counter, the probe reads resident memory instead.
_SAME_MEMORY = {"resident": "heap"}
_HOST_MEMORY = ("heap", "mapped", "resident")
# Resident memory moves in lumps, so it is trusted to show a leak only well above its floor.
_SURELY_RESIDENT = 2 * BYTE_COUNTERS["resident"].floor


@dataclass(frozen=True)
class Fault:
    verdict: str
    counter: str
    size: float
    """Per step, in the counter's unit; for fragmentation, the stranded bytes."""
    is_coarse: bool = field(default=False, compare=False)
    """Found although the heap counter was blind."""

    @property
    def is_count(self) -> bool:
        return self.counter in COUNTERS and self.counter not in BYTE_COUNTERS

    @property
    def weight(self) -> float:
        return self.size * HANDLE_BYTES if self.is_count else self.size

    @property
    def gravity(self) -> tuple[int, float, str]:
        return -FAULTS.index(self.verdict), self.weight, self.counter

    @property
    def kind(self) -> tuple[str, str]:
        return self.verdict, _SAME_MEMORY.get(self.counter, self.counter)

    def dwarfs(self, other: "Fault") -> bool:
        """A graver verdict, or the same one at over ten times the size in the same unit."""
        if self.verdict != other.verdict:
            return self.gravity > other.gravity
        return self.is_count == other.is_count and self.size > other.size * _LEFTOVER_RATIO


@dataclass(frozen=True)
class Reading:
    """One release's verdict."""

    verdict: str
    sizes: Mapping[str, float] = field(default_factory=dict)
    """For a fault: its size in every counter that shows it, not only in the largest."""
    reason: str = ""
    is_coarse: bool = False
    """The heap counter was blind to tensors, as it is on aarch64 from torch 2.10."""

    @property
    def is_conclusive(self) -> bool:
        return self.verdict in CONCLUSIVE

    @property
    def faults(self) -> list[Fault]:
        sizes = self.sizes if self.verdict in FAULTS else {}
        return [
            Fault(self.verdict, counter, size, self.is_coarse) for counter, size in sizes.items()
        ]

    def shows(self, followed: Fault | None) -> bool:
        return followed is not None and any(
            fault.kind == followed.kind and not followed.dwarfs(fault) for fault in self.faults
        )

    def could_miss(self, followed: Fault | None) -> bool:
        """Whether a change of counter, and no fix, may be why it does not show this fault."""
        if not self.is_coarse or followed is None or followed.is_coarse or self.shows(followed):
            return False
        is_plain = followed.verdict == "leak" and followed.size >= _SURELY_RESIDENT
        return followed.counter in _HOST_MEMORY and not is_plain

    def as_evidence_of(self, followed: Fault | None) -> "Reading":
        if not (self.is_conclusive and self.could_miss(followed)):
            return self
        reason = (
            f"it reads {self.verdict}, but this build hides its tensors from the heap counter, "
            "and the fault is too fine for resident memory to show"
        )
        return Reading("inconclusive", reason=reason)


def read(record: Record) -> Reading:
    sizes = record.growth or {record.counter or "": record.bytes_per_step or 0}
    if record.verdict == "fragmentation":  # holes in the heap come with a little growth
        sizes = {record.counter or "": record.stranded_bytes or 0}
    return Reading(record.verdict, sizes, record.reason, "blind_counter" in record.details)


def gravest(faults: Iterable[Fault]) -> Fault | None:
    return max(faults, key=lambda fault: fault.gravity, default=None)


def fault_of(record: Record) -> Fault | None:
    """The fault in the counter that the verdict names."""
    faults = read(record).faults
    return gravest([fault for fault in faults if fault.counter == record.counter] or faults)


def is_fault(record: Record | None) -> bool:
    return record is not None and record.verdict in FAULTS


def is_counted(record: Record) -> bool:
    """Whether what leaks is descriptors, threads or processes, and no bytes."""
    fault = fault_of(record)
    return fault is not None and fault.is_count


def fault_size(record: Record) -> float:
    """In whole bytes, as the verdict gives it, or as a count."""
    fault = fault_of(record)
    if fault is None:
        return record.bytes_per_step or 0
    return fault.size if fault.is_count else round(fault.size)


def gravity(record: Record) -> tuple[int, float]:
    """Sorts the gravest verdict last, and within it the largest."""
    rank = FAULTS.index(record.verdict) if is_fault(record) else len(FAULTS)
    return -rank, fault_size(record)


def is_same_fault(one: Record, other: Record) -> bool:
    return read(one).shows(fault_of(other)) and read(other).shows(fault_of(one))


def are_comparable(one: Record, other: Record) -> bool:
    """Both have a verdict, and each could have seen the other's fault."""
    hidden = read(one).could_miss(fault_of(other)) or read(other).could_miss(fault_of(one))
    return one.has_value and other.has_value and not hidden


def is_milder(record: Record, than: Record) -> bool:
    """Whether `record` was measured to be without the fault of `than`, and with no such other."""
    fault = fault_of(than)
    if fault is None or read(record).shows(fault) or not are_comparable(record, than):
        return False
    own = fault_of(record)
    return own is None or fault.dwarfs(own)
