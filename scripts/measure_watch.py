"""How much `watch` slows a 20 ms step, how long it looks, and how soon it finds 1 MiB a second.

    python scripts/measure_watch.py --torch 2.8.0

A watched and an unwatched process take turns in random order, from their first steps on. The
figure is the median of the paired ratios. On a busy machine, go by CPU time.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import psutil

from torchleak.environments.cache import use_environment
from torchleak.probe.resident import kernel_figures
from torchleak.releases.spec import parse_version
from torchleak.support.estimate import estimate_median
from torchleak.support.units import format_bytes

PROGRAM = Path(__file__).parent / "workloads" / "watched.py"
WATCH = (sys.executable, "-m", "torchleak", "watch", "--")
SHAPES = ("few modules", "300 modules", "300 loose modules", "inner loop")
STEP_SECONDS, STEPS_IN_A_TURN = 0.020, 13


class Side:
    def __init__(self, held: ExitStack, *command: str | Path) -> None:
        self.process = held.enter_context(
            subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        )

    def turn(self, steps: int, products: int) -> list[float]:
        """CPU and wall seconds for each step."""
        assert self.process.stdin and self.process.stdout
        print(steps, products, file=self.process.stdin, flush=True)
        return [float(word) / steps for word in self.process.stdout.readline().split()]


def slowdown(python: Path, shape: str, rounds: int, skipped: int) -> None:
    with ExitStack() as held:
        plain, watched = (Side(held, *before, python, PROGRAM, shape) for before in ((), WATCH))
        plain.turn(3, 10), watched.turn(3, 10)
        bare, padded = plain.turn(10, 0)[0], plain.turn(10, 200)[0]
        products = max(0, round(200 * (STEP_SECONDS - bare) / (padded - bare)))
        watched.turn(skipped or 1, products)
        controller = psutil.Process(watched.process.pid)
        before, started = sum(controller.cpu_times()[:2]), time.monotonic()
        pairs = []
        for _ in range(rounds):
            order = random.sample([plain, watched], 2)
            seconds = {side: side.turn(STEPS_IN_A_TURN, products) for side in order}
            pairs.append((seconds[plain], seconds[watched]))
        share = (sum(controller.cpu_times()[:2]) - before) / (time.monotonic() - started)
    figures = []
    for index, kind in enumerate(("CPU", "wall")):
        ratio = estimate_median([ours[index] / theirs[index] for theirs, ours in pairs])
        figures.append(f"{kind} {ratio.value:.3f} ({ratio.low:.3f} to {ratio.high:.3f})")
    step = estimate_median([theirs[0] for theirs, _ in pairs]).value
    print(
        f"{shape}, {1000 * step:.1f} ms a step: {', '.join(figures)}; "
        f"the controller takes {share:.1%} of a core",
        flush=True,
    )


def time_to_warn(python: Path) -> None:
    started = time.monotonic()
    with subprocess.Popen([*WATCH, python, PROGRAM], stderr=subprocess.PIPE, text=True) as run:
        assert run.stderr
        next(line for line in run.stderr if line == "begins\n")
        began = time.monotonic()
        warning = next((line for line in run.stderr if line.startswith("torchleak:")), "nothing")
        print(
            f"{time.monotonic() - began:.0f} s after the first step, which came after "
            f"{began - started:.0f} s of imports: {warning.strip()}"
        )
        run.terminate()
        run.stderr.read()


def time_to_look(python: Path) -> None:
    with subprocess.Popen(
        [*WATCH, python, PROGRAM, "many objects"], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as run:
        assert run.stdout
        job = psutil.Process(int(run.stdout.readline()))
        ask = [sys.executable, "-m", "torchleak", "explain", "--json", "--pid", str(job.pid)]
        before, started = job.memory_info().rss, time.monotonic()
        with subprocess.Popen(ask, stdout=subprocess.PIPE) as asking:
            answer = json.loads(asking.communicate()[0])
        seconds = time.monotonic() - started
        extra = kernel_figures(f"/proc/{job.pid}/status", b"VmHWM")[0] - before
    largest = answer["holders"][0]
    print(
        f"`explain --pid` on three million objects: {seconds:.1f} s and {format_bytes(extra)}; "
        f"it names {largest['chain'][0]}, with {format_bytes(largest['bytes'])}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--torch", default="latest")
    parser.add_argument("--rounds", type=int, default=40)
    parser.add_argument("--after", type=int, default=0, metavar="STEPS", help="skip the first")
    parser.add_argument("--only", choices=SHAPES)
    options = parser.parse_args()
    if sys.platform == "linux":  # cores differ in speed from moment to moment
        os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    with use_environment(parse_version(options.torch)) as interpreter:
        os.environ.update(interpreter.environment)
        for shape in [options.only] if options.only else SHAPES:
            slowdown(interpreter.executable, shape, options.rounds, options.after)
        if not options.only:
            time_to_look(interpreter.executable)
            time_to_warn(interpreter.executable)


if __name__ == "__main__":
    main()
