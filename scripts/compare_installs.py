"""Measure a lean environment against `uv pip install torch==VERSION`, both from cold caches.

Prints the size of each, downloads included, the time until it is ready, and the CPU verdicts of
the catalogue in both. The lean time includes its check by import and a training step; the full
time is the install alone. A lean environment that keeps its GPU code shows what dropping that
saves and costs. Needs about 10 GB of scratch space. Exits 1 if any verdict differs.
"""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from itertools import cycle, islice
from pathlib import Path
from unittest.mock import patch

from uv import find_uv_bin

from torchleak.cli.console import notify, say
from torchleak.environments.budget import DiskUsage
from torchleak.environments.build import installed_packages
from torchleak.environments.cache import use_environment
from torchleak.environments.indexes import index_settings
from torchleak.environments.interpreter import Interpreter
from torchleak.environments.pythons import choose_python
from torchleak.measuring.measurer import Measurer
from torchleak.measuring.request import Request
from torchleak.releases.spec import parse_version
from torchleak.support.errors import TorchleakError, Unavailable
from torchleak.targets.catalogue import catalogue, catalogued
from torchleak.targets.target import Target


def install_lean(version: str, folder: Path) -> Interpreter:
    os.environ["TORCHLEAK_CACHE"] = str(folder)
    with use_environment(version) as interpreter:
        if interpreter.build != "lean":
            raise Unavailable(f"torch {version} has no lean environment on this machine")
        return interpreter


def install_lean_with_gpu_code(version: str, folder: Path) -> Interpreter:
    with patch("torchleak.environments.thinning.drop_gpu_code"):
        return install_lean(version, folder)


def install_full(version: str, folder: Path) -> Interpreter:
    python = folder / "venv" / "bin" / "python"
    uv(folder, "venv", "--no-project", "--python", choose_python(version)[1], folder / "venv")
    uv(folder, "pip", "install", "--python", python, f"torch=={version}")
    return Interpreter(python, "full", release=version)


def uv(folder: Path, *arguments: str | Path) -> None:
    index_arguments, variables = index_settings(neutral_folder=Path(folder.anchor))
    command = [find_uv_bin(), "--quiet", f"--cache-dir={folder / 'downloads'}", *arguments]
    command += index_arguments if arguments[0] == "pip" else []
    if subprocess.run(command, env=os.environ | variables, check=False).returncode:
        raise Unavailable("uv could not make the full install; its message is above")


def compare_costs(version: str, scratch: Path, rounds: int) -> tuple[Interpreter, Interpreter]:
    installers = {
        "lean": install_lean,
        "with-gpu-code": install_lean_with_gpu_code,
        "full": install_full,
    }
    seconds: dict[str, list[float]] = {name: [] for name in installers}
    interpreters = {}
    for turn in range(rounds):
        # Whichever goes later may find the wheel in a proxy's cache, so they take turns.
        for name in islice(cycle(installers), turn, turn + len(installers)):
            shutil.rmtree(scratch / name, ignore_errors=True)
            os.sync()  # or this install would wait for the last one's writes
            started = time.monotonic()
            interpreters[name] = installers[name](version, scratch / name)
            seconds[name].append(time.monotonic() - started)
    medians = {name: statistics.median(times) for name, times in seconds.items()}
    for name, times in seconds.items():
        each = ", ".join(f"{taken:.1f}" for taken in times)
        size = DiskUsage([scratch / name]).total / 1e9
        say(f"{name}: {size:.2f} GB, ready in {medians[name]:.1f} s (median of {each})")
    for other in ("with-gpu-code", "full"):
        say(f"lean takes {medians['lean'] / medians[other]:.2f} of the time of {other}")
    return interpreters["lean"], interpreters["full"]


def add_companions(full: Interpreter, lean: Interpreter, folder: Path) -> None:
    """torch does not ask for numpy, and may not for setuptools; both sides get the same ones."""
    packages = installed_packages(next(lean.executable.parents[1].glob("lib/*/site-packages")))
    pins = [f"{name}=={packages[name]}" for name in ("numpy", "setuptools") if name in packages]
    uv(folder, "pip", "install", "--python", full.executable, *pins)


def compare_verdicts(lean: Interpreter, full: Interpreter, targets: Sequence[Target]) -> int:
    """Prints a line for each scenario, and returns how many differ."""
    differences = 0
    with Measurer(lean.executable) as lean_measurer, Measurer(full.executable) as full_measurer:
        for target in targets:
            a, b = (
                measurer.verdict(Request(target)).record
                for measurer in (lean_measurer, full_measurer)
            )
            differences += a.verdict != b.verdict
            say(
                f"{target.name}: lean {a.verdict} ({a.bytes_per_step} B a step),"
                f" full {b.verdict} ({b.bytes_per_step} B a step)"
            )
    say(f"{len(targets) - differences} of {len(targets)} CPU verdicts agree")
    return differences


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--torch", default="2.16.0", metavar="VERSION", help="default: %(default)s")
    parser.add_argument("--rounds", type=int, default=3, choices=range(1, 10), metavar="N")
    parser.add_argument("--scenario", action="append", metavar="NAME", help="default: all for cpu")
    options = parser.parse_args()
    try:
        version = parse_version(options.torch)
        chosen = map(catalogued, options.scenario) if options.scenario else catalogue()
        targets = [target for target in chosen if target.role_on("cpu")]
        with tempfile.TemporaryDirectory(prefix="torchleak-installs-") as scratch:
            lean, full = compare_costs(version, Path(scratch), options.rounds)
            add_companions(full, lean, Path(scratch, "full"))
            return 1 if compare_verdicts(lean, full, targets) else 0
    except TorchleakError as error:
        notify(str(error))
        return error.exit_code


if __name__ == "__main__":
    sys.exit(main())
