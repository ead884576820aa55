"""torchleak beside psleak, pytest-memray and asv's peakmem_, on one interpreter and one set.

    python scripts/compare_peers.py [FOLDER] [--torch 2.11.0]

FOLDER is as for measure_accuracy.py. CPU times leave out the import of torch and of a case's
PRELOAD. Use an idle machine.
"""

import argparse
import json
import os
import subprocess
import time
from collections import Counter
from pathlib import Path

import psutil
from measure_accuracy import LABELLED, MAY_FRAGMENT, labels

from torchleak.environments.cache import use_environment
from torchleak.environments.interpreter import Interpreter
from torchleak.measuring.measurer import Measurer
from torchleak.measuring.request import Request
from torchleak.releases.spec import parse_version
from torchleak.targets.target import Target
from torchleak.trace.outcomes import FAULTS

RELEASE = "2.11.0"
DRIVERS = Path(__file__).parent / "peers" / "drivers.py"
PEERS = ("psleak==0.1.6", "pytest-memray", "asv_runner")
TOOLS = ("torchleak", "psleak", "pytest-memray", "peakmem")
GROUPS = {"leak": "leaks", "cycle": "cycles", "no-leak": "false alarms", "bounded": "false alarms"}


def with_torchleak(interpreter: Interpreter, case: Target) -> tuple[bool, float]:
    start = time.process_time()
    with Measurer(interpreter.release or interpreter.executable) as measurer:
        verdict = measurer.verdict(Request(case)).record.verdict
        controller = time.process_time() - start
        # A server's own time is the import; its children's is the measurement.
        servers = [server.cpu_times() for server in psutil.Process().children()]
    # Like the peers, it is judged on leaks and cycles. Holes in the heap may well be there.
    is_excused = verdict == "fragmentation" and case.name in MAY_FRAGMENT
    return (
        verdict in FAULTS and not is_excused,
        controller + sum(times.children_user + times.children_system for times in servers),
    )


def with_peer(tool: str, interpreter: Interpreter, case: Target) -> tuple[bool, float]:
    variables = os.environ | {
        "PYTHONPATH": os.pathsep.join(map(str, interpreter.package_dirs)),
        "OMP_NUM_THREADS": "1",
        "CASE": str(case.path),
        "CASE_PRELOAD": " ".join(case.preload),
    }
    variables.pop("PYTHONDONTWRITEBYTECODE", None)
    if tool != "peakmem":
        variables |= {"PYTHONMALLOC": "malloc", "PYTHONUNBUFFERED": "1"}
    memray = ["-m", "pytest", "--memray", "-c", os.devnull, "-p", "no:cacheprovider", str(DRIVERS)]
    arguments = memray if tool == "pytest-memray" else [str(DRIVERS), tool]
    run = subprocess.run(
        [interpreter.executable, *arguments], env=variables, capture_output=True, text=True
    )
    if tool == "pytest-memray" and (run.returncode == 0 or "was allowed to leak" in run.stdout):
        return run.returncode != 0, 0.0
    if run.returncode:
        raise SystemExit(f"{tool} failed on {case.name}:\n{run.stdout}{run.stderr}")
    answer = json.loads(run.stdout.splitlines()[-1])
    return answer["flagged"], answer["cpu"]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("folder", nargs="?", type=Path, default=LABELLED)
    parser.add_argument("--torch", default=RELEASE)
    parser.add_argument("--tool", action="append", choices=TOOLS, help="default: all")
    options = parser.parse_args()
    release, tools = parse_version(options.torch), options.tool or TOOLS
    cases = [(case, label) for case, label in labels(options.folder, release) if label in GROUPS]
    flagged: Counter[tuple[str, str]] = Counter()
    cpu = dict.fromkeys(tools, 0.0)
    with use_environment(release, requirements=PEERS) as interpreter:
        for case, label in cases:
            row = f"{case.name:32}{label:9}"
            for tool in tools:
                ours = tool == "torchleak"
                hit, seconds = (
                    with_torchleak(interpreter, case)
                    if ours
                    else with_peer(tool, interpreter, case)
                )
                flagged[tool, GROUPS[label]] += hit
                cpu[tool] += seconds
                row += f"{tool} {'FLAGS' if hit else 'quiet'} {seconds:5.2f} s   "
            print(row, flush=True)
    totals = Counter(GROUPS[label] for _, label in cases)
    for tool in tools:
        print(
            f"{tool:14}", *(f"{g}: {flagged[tool, g]} of {n}  " for g, n in sorted(totals.items()))
        )
    if "torchleak" in cpu and "psleak" in cpu:
        own, peer = cpu["torchleak"], cpu["psleak"]
        print(f"CPU: torchleak {own:.1f} s, psleak {peer:.1f} s, ratio {own / peer:.2f}")


if __name__ == "__main__":
    main()
