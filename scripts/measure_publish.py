"""Times `torchleak publish` on the committed history and on ten times as much.

The larger history is ten machines. Each copy's figures are nudged, so that no plot can be reused,
and every publish starts without a site. Also times a second publish, `list` and `compare`.
Run it on an idle machine.
"""

import argparse
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import msgspec

from torchleak.history.load import load_history
from torchleak.records.model import Entry, Record, Timing
from torchleak.records.store import RecordStore

ROOT = Path(__file__).resolve().parents[1]


def nudged(entry: Entry, amount: int) -> Entry:
    if isinstance(entry, Timing):
        return msgspec.structs.replace(
            entry,
            seconds=[sample * (1 + amount / 1000) for sample in entry.seconds],
            peak_resident_bytes=entry.peak_resident_bytes and entry.peak_resident_bytes + amount,
        )
    assert isinstance(entry, Record)
    return msgspec.structs.replace(
        entry,
        bytes_per_step=entry.bytes_per_step and entry.bytes_per_step + amount,
        curve=[(step, value + amount) for step, value in entry.curve],
    )


def make_clone(folder: Path, entries: list[Entry], copies: int) -> None:
    """Enough of a checkout for torchleak to read its results and not the shipped ones."""
    (folder / "src" / "torchleak").mkdir(parents=True)
    shutil.copytree(ROOT / "repro", folder / "repro")
    shutil.copy(ROOT / "asv.conf.json", folder)
    for copy in range(copies):
        RecordStore(folder / "results").append(f"copy{copy}", [nudged(e, copy) for e in entries])


def timed(folder: Path, *arguments: str) -> float:
    def cpu_seconds() -> float:
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    cpu, start = cpu_seconds(), time.perf_counter()
    command = [sys.executable, "-m", "torchleak", *arguments]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    wall = time.perf_counter() - start
    if done.returncode and not done.stdout:  # `compare` exits 1 with an answer
        sys.exit(done.stderr)
    print(f"  {' '.join(arguments):<28}{wall:8.2f} s wall {cpu_seconds() - cpu:8.2f} s CPU")
    return wall


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, default=ROOT / "results")
    parser.add_argument("--times", type=int, default=10, help="default: %(default)s")
    options = parser.parse_args()
    machines = [m for m in load_history(options.results).machines if m.records]
    if not machines:
        sys.exit(f"{options.results} holds no current results")
    machine = machines[0]
    entries: list[Entry] = [*machine.records, *machine.timings]

    with tempfile.TemporaryDirectory() as scratch:
        small, large = Path(scratch, "small"), Path(scratch, "large")
        make_clone(small, entries, 1)
        print(f"{len(entries):,} records on {len(machine.releases)} releases")
        once = timed(small, "publish")
        print("the same, with the site already there")
        timed(small, "publish")
        timed(small, "list", "--torch", machine.releases[-1])
        timed(small, "compare", machine.releases[0], machine.releases[-1])
        make_clone(large, entries, options.times)
        print(f"{len(entries) * options.times:,} records")
        ratio = timed(large, "publish") / once
    print(f"{options.times} times the history took {ratio:.1f} times as long")


if __name__ == "__main__":
    main()
