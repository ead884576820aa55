"""How often neighbouring patch releases agree in time and peak, in the stored history.

A patch release seldom changes either, so this shows how far the timings can be trusted.
"""

import argparse
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path

from torchleak.history.comparison import changes_beyond_noise
from torchleak.history.load import load_history
from torchleak.records.model import Timing
from torchleak.releases.table import version_key
from torchleak.report.costs import entry_name

MARGINS = {"time": 0.10, "work_peak": 0.05, "resident_peak": 0.05}


def minor_of(release: str) -> tuple[int, ...]:
    return version_key(release)[:2]


def patch_pairs(timings: Sequence[Timing]) -> Iterator[tuple[Timing, Timing]]:
    """`timings` has the oldest release first."""
    minors = defaultdict(list)
    for timing in timings:
        minors[timing.key[:3], minor_of(timing.torch or "")].append(timing)
    for members in minors.values():
        yield from pairwise(members)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, metavar="FOLDER", help="default: ./results")
    parser.add_argument("--machine", metavar="NAME")
    options = parser.parse_args()
    for machine in load_history(options.results).choose(options.machine):
        pairs, agreeing = Counter[str](), Counter[str]()
        for before, after in patch_pairs(machine.timings):
            for figure, margin in MARGINS.items():
                if (old := getattr(before, figure)) and (new := getattr(after, figure)):
                    low, high = sorted((old.value, new.value))
                    pairs[figure] += 1
                    if high <= low * (1 + margin):
                        agreeing[figure] += 1
                    else:
                        print(
                            f"{figure} of {entry_name(after)}: {old.value:.4g} on {before.torch}, "
                            f"{new.value:.4g} on {after.torch}"
                        )
        for figure, count in pairs.items():
            print(
                f"{machine.name}, {figure}: {agreeing[figure]} of {count} pairs agree within "
                f"{MARGINS[figure]:.0%} ({agreeing[figure] / count:.1%})"
            )
        called = Counter(
            change.after.metric
            for _, change in changes_beyond_noise(machine.timings)
            if minor_of(change.before.release) == minor_of(change.after.release)
        )
        print(
            f"{machine.name}, called a change: {called['time']} in time, {called['peak']} in peak"
        )


if __name__ == "__main__":
    main()
