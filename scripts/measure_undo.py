"""How much the journal of a trial run slows a training job that logs every step.

    python scripts/measure_undo.py --torch 2.8.0

A step trains a three-layer network with Adam on one thread, on a batch sized to take 20 ms, and
writes a line. A plain process, a journalled one and one whose reads are noted too take turns in
random order. The figure is the median of the paired ratios of wall time. The logging is also timed
alone, which is steadier on a busy machine, and so are single calls in a tight loop.
"""

import argparse
import os
import random
import subprocess
import sys
import tempfile
import threading
from contextlib import ExitStack, closing
from pathlib import Path

from torchleak.environments.cache import use_environment
from torchleak.protocol.jobs import Guard
from torchleak.releases.spec import parse_version
from torchleak.support.estimate import estimate_median
from torchleak.undo.folder import make_journal
from torchleak.undo.keeper import Keeper
from torchleak.undo.places import find_places

STEPS_IN_A_TURN, CALLS_IN_A_TURN = 10, 200
LOGS = ("reopening its log", "holding its log open")
CALLS = ("open to append", "open to read", "stat", "create and remove")
PROGRAM = """
import os, sys, time, torch
from torch.nn import Linear, ReLU, Sequential

torch.set_num_threads(1)
model = Sequential(Linear(256, 512), ReLU(), Linear(512, 512), ReLU(), Linear(512, 10))
optimizer, held = torch.optim.Adam(model.parameters()), open("held.log", "a")

def train(batch):
    optimizer.zero_grad()
    loss = model(torch.randn(batch, 256)).square().mean()
    loss.backward()
    optimizer.step()
    return loss.item()

def reopen(loss):
    with open("reopened.log", "a") as log:
        print(loss, file=log)

acts = {
    "reopening its log": reopen,
    "holding its log open": lambda loss: print(loss, file=held, flush=True),
    "open to append": lambda _: os.close(os.open("reopened.log", os.O_WRONLY | os.O_APPEND)),
    "open to read": lambda _: os.close(os.open("reopened.log", os.O_RDONLY)),
    "stat": lambda _: os.stat("reopened.log"),
    "create and remove": lambda _: (open("new", "w").close(), os.remove("new")),
}
for line in sys.stdin:
    count, batch, name = line.strip().split(" ", 2)
    began, acting = time.perf_counter(), 0.0
    for _ in range(int(count)):
        loss = train(int(batch)) if int(batch) else 0.0
        before = time.perf_counter()
        acts[name](loss)
        acting += time.perf_counter() - before
    print(time.perf_counter() - began, acting, flush=True)
"""


class Side:
    def __init__(self, held: ExitStack, python: str, *, notes_reads: bool | None) -> None:
        """With `notes_reads` None there is no journal."""
        top = Path(held.enter_context(tempfile.TemporaryDirectory(prefix="measure-undo-")))
        for name in ("project", "probe"):
            (top / name).mkdir()
        for name in ("held.log", "reopened.log"):
            (top / "project" / name).write_text("an earlier run\n")
        keeper = None if notes_reads is None else start_keeper(held, top, notes_reads)
        self.process = held.enter_context(
            subprocess.Popen(
                [python, "-W", "ignore", "-c", PROGRAM],
                cwd=top / "project",
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
                preexec_fn=keeper.enter if keeper else None,
            )
        )

    def turn(self, count: int, batch: int, name: str) -> list[float]:
        """Seconds for each step, and for its logging or its call alone."""
        assert self.process.stdin and self.process.stdout
        print(count, batch, name, file=self.process.stdin, flush=True)
        return [float(word) / count for word in self.process.stdout.readline().split()]


def start_keeper(held: ExitStack, top: Path, notes_reads: bool) -> Keeper:
    journal, owner = make_journal(str(top / "undo"), "measure", find_places(os.environ, ours=[]))
    held.callback(os.close, owner)
    guard, is_over = Guard(journal, notes_reads=notes_reads), threading.Event()
    keeper = held.enter_context(closing(Keeper(guard, str(top / "probe"), print)))
    if not keeper.has_kernel:
        sys.exit("this system does not let a process listen to its child's system calls")

    def serve() -> None:
        while not is_over.is_set():
            keeper.serve(0.01)

    thread = threading.Thread(target=serve, daemon=True)
    thread.start()
    held.callback(thread.join)
    held.callback(is_over.set)
    return keeper


def compare(sides: list[Side], rounds: int, count: int, batch: int, name: str) -> None:
    turns = []
    for _ in range(rounds):
        seconds = {side: side.turn(count, batch, name) for side in random.sample(sides, len(sides))}
        turns.append([seconds[side] for side in sides])
    step = estimate_median([turn[0][0] for turn in turns]).value
    cells = []
    for index in (1, 2):
        extra = estimate_median([turn[index][1] - turn[0][1] for turn in turns]).value
        ratio = estimate_median([turn[index][0] / turn[0][0] for turn in turns])
        whole = f"{ratio.value:.3f} ({ratio.low:.3f} to {ratio.high:.3f}), " if batch else ""
        cells.append(f"{whole}{1e6 * extra:+.0f} µs")
    print_row(name, f"{1e3 * step:.1f} ms" if batch else f"{1e6 * step:.0f} µs", *cells)


def print_row(*cells: str) -> None:
    print("{:<22}{:<10}{:<36}{}".format(*cells), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--torch", default="latest")
    parser.add_argument("--rounds", type=int, default=60)
    parser.add_argument("--step-ms", type=float, default=20.0)
    options = parser.parse_args()
    os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])  # so the keeper's idle work counts too
    with use_environment(parse_version(options.torch)) as interpreter, ExitStack() as held:
        os.environ.update(interpreter.environment)
        python = str(interpreter.executable)
        sides = [Side(held, python, notes_reads=each) for each in (None, False, True)]
        for side in sides:
            side.turn(3, 64, LOGS[0])
        batch = 256
        for _ in range(4):
            step = min(sides[0].turn(3, batch, LOGS[1])[0] for _ in range(3))
            batch = max(1, round(batch * options.step_ms / 1000 / step))
        print_row("", "plain", "journal", "journal, noting reads")
        for name in LOGS:
            compare(sides, options.rounds, STEPS_IN_A_TURN, batch, name)
        for name in CALLS:
            compare(sides, min(options.rounds, 15), CALLS_IN_A_TURN, 0, name)


if __name__ == "__main__":
    main()
