"""A command's folder of jobs. It lies in the cache, which the nodes must share."""

import hashlib
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec
from filelock import BaseFileLock, FileLock, Timeout

from torchleak.measuring.request import Request
from torchleak.support.errors import UsageError
from torchleak.support.files import write_atomically
from torchleak.support.paths import cache_dir
from torchleak.support.progress import log
from torchleak.sweep.plan import Scope
from torchleak.sweep.slurm.machines import NodeMachines
from torchleak.sweep.slurm.node import OUTBOX, Node
from torchleak.sweep.slurm.queue import QueuedJob
from torchleak.sweep.slurm.settings import Settings, placement
from torchleak.targets.catalogue import IMPORT_TORCH


@dataclass(frozen=True)
class JobFolder:
    """Its name follows from the command, and its jobs are named for it. Nothing else marks them.

    So a job is found again even if the command died as it submitted it, and no job id is trusted
    after Slurm may have given it to another.
    """

    name: str

    @staticmethod
    def of(
        machines: NodeMachines, releases: Sequence[str], scope: Scope, settings: Settings
    ) -> "JobFolder":
        if "%" in str(cache_dir()):
            raise UsageError(
                f"Slurm would read the % in {cache_dir()} as a pattern. "
                "Set TORCHLEAK_CACHE to another folder that the nodes share."
            )
        place = cache_dir(), machines.archive.history.root.resolve(), machines.archive.machine
        workloads = [(target.name, target.version, target.timing_size) for target in scope.targets]
        work = releases, workloads, replace(scope, targets=()), Request(IMPORT_TORCH).settings()
        return JobFolder(f"{_digest(place)}-{_digest(work, placement(settings))}")

    @property
    def path(self) -> Path:
        return cache_dir() / "torchleak-jobs" / self.name

    def job_name(self, release: str) -> str:
        return f"torchleak-{release}-{self.name}"

    def live_jobs(self, listing: Mapping[str, QueuedJob]) -> list[QueuedJob]:
        names = (self.job_name(folder.name) for folder in self.path.glob("*"))
        return [job for name in names if (job := listing.get(name)) and job.is_live]

    @contextmanager
    def held(self) -> Iterator[None]:
        lock = self._lock()
        try:
            held = lock.acquire(blocking=False)
        except Timeout:
            log.info("The same command is running elsewhere. Waiting for it to end")
            held = lock.acquire(poll_interval=1)
        with held:
            # Its pickles are run, so nobody else may write there.
            self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
            yield

    def merge(self, machines: NodeMachines) -> None:
        for outbox in self.path.glob(f"*/{OUTBOX}"):
            machines.merge(outbox)

    def clear(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)

    def abandoned_siblings(self) -> Iterator["JobFolder"]:
        """Those of other commands on the same results, which nobody follows. Each comes held."""
        for path in self.path.parent.glob(f"{self.name.partition('-')[0]}-*"):
            if (sibling := JobFolder(path.name)) != self:
                with suppress(Timeout), sibling._lock().acquire(blocking=False):
                    yield sibling

    def _lock(self) -> BaseFileLock:
        return FileLock(cache_dir() / "locks" / f"jobs-{self.name}.lock")


class KnownNodes:
    """Where these settings last led each release, so that a finished one needs no job to say so."""

    def __init__(self, settings: Settings, scope: Scope) -> None:
        name = _digest(placement(settings), "cuda" in scope.devices)
        self._path = cache_dir() / "torchleak-nodes" / f"{name}.json"

    def read(self) -> dict[str, Node]:
        with suppress(OSError, msgspec.DecodeError):
            return msgspec.json.decode(self._path.read_bytes(), type=dict[str, Node])
        return {}

    def add(self, release: str, node: Node) -> None:
        self._path.parent.mkdir(exist_ok=True)
        write_atomically(self._path, msgspec.json.encode({**self.read(), release: node}))


def _digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:10]
