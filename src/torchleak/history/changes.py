"""What differs between two releases on one machine."""

from dataclasses import dataclass
from typing import Literal

from torchleak.history.fault import are_comparable, is_fault, is_milder, is_same_fault
from torchleak.history.machine import Machine
from torchleak.history.series import ReleaseSeries
from torchleak.history.timings import CostChange, cost_changes
from torchleak.records.model import Record

Kind = Literal["began", "worsened", "ceased", "eased", "persists", "sound", "not_compared"]


@dataclass(frozen=True)
class Change:
    series: ReleaseSeries
    before: Record | None
    after: Record | None

    @property
    def kind(self) -> Kind:
        before, after = self.before, self.after
        if not (before and after and are_comparable(before, after)):
            return "not_compared"
        if is_milder(after, before):
            return "eased" if is_fault(after) else "ceased"
        if not is_fault(after):
            return "sound"
        if is_same_fault(before, after):
            return "persists"
        return "worsened" if is_fault(before) else "began"

    @property
    def could_hide_new_fault(self) -> bool:
        """A verdict is missing that could be had, and the other side leaves room for bad news."""
        was_sound = self.before is not None and self.before.has_value and not is_fault(self.before)
        return (was_sound and _is_open(self.after)) or (
            is_fault(self.after) and _is_open(self.before)
        )


@dataclass(frozen=True)
class Comparison:
    machine: Machine
    changes: list[Change]
    devices_not_compared: list[str]
    costs: list[CostChange]

    def of_kind(self, *kinds: Kind) -> list[Change]:
        return [change for change in self.changes if change.kind in kinds]

    @property
    def new_faults(self) -> list[Change]:
        return self.of_kind("began", "worsened")

    @property
    def compared(self) -> int:
        return len(self.changes) - len(self.of_kind("not_compared"))

    @property
    def is_decisive(self) -> bool:
        return self.compared > 0 and not any(c.could_hide_new_fault for c in self.changes)


def compare(machine: Machine, before: str, after: str) -> Comparison:
    changes = [Change(s, s.records.get(before), s.records.get(after)) for s in machine.series]
    devices = {c.series.device for c in changes if c.before}
    devices &= {c.series.device for c in changes if c.after}
    return Comparison(
        machine,
        [change for change in changes if change.series.device in devices],
        [device for device in machine.devices if device not in devices],
        cost_changes(machine.timings, before, after),
    )


def exit_code(comparisons: list[Comparison]) -> int:
    """As for `check`: 1 is bad news, 0 good news, and 125 none."""
    if any(comparison.new_faults for comparison in comparisons):
        return 1
    return 0 if any(comparison.is_decisive for comparison in comparisons) else 125


def _is_open(record: Record | None) -> bool:
    return record is None or record.verdict in ("inconclusive", "error")
