"""Slurm's queue. submitit submits, and squeue follows: submitit's sacct needs accounting."""

import importlib.util
import io
import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterable
from contextlib import redirect_stderr, suppress
from dataclasses import dataclass
from pathlib import Path

from torchleak.support.errors import TorchleakError, Unavailable, UsageError
from torchleak.sweep.slurm.settings import Settings, as_flags

LOG_FILE = "job.log"
_COMMANDS = ("sbatch", "squeue", "scancel", "srun")
_ANSWER_SECONDS = 45
_ENDED = (
    "BOOT_FAIL",
    "CANCELLED",
    "COMPLETED",
    "DEADLINE",
    "FAILED",
    "NODE_FAIL",
    "OUT_OF_MEMORY",
    "PREEMPTED",
    "TIMEOUT",
)
# sbatch accepts a job that breaks a limit all by itself, and it then waits for ever. The limits of
# a user, an account or a group are not here, since those free up as other jobs end.
_HOPELESS = re.compile(
    r"BadConstraints|DependencyNeverSatisfied|MaxMemPerLimit|Partition(Config|TimeLimit)"
    r"|QOSMin\w+|\w+(PerJob|PerJobLimit|PerNode|NotAllowed)"
)
_INVALID_ASSOCIATION = ("InvalidAccount", "InvalidQOS")
# Slurm holds a job that it could not start, where it would end one that failed later.
_HELD_FOR_FAILING = ("launch failed requeued held", "JobHoldMaxRequeue")
# No flag undoes these.
_UNWANTED_DEFAULTS = ("SBATCH_ARRAY_INX", "SBATCH_CLUSTERS", "SBATCH_ERROR", "SBATCH_WAIT")


class SlurmUnreachable(TorchleakError):
    """Slurm's controller gave no answer, so nothing is known about the jobs."""


class JobRefused(UsageError):
    def __init__(self, cause: str, settings: Settings) -> None:
        asked = " ".join(as_flags(settings)) or "the cluster's defaults"
        super().__init__(
            f"Slurm will not run a job with {asked} ({cause}). Change it with --slurm KEY=VALUE; "
            "`sinfo` lists the partitions and their limits."
        )
        self.cause = cause


@dataclass(frozen=True)
class QueuedJob:
    id: str
    state: str
    reason: str

    @property
    def is_live(self) -> bool:
        return self.state not in _ENDED

    @property
    def is_held_for_failing(self) -> bool:
        return self.state == "PENDING" and self.reason in _HELD_FOR_FAILING

    def is_hopeless(self, settings: Settings) -> bool:
        """Of several partitions, the reason is about only one."""
        has_choice = "," in settings.get("partition", os.environ.get("SBATCH_PARTITION", ""))
        if self.state != "PENDING" or has_choice:
            return False
        if self.reason in _INVALID_ASSOCIATION:
            return _keeps_accounts()
        return bool(_HOPELESS.fullmatch(self.reason))

    def __str__(self) -> str:
        reason = f" ({self.reason})" if self.state == "PENDING" and self.reason != "None" else ""
        return f"job {self.id}: {self.state.lower().replace('_', ' ')}{reason}"


def require_cluster() -> None:
    lacking = []
    if missing := [command for command in _COMMANDS if not shutil.which(command)]:
        lacking.append(f"a cluster's login node (there is no {missing[0]} on PATH here)")
    if not importlib.util.find_spec("submitit"):
        lacking.append("submitit (in torchleak's clone: pip install '.[slurm]')")
    way_out = "To measure on this machine, use --executor local."
    if lacking:
        raise Unavailable(f"--executor slurm needs {' and '.join(lacking)}. {way_out}")
    try:
        listing()
    except SlurmUnreachable as error:
        raise Unavailable(f"no Slurm cluster answers ({error}). {way_out}") from None


def listing() -> dict[str, QueuedJob]:
    """This user's jobs by name, the latest of each. Slurm soon forgets those that have ended."""
    chosen = f"--user={os.getuid()}", "--all", "--states=all"
    lines = _ask("squeue", *chosen, "--noheader", "--sort=i", "--format=%i|%T|%r|%j").splitlines()
    rows = [line.split("|", 3) for line in lines if line.count("|") >= 3]
    jobs = [(name, QueuedJob(*fields)) for *fields, name in rows]
    return dict(sorted(jobs, key=lambda job: job[1].is_live))


def cancel(jobs: Iterable[QueuedJob]) -> None:
    _ask("scancel", "--quiet", *(job.id for job in jobs))


def submit(name: str, folder: Path, settings: Settings, work: Callable[[], None]) -> str:
    """Returns the job's id."""
    import submitit

    log = str(folder / LOG_FILE)
    ours = {"job-name": name, "chdir": str(folder), "output": log, "export": "ALL"}

    class Executor(submitit.SlurmExecutor):  # type: ignore[misc]
        def _make_submission_command(self, script: Path) -> list[str]:
            # As flags, since the SBATCH_ variables of a user's profile overrule a script's lines.
            unset = (word for variable in _UNWANTED_DEFAULTS for word in ("-u", variable))
            return ["env", *unset, "sbatch", *as_flags({**settings, **ours}), str(script)]

    # The batch step has the job's whole allocation, and by `exec` it is Python that gets signals.
    executor = Executor(folder, python=f"exec {shlex.quote(sys.executable)}")
    executor.update_parameters(
        use_srun=False, stderr_to_stdout=True, ntasks_per_node=1, time=None, wckey=None
    )
    try:
        with redirect_stderr(io.StringIO()):  # submitit prints what it also raises
            return str(executor.submit(work).job_id)
    except (submitit.core.utils.FailedJobError, submitit.core.utils.FailedSubmissionError) as error:
        raise JobRefused(_one_line(str(error)), settings) from None


def _keeps_accounts() -> bool:
    """Slurm checks an invalid account again on every pass, which succeeds where it keeps none."""
    with suppress(SlurmUnreachable, OSError):
        unkept = r"^AccountingStorageType\s*= (accounting_storage/none|\(null\))"
        return not re.search(unkept, _ask("scontrol", "show", "config"), re.MULTILINE)
    return True


def _ask(*command: str) -> str:
    # These variables filter what the commands see, and would hide a job that is still running.
    variables = {k: v for k, v in os.environ.items() if not k.startswith(("SQUEUE_", "SCANCEL_"))}
    try:
        done = subprocess.run(
            command, env=variables, capture_output=True, errors="replace", timeout=_ANSWER_SECONDS
        )
    except subprocess.TimeoutExpired:
        raise SlurmUnreachable(f"{command[0]} gave no answer in {_ANSWER_SECONDS} s") from None
    if done.returncode:
        raise SlurmUnreachable(_one_line(done.stderr) or f"{command[0]} failed")
    return done.stdout


def _one_line(output: str) -> str:
    return "; ".join(filter(None, map(str.strip, output.splitlines())))
