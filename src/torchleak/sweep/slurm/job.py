"""One release's job as the login node sees it, through all its attempts."""

import shutil
from dataclasses import dataclass, field, replace
from pathlib import Path

from torchleak.records.model import Record, Timing
from torchleak.support.paths import cache_dir
from torchleak.support.progress import log
from torchleak.sweep.plan import Plan
from torchleak.sweep.slurm.node import JobReport
from torchleak.sweep.slurm.queue import LOG_FILE, QueuedJob

_FRUITLESS_ATTEMPTS = 3
_LOG_LINES_SHOWN = 12
_WAYS_OUT = {
    "OUT_OF_MEMORY": " Ask for more with --slurm mem=SIZE.",
    "TIMEOUT": " Ask for more with --slurm time=MINUTES.",
}


@dataclass
class SlurmJob:
    release: str
    name: str
    folder: Path
    report: JobReport = field(default_factory=JobReport)
    is_queued: bool = False
    """Whether an attempt was in the queue at the last look, or has been submitted since."""
    plan: Plan | None = None
    """Set once the job has finished, or is given up."""
    _last_seen: QueuedJob | None = None
    _fruitless: int = 0
    _settled: int = 0

    def see(self, listed: QueuedJob) -> None:
        if str(listed) != str(self._last_seen):
            log.info(f"[{self.release}] {listed}")
        self.is_queued, self._last_seen = True, listed

    def count_failure(self, listed: QueuedJob | None) -> str | None:
        """Why it is given up, if it is. An attempt that got further is not held against it."""
        entries = (entry for entry in self.report.entries if isinstance(entry, Record | Timing))
        settled = len({(type(entry), entry.key) for entry in entries if entry.is_settled})
        self._fruitless = 0 if settled > self._settled else self._fruitless + 1
        self._settled = settled
        ending = str(listed or "its job is gone from the queue")
        if self._fruitless < _FRUITLESS_ATTEMPTS:
            log.info(f"[{self.release}] {ending}. Submitting it again for what is left")
            return None
        way_out = _WAYS_OUT.get(listed.state, "") if listed else ""
        return (
            f"{_FRUITLESS_ATTEMPTS} attempts in a row at {self.release} measured nothing new "
            f"({ending}).{way_out} {self._keep_log()}"
        )

    def reopen(self) -> None:
        self.plan, self.report = None, replace(self.report, outcome=None)
        self.report.write(self.folder)

    def _keep_log(self) -> str:
        if not (self.folder / LOG_FILE).exists():
            return (
                f"It left no log, so the nodes may not see {cache_dir()}. "
                "Set TORCHLEAK_CACHE to a folder that they share with this machine."
            )
        kept = cache_dir() / "logs" / f"slurm-job-of-torch-{self.release}.log"
        kept.parent.mkdir(exist_ok=True)
        shutil.copyfile(self.folder / LOG_FILE, kept)
        last = kept.read_text(errors="replace").splitlines()[-_LOG_LINES_SHOWN:]
        return "\n  ".join([f"Its log is {kept}, and ends:", *last])
