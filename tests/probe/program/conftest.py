import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

PARTS = """\
import os, sys, time, torch
LEAK, kept = os.environ.get("LEAK"), []
model, optimizer = torch.nn.Module(), torch.optim.SGD()
def keep(size=20_000):
    if LEAK: kept.append(bytearray(size))
def train():
    torch.autograd.backward(model())
    optimizer.step()
"""


def write(files, folder=Path()):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(textwrap.dedent(text))


@pytest.fixture
def project(fake_torch, monkeypatch):
    """Writes files into a project whose `parts` module has a model, `train` and `keep`."""
    write({"parts.py": PARTS})
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    return write


@pytest.fixture
def check():
    def run(*words, leak=False, limits=("--steps", "200"), **variables):
        done = subprocess.run(
            [sys.executable, "-m", "torchleak", "check", "--json", *limits, *map(str, words)],
            env={**os.environ, "LEAK": "1" * leak, **variables},
            capture_output=True,
            text=True,
            timeout=300,
            check=False,
        )
        assert "Traceback" not in done.stderr
        return {**json.loads(done.stdout or "{}"), "code": done.returncode, "stderr": done.stderr}

    return run
