"""Names a node in results/. Nodes with different hardware get different names and series."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torchleak.measuring.archive import Archive
from torchleak.records.hardware import kind_of, read_hardware, this_hardware
from torchleak.records.merge import merge_machine
from torchleak.records.model import Entry, Timing
from torchleak.records.store import RecordStore

_LONGEST_STEM = 57  # a machine's name has 64 characters at most


def name_of_kind(machine: str, kind: str) -> str:
    return f"{machine[:_LONGEST_STEM]}-{kind}"


@dataclass(frozen=True)
class NodeMachines:
    archive: Archive
    is_chosen: bool
    """A chosen name goes to the first node that measures. The default one is the login node's."""

    def name_for(self, hardware: Mapping[str, Any]) -> str:
        """The sweep's name for nodes like the one that it describes; others get a suffix."""
        kind = kind_of(hardware)
        own = name_of_kind(self.archive.machine, kind)
        owner = self._hardware(self.archive.machine)
        if not owner and not self.is_chosen:
            owner = this_hardware()
        is_apart = self._hardware(own) or (owner and kind_of(owner) != kind)
        return own if is_apart else self.archive.machine

    def stored(self) -> dict[str, list[Entry]]:
        """For each kind of node that has measured, its entries."""
        history, machine = self.archive.history, self.archive.machine
        others = history.root.glob(name_of_kind(machine, "*"))
        described = filter(None, map(read_hardware, [history.root / machine, *others]))
        return {kind_of(each): history.load(self.name_for(each)) for each in described}

    def merge(self, outbox: Path) -> None:
        source, history = RecordStore(outbox), self.archive.history
        for machine in source.machines():
            hardware = read_hardware(outbox / machine)
            while hardware:
                with history.lock(name := self.name_for(hardware)):
                    if name == self.name_for(hardware):  # or another sweep has just taken it
                        merge_machine(source, machine, history, name)
                        break

    def _hardware(self, name: str) -> Mapping[str, Any] | None:
        return read_hardware(self.archive.history.root / name)


def entries_for_job(release: str, stored: Mapping[str, list[Entry]]) -> dict[str, list[Entry]]:
    """A job needs its release's entries, and the timings that set each series' scale."""
    return {
        kind: [entry for entry in entries if entry.torch == release or isinstance(entry, Timing)]
        for kind, entries in stored.items()
    }
