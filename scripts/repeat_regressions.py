"""Measures each entry of a published Regressions page again, and says whether it repeats.

    python scripts/repeat_regressions.py html/asv --scratch /tmp/repeat

Only the listed variants, devices and figures are measured, on the two releases between which the
entry rose. Times are taken in turns with each other, whatever the history's anchor was. An entry
repeats if the later release is worse beyond noise. The same command resumes; results/ is untouched.
Exits 0 if all repeat, and 1 otherwise.
"""

import argparse
import json
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

from torchleak.asv_plugin.history import release_of
from torchleak.asv_plugin.suite import Benchmark, benchmarks
from torchleak.measuring.archive import Archive
from torchleak.measuring.measurer import Measurer
from torchleak.measuring.request import Request
from torchleak.records.model import Entry, Record
from torchleak.releases.table import version_key
from torchleak.report.costs import format_seconds
from torchleak.support.estimate import Estimate
from torchleak.support.units import format_bytes
from torchleak.sweep.timer import Timer
from torchleak.trace.model import Limits


@dataclass(frozen=True)
class Regression:
    name: str
    benchmark: Benchmark
    request: Request
    releases: tuple[str, str]
    listed: tuple[float, float]

    @property
    def is_of_time(self) -> bool:
        return self.benchmark.figure.asv_type == "time"

    def text(self, figures: Sequence[float]) -> str:
        return " to ".join(map(format_seconds if self.is_of_time else format_bytes, figures))


def read_page(pages: Path, machine: str | None, only: str) -> Iterator[Regression]:
    index = json.loads((pages / "index.json").read_bytes())
    machines = index["params"]["machine"]
    if machine not in machines and (machine or machines[1:]):
        sys.exit(f"Choose whose entries to repeat with --machine: {', '.join(machines)}")
    releases = {int(at): release_of(tag) for at, tag in index["revision_to_hash"].items()}
    known = {benchmark.name: benchmark for benchmark in benchmarks()}
    entries = json.loads((pages / "regressions.json").read_bytes())["regressions"]
    for name, _, where, line, _, _, rises in entries:
        if where.get("machine", machine) != machine or not re.search(only, name):
            continue
        title = name.partition("(")[0]
        benchmark, published = known.get(title), index["benchmarks"][title]
        if not benchmark or any(
            published[key] != benchmark.describe()[key] for key in ("version", "params")
        ):
            print(f"left out, as no scenario of this checkout has that workload: {name}")
            continue
        for before, after, old, new in rises:
            # asv names no earlier release where it is the one just before.
            pair = releases[after - 1 if before is None else before], releases[after]
            yield Regression(name, benchmark, benchmark.requests()[line or 0], pair, (old, new))


def measure_again(
    regressions: Sequence[Regression], scratch: Path, budget: float
) -> Iterator[tuple[Regression, Entry, Entry]]:
    """They all rose between the same two releases."""
    before, after = regressions[0].releases
    # A folder of timings has one anchor, and a verdict serves every pair.
    verdicts, timings = Archive("verdicts", scratch), Archive(f"{before}-to-{after}", scratch)
    with ExitStack() as held:
        measurers = {release: held.enter_context(Measurer(release)) for release in (before, after)}
        patient = held.enter_context(Timer(timings, before, budget))
        brief = held.enter_context(Timer(timings, before, 0))

        def taken(regression: Regression, release: str) -> Entry:
            kind, request = regression.benchmark.figure.kind, regression.request
            archive = verdicts if kind is Record else timings
            for stored in archive.history.load(archive.machine, release):
                if stored.has_value and stored.key[:5] == request.key(release)[:5]:
                    return stored
            measurer, timer = measurers[release], patient if regression.is_of_time else brief
            entry = (
                measurer.verdict(request).record
                if kind is Record
                else timer.timing(measurer, request)
            )
            archive.keep(entry)
            return entry

        # A timing brings its peaks along, and the later release's turns are also the earlier one's.
        for regression in sorted(regressions, key=lambda each: not each.is_of_time):
            later = taken(regression, after)
            yield regression, taken(regression, before), later


def outcome(regression: Regression, *entries: Entry) -> tuple[bool, str]:
    figures = []
    for entry in entries:
        figure = regression.benchmark.figure.read(entry) if entry.has_value else None
        if figure is None:
            return False, f"no figure on {entry.torch}: {entry.reason}"
        figures.append(figure if isinstance(figure, Estimate) else Estimate.around(figure, 0))
    old, new = figures
    noise = f" (±{old.spread:.1%}, ±{new.spread:.1%})" if old.spread or new.spread else ""
    return new.is_worse_than(old), f"now {regression.text([old.value, new.value])}{noise}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    add = parser.add_argument
    add("pages", type=Path, nargs="?", default=Path("html/asv"), help="default: html/asv")
    add("--scratch", type=Path, required=True, help="the folder for the new records")
    add("--machine", help="whose entries, where the page has several machines")
    add("--only", type=re.compile, default="", metavar="REGEX", help="entries with such a name")
    add("--timing-budget", type=float, default=Limits.budget, metavar="SECONDS")
    options = parser.parse_args()
    if not (options.pages / "regressions.json").is_file():
        parser.error(f"{options.pages} has no Regressions page; `torchleak publish` writes one")

    listed = sorted(
        read_page(options.pages, options.machine, options.only),
        key=lambda regression: [version_key(release) for release in regression.releases],
    )
    repeated = 0
    for _, group in groupby(listed, key=lambda regression: regression.releases):
        for regression, *entries in measure_again(
            list(group), options.scratch, options.timing_budget
        ):
            repeats, found = outcome(regression, *entries)
            repeated += repeats
            print(
                f"{'repeats' if repeats else 'DOES NOT REPEAT'}: {regression.name}, "
                f"{' to '.join(regression.releases)}: "
                f"listed {regression.text(regression.listed)}, {found}",
                flush=True,
            )
    print(f"{repeated} of {len(listed)} entries repeat.")
    return int(repeated < len(listed))


if __name__ == "__main__":
    sys.exit(main())
