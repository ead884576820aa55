"""What `torchleak peak` costs on nullcuda: a search for a batch size, and large language models.

    python scripts/measure_peak.py --torch 2.8.0

The first run also installs the release and transformers; run it again for the figures. The CPU
time is that of all processes, and the host memory is their highest sum.
"""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from torchleak.support.units import format_bytes

WORKLOADS = Path(__file__).parent / "workloads"
SEARCH = [str(WORKLOADS / "encoder.py"), "--largest", "1..64", "--context", "0", "--", "{n}"]
MODEL = [str(WORKLOADS / "language_model.py"), "--with", "transformers", "--capacity", "256GiB"]
HOPPER = ["--gpu", "hopper", "--capacity", "80GiB"]
SHARDED = ["torchrun", "--nproc-per-node", "8", str(WORKLOADS / "sharded_language_model.py")]
RUNS = {
    "search": SEARCH,
    **{method: [*MODEL, "--", method] for method in ("autocast", "lora", "checkpointing")},
    **{
        f"{gpus}-gpus": [*HOPPER, "--gpus", str(gpus), "--with", "transformers", "--", *SHARDED]
        for gpus in (64, 1024)
    },
}


def resident_bytes(root: psutil.Process) -> int:
    total = 0
    with contextlib.suppress(psutil.Error):
        for process in (root, *root.children(recursive=True)):
            total += process.memory_info().rss
    return total


def measure(name: str, release: str) -> None:
    command = [sys.executable, "-m", "torchleak", "peak", "--device", "nullcuda", "--json"]
    started, before, resident = time.monotonic(), os.times(), 0
    with tempfile.TemporaryFile() as output:
        process = psutil.Popen(
            [*command, "--torch", release, *RUNS[name]], stdout=output, stderr=subprocess.DEVNULL
        )
        while process.poll() is None:
            resident = max(resident, resident_bytes(process))
            time.sleep(0.2)
        output.seek(0)
        answer = json.load(output)
    if answer["error"]:
        raise SystemExit(f"{name}: {answer['error']}")
    after = os.times()
    cpu = after.children_user + after.children_system
    cpu -= before.children_user + before.children_system
    found = f"largest {answer['largest']}, " if "largest" in answer else ""
    print(
        f"{name}: {found}peak {format_bytes(answer['peak_bytes'])}; "
        f"{time.monotonic() - started:.1f} s, {cpu:.1f} s of CPU, {format_bytes(resident)} of host "
        f"memory, at a load of {os.getloadavg()[0]:.1f} on {os.cpu_count()} cores",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--torch", default="2.8.0", metavar="VERSION")
    parser.add_argument("--only", choices=RUNS)
    options = parser.parse_args()
    for name in [options.only] if options.only else RUNS:
        measure(name, options.torch)


if __name__ == "__main__":
    main()
