"""How far timing in turns can be trusted while other work keeps every core busy.

    python scripts/measure_turns.py --torch 2.1.2,2.8.0

Each comparison times a convolution with pooling three times over, each in processes of its own:
as it is, once more as it is, and with a tenth more work.
"""

import argparse
import os
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from torchleak.environments.processes import tethered
from torchleak.measuring.measurer import Measurer
from torchleak.measuring.request import Request
from torchleak.measuring.turns import time_in_turns
from torchleak.releases.spec import parse_spec
from torchleak.support.estimate import Estimate
from torchleak.targets.load import load_target

WORKLOAD = """
import torch
from torch.nn.functional import conv2d, max_pool2d

VARIANTS = ["as_it_is", "slower"]

def setup(variant):
    calls = 11 if variant == "slower" else 10
    return calls, torch.rand(4, 16, 48, 48), torch.rand(16, 16, 3, 3)

def step(state):
    calls, images, kernel = state
    for _ in range(calls):
        max_pool2d(conv2d(images, kernel), 2)
"""
# It never rests, and changes between computing and flushing the caches, so that the load drifts.
OTHER_WORK = """
import random, time
block = bytearray(64 << 20)
while True:
    work = random.choice([block.copy, lambda: sum(range(100_000))])
    until = time.monotonic() + random.uniform(0.05, 3)
    while time.monotonic() < until:
        work()
"""
COMPARISONS_PER_INTERPRETER = 10


def compare(release: str, workload: Path, count: int) -> list[tuple[bool, bool, bool]]:
    """For each: whether the same was within 5%, was called changed, and the slower was found."""
    target, outcomes = load_target(str(workload)), []
    with ExitStack() as held:
        sides = [
            (held.enter_context(Measurer(release)), Request(target, variant=variant))
            for variant in ("as_it_is", "as_it_is", "slower")
        ]
        for _ in range(count):
            started, results = time.monotonic(), time_in_turns(sides)
            if failures := [each for each in results if not isinstance(each, Estimate)]:
                raise SystemExit(failures[0].reason)
            first, same, slower = (each for each in results if isinstance(each, Estimate))
            print(
                f"{release}: itself {same.value / first.value:.3f} ±{same.spread:.1%}, "
                f"slower {slower.value / first.value:.3f} ±{slower.spread:.1%}, "
                f"{len(first.samples)} turns in {time.monotonic() - started:.0f} s, "
                f"load {os.getloadavg()[0]:.1f}",
                flush=True,
            )
            is_near = abs(same.value / first.value - 1) <= 0.05
            has_changed = same.is_worse_than(first) or first.is_worse_than(same)
            outcomes.append((is_near, has_changed, slower.is_worse_than(first)))
    return outcomes


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--torch", default="latest", metavar="SPEC")
    parser.add_argument("--comparisons", type=int, default=20)
    options = parser.parse_args()
    releases = parse_spec(options.torch)
    outcomes: list[tuple[bool, bool, bool]] = []
    with ExitStack() as held:
        workload = Path(held.enter_context(tempfile.TemporaryDirectory()), "pooling.py")
        workload.write_text(WORKLOAD)
        for _ in range(os.cpu_count() or 1):
            held.enter_context(tethered([sys.executable, "-c", OTHER_WORK]))
        while (left := options.comparisons - len(outcomes)) > 0:
            release = releases[len(outcomes) // COMPARISONS_PER_INTERPRETER % len(releases)]
            outcomes += compare(release, workload, min(left, COMPARISONS_PER_INTERPRETER))
    near, changed, found = (sum(outcome[n] for outcome in outcomes) for n in range(3))
    print(f"A release against itself: within 5% in {near} of {len(outcomes)}")
    print(f"  and called slower or faster in {changed}")
    print(f"A planted 10% slowdown: found in {found} of {len(outcomes)}")
    return int(min(near, found) < 0.95 * len(outcomes))


if __name__ == "__main__":
    sys.exit(main())
