"""Seeded random file operations against the journal. `random_trials` has the properties."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import torchleak

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the harness needs Linux")

NOT_ALLOWED = 77
# The property, its settings, and the seeds in the default suite.
SWEEPS = [
    ("plain", "", 8),
    ("plain", "user mount", 6),
    ("plain", "hooks", 6),
    ("plain", "no-links user", 4),
    ("threads", "", 3),
    ("kills", "", 8),
    ("kills", "user mount", 4),
    ("kills", "hooks no-links", 4),
    ("others", "user", 4),
    ("others", "strict", 4),
    ("full_disk", "", 6),
]


def sweep(name, settings, first, count, python=sys.executable):
    folders = (Path(__file__).parents[1], Path(torchleak.__file__).parents[1])
    command = [python, "-B", "-m", "undo.random_trials", name, str(first), str(count)]
    variables = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, folders))}
    done = subprocess.run(
        [*command, *settings.split()], env=variables, capture_output=True, text=True
    )
    if done.returncode == NOT_ALLOWED:
        pytest.skip(f"this machine does not allow {done.stdout.strip()}")
    return done.stdout + done.stderr


@pytest.mark.parametrize(("name", "settings", "count"), SWEEPS)
def test_a_few_seeds(name, settings, count):
    assert sweep(name, settings, 10 * len(settings), count) == f"0 of {count} failed\n"


@pytest.mark.long
@pytest.mark.parametrize(("name", "settings", "count"), SWEEPS)
def test_many_seeds(name, settings, count):
    assert sweep(name, settings, 0, 30 * count) == f"0 of {30 * count} failed\n"


@pytest.mark.parametrize("settings", ["", "hooks"])
def test_on_the_oldest_python_that_is_measured(settings):
    pyenv = Path(os.environ.get("PYENV_ROOT") or Path.home() / ".pyenv")
    pythons = [*pyenv.glob("versions/3.8*/bin/python"), *Path("/usr/bin").glob("python3.8")]
    if not pythons:
        pytest.skip("Python 3.8 is not installed")
    assert sweep("plain", settings, 0, 3, pythons[0]) == "0 of 3 failed\n"
