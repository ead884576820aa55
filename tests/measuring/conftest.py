import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from sweep.tiny_project import project

from torchleak.measuring.measurer import Measurer
from torchleak.measuring.request import Request
from torchleak.targets.load import load_target

__all__ = ["project"]


@pytest.fixture
def scenario(tmp_path):
    def write(source):
        path = tmp_path / "workload.py"
        path.write_text(textwrap.dedent(source))
        return str(path)

    return write


@pytest.fixture
def measure(fake_torch, scenario):
    with Measurer(Path(sys.executable)) as measurer:
        yield lambda source, **options: measurer.verdict(
            Request(load_target(scenario(source)), **options)
        )


@pytest.fixture
def start_check(fake_torch, scenario):
    def start(source, *options):
        command = [sys.executable, "-m", "torchleak", "check", scenario(source), *options]
        return subprocess.Popen(
            [*command, "--python", sys.executable],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            env=os.environ,
        )

    return start
