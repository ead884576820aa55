"""scripts/repeat_regressions.py, on a torch whose `registered` leaks from 2.9.0."""

import subprocess
import sys
from pathlib import Path

from sweep.tiny_project import contents

SCRIPT = Path(__file__).parents[2] / "scripts" / "repeat_regressions.py"


def test_a_true_entry_repeats_and_an_invented_one_does_not(project, tmp_path):
    for variant in ("registered", "idle"):
        project.store("2.8.0", variant=variant)
        project.store("2.9.0", 100_000, variant=variant)
    project.call("asv", "publish")
    history = contents(project.results)
    command = [sys.executable, SCRIPT, "--scratch", tmp_path / "scratch"]
    done = subprocess.run(command, capture_output=True, text=True)
    true, invented, count = done.stdout.splitlines()
    assert true.startswith("repeats: ") and "('registered', 'cpu'), 2.8.0 to 2.9.0" in true
    assert invented.startswith("DOES NOT REPEAT: ") and invented.endswith("now 0 B to 0 B")
    assert (count, done.returncode) == ("1 of 2 entries repeat.", 1)
    assert contents(project.results) == history
