"""What a job does on its node: the local sweep of one release, into a folder of its own."""

import logging
import os
import pickle
import signal
import sys
import threading
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from torchleak.measuring.archive import Archive
from torchleak.measuring.process_tree import default_memory_cap
from torchleak.records.hardware import kind_of, this_hardware
from torchleak.records.model import Entry
from torchleak.records.store import RecordStore
from torchleak.support.errors import UsageError
from torchleak.support.files import write_atomically
from torchleak.support.progress import log
from torchleak.support.units import GIB, format_bytes
from torchleak.sweep.parallel import MEMORY_PER_JOB
from torchleak.sweep.plan import HostFacts, Plan, SweepProgress, plan_releases, this_host
from torchleak.sweep.runner import SweepOptions, sweep
from torchleak.sweep.slurm.machines import name_of_kind

OUTBOX = "records"
_REPORT_FILE = "report.pickle"


@dataclass(frozen=True)
class Node:
    hardware: dict[str, Any]
    host: HostFacts


@dataclass
class JobReport:
    """The progress of a release's attempts. A record is in the outbox before it is here."""

    node: Node | None = None
    events: list[SweepProgress | str] = field(default_factory=list)
    outcome: Plan | UsageError | None = None

    @staticmethod
    def read(folder: Path) -> "JobReport":
        try:
            report: JobReport = pickle.loads((folder / _REPORT_FILE).read_bytes())
        except FileNotFoundError:
            return JobReport()
        return report

    def write(self, folder: Path) -> None:
        write_atomically(folder / _REPORT_FILE, pickle.dumps(self))

    @property
    def entries(self) -> list[Entry]:
        return [event.entry for event in self.events if isinstance(event, SweepProgress)]


@dataclass(frozen=True)
class ReleaseTask:
    """torchleak or Slurm may start it any number of times, and it resumes each time."""

    release: str
    order: SweepOptions
    machine: str
    stored: Mapping[str, list[Entry]]
    """By kind of node, since nobody knows beforehand where it will run."""
    folder: Path
    cwd: Path

    def __call__(self) -> None:
        # submitit ignores SIGTERM. The probes do not, and their deaths would be stored as errors.
        for number in (signal.SIGTERM, signal.SIGUSR2):
            signal.signal(number, lambda number, _: sys.exit(128 + number))
        with suppress(OSError):  # the node may not have it
            os.chdir(self.cwd)
        reporter = _ReportWriter(self.folder)
        log.handlers, log.propagate = [reporter], False
        try:
            reporter.report.outcome = self._measure(reporter)
        except UsageError as error:
            reporter.report.outcome = error
        reporter.report.write(self.folder)

    def _measure(self, reporter: "_ReportWriter") -> Plan:
        node = reporter.report.node = Node(this_hardware(), self._host())
        kind = kind_of(node.hardware)
        archive = Archive(name_of_kind(self.machine, kind))
        archive.history = _Outbox(self.folder / OUTBOX, self.stored.get(kind, []))
        taken = frozenset((entry.key, entry.date) for entry in reporter.report.entries)
        scope = replace(self.order.scope, taken=taken)
        [plan] = plan_releases(archive, [self.release], scope, lambda _: node.host)
        if plan.devices_needed and (cap := default_memory_cap()) < MEMORY_PER_JOB:
            log.warning(
                f"A job's memory allows a measurement only {format_bytes(cap)}, so large ones "
                f"may fail. Ask for more with --slurm mem={2 * MEMORY_PER_JOB // GIB}G."
            )
        sweep(archive, [plan], self.order, reporter.tell)
        return plan

    def _host(self) -> HostFacts:
        """A node's GPUs are other jobs' unless Slurm gave it some, or the user names the device."""
        host = this_host(self.release)
        if not os.environ.get("SLURM_JOB_GPUS") and "cuda" not in self.order.scope.devices:
            return replace(host, absent={**host.absent, "cuda": "the job was given no GPU"})
        return host


class _Outbox(RecordStore):
    """Reads as the history with this job's records added, and holds only those."""

    def __init__(self, root: Path, stored: list[Entry]) -> None:
        super().__init__(root)
        self._stored = stored

    def load(self, machine: str, release: str | None = None) -> list[Entry]:
        earlier = (entry for entry in self._stored if release in (None, entry.torch))
        return [*earlier, *super().load(machine, release)]


class _ReportWriter(logging.Handler):
    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._folder, self._writing = folder, threading.Lock()
        self.report = replace(JobReport.read(folder), outcome=None)

    def emit(self, record: logging.LogRecord) -> None:
        self.tell(record.getMessage())

    def tell(self, event: SweepProgress | str) -> None:
        with self._writing:
            self.report.events.append(event)
            self.report.write(self._folder)
