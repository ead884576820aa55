"""What the controller adds to a check, what a warm server saves, and how commits compare.

    python scripts/measure_speed.py --torch 2.16.0
    python scripts/measure_speed.py --asv ca1f4b4 HEAD         # asv commands that measure nothing
    python scripts/measure_speed.py --cold-run ca1f4b4 HEAD    # a bare run, with an empty cache

Use an idle machine.
"""

import argparse
import ctypes
import os
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from torchleak.environments.cache import use_environment
from torchleak.environments.interpreter import Interpreter
from torchleak.measuring.measurer import Measurer
from torchleak.measuring.peaks import measure_peak
from torchleak.measuring.request import Request
from torchleak.measuring.turns import time_in_turns
from torchleak.releases.spec import parse_version
from torchleak.targets.catalogue import catalogue, catalogued

ROUNDS, ASV_ROUNDS = 7, 3
QUICK_SCENARIO = "dlpack_empty_tensor"
# On cpu each variant has these benchmarks with a value. Each would be a process under asv's spawn.
BENCHMARKS: dict[str, Callable[[Measurer, Request], object]] = {
    "time_": lambda measurer, request: time_in_turns([(measurer, request)] * 2),
    "peakmem_": measure_peak,
    "track_ leak": Measurer.verdict,
    "track_ peak": Measurer.verdict,
}
ASV_COMMANDS = (
    f"run 2.8.0 --bench {QUICK_SCENARIO}.track_leaked --skip-existing",
    "compare v2.8.0 v2.9.0",
)
PR_SET_CHILD_SUBREAPER = 36


class Cost(NamedTuple):
    wall: float
    cpu: float


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def torchleak(*arguments: str) -> None:
    with tempfile.TemporaryDirectory() as empty:
        command = [sys.executable, "-m", "torchleak", *arguments]
        run = subprocess.run(command, cwd=empty, capture_output=True, text=True)
    if run.returncode not in (0, 1):
        raise SystemExit(run.stderr)


def in_fresh_process(
    interpreter: Interpreter, job: Callable[[Measurer, Request], object], request: Request
) -> None:
    with Measurer(interpreter.release or interpreter.executable) as measurer:
        job(measurer, request)


def controller_overhead(interpreter: Interpreter, release: str) -> None:
    command = partial(torchleak, "check", QUICK_SCENARIO, "--torch", release)
    probe = partial(
        in_fresh_process, interpreter, Measurer.verdict, Request(catalogued(QUICK_SCENARIO))
    )
    pairs = [(seconds(command), seconds(probe)) for _ in range(ROUNDS)]
    whole, alone = (statistics.median(column) for column in zip(*pairs, strict=True))
    print(
        f"check {whole:.2f} s, its probe {alone:.2f} s: the controller adds {whole - alone:.2f} s"
    )


def one_release(interpreter: Interpreter, release: str) -> None:
    targets = [target for target in catalogue() if target.timed]
    chosen = [f"--scenario={target.name}" for target in targets]
    ours = seconds(
        partial(torchleak, "run", "--torch", release, "--device=cpu", "--no-publish", *chosen)
    )
    requests = [
        Request(target, variant=variant) for target in targets for variant in target.variants
    ]
    fresh = {
        name: sum(seconds(partial(in_fresh_process, interpreter, job, r)) for r in requests)
        for name, job in BENCHMARKS.items()
    }
    each = sum(fresh.values())
    shared = each - fresh["track_ peak"]
    print(f"run, {len(requests)} variants: {ours:.0f} s")
    print(f"one fresh process for each benchmark: {each:.0f} s, ratio {ours / each:.2f}")
    print(
        f"the same, with the track_ figures sharing one: {shared:.0f} s, ratio {ours / shared:.2f}"
    )


def check_out(commit: str, folder: Path) -> Path:
    repository = Path(__file__).parents[1]
    archive = subprocess.check_output(["git", "archive", commit], cwd=repository)
    subprocess.run(["tar", "-x", "-C", clone := tempfile.mkdtemp(dir=folder)], input=archive)
    subprocess.run([sys.executable, "-m", "compileall", "-q", f"{clone}/src"], check=True)
    return Path(clone)


def cpu_seconds_of_children() -> float:
    with suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def cost_in(clone: Path, command: str, *, echo: bool = False) -> Cost:
    """Of `python -m COMMAND` with the clone's own torchleak, as a machine with no results yet.

    It has its own cache too: a commit that cannot read a later one's environments deletes them.
    """
    variables = {"PYTHONPATH": str(clone / "src"), "TORCHLEAK_MACHINE": "new"}
    variables["TORCHLEAK_CACHE"] = str(clone.with_suffix(".cache"))
    start, cpu, said = time.perf_counter(), cpu_seconds_of_children(), []
    with subprocess.Popen(
        [sys.executable, "-m", *command.split()],
        cwd=clone,
        env=os.environ | variables,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as process:
        for line in process.stdout or ():
            said.append(line)
            if echo:
                print(f"{time.perf_counter() - start:5.0f} s  {line}", end="", flush=True)
    if process.returncode:
        raise SystemExit("".join(said))
    return Cost(time.perf_counter() - start, cpu_seconds_of_children() - cpu)


def show_costs(what: str, commits: Sequence[str], costs: Sequence[Cost]) -> None:
    print(f"{what} (load average {os.getloadavg()[1]:.1f})")
    for commit, (wall, cpu) in zip(commits, costs, strict=True):
        shares = f"{wall / costs[0].wall:.2f} and {cpu / costs[0].cpu:.2f} of the first"
        print(f"  {commit}: {wall:.2f} s, and {cpu:.2f} s of CPU time; {shares}")


def asv_commands(commits: Sequence[str], scratch: Path) -> None:
    """The commits take turns. `run` has nothing left to install or measure after its first time."""
    clones = [check_out(commit, scratch) for commit in commits]
    for clone in clones:
        cost_in(clone, f"asv {ASV_COMMANDS[0]}", echo=True)
    for command in (f"asv {each}" for each in ASV_COMMANDS):
        rounds = ([cost_in(clone, command) for clone in clones] for _ in range(ASV_ROUNDS))
        sides = (zip(*costs, strict=True) for costs in zip(*rounds, strict=True))
        show_costs(command, commits, [Cost(*map(statistics.median, side)) for side in sides])


def cold_runs(commits: Sequence[str], scratch: Path) -> None:
    costs = []
    for commit in commits:
        clone = check_out(commit, scratch)
        costs.append(cost_in(clone, "torchleak run", echo=True))
        shutil.rmtree(clone.with_suffix(".cache"))
    show_costs("torchleak run", commits, costs)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    add = parser.add_mutually_exclusive_group().add_argument
    add("--torch", default="latest")
    add("--asv", nargs="+", metavar="COMMIT")
    add("--cold-run", nargs="+", metavar="COMMIT")
    options = parser.parse_args()
    if commits := options.asv or options.cold_run:
        if sys.platform == "linux":  # so that the CPU time of orphaned processes counts too
            ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        with tempfile.TemporaryDirectory() as scratch:
            (asv_commands if options.asv else cold_runs)(commits, Path(scratch))
        return
    release = parse_version(options.torch)
    with use_environment(release) as interpreter:
        controller_overhead(interpreter, release)
        one_release(interpreter, release)


if __name__ == "__main__":
    main()
