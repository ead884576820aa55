import json
import os
import subprocess
import sys
import textwrap

import pytest
from measuring.conftest import measure, scenario
from sweep.tiny_project import project

__all__ = ["measure", "project", "scenario"]


@pytest.fixture
def check(fake_torch, tmp_path):
    """`torchleak check` in a process of its own, so that what is preloaded reaches it too."""

    def run(source, *options, python=sys.executable, **variables):
        (tmp_path / "workload.py").write_text(textwrap.dedent(source))
        command = ["-m", "torchleak", "check", "workload.py", "--json", "--python", python]
        done = subprocess.run(
            [sys.executable, *command, *options],
            env={**os.environ, **variables},
            capture_output=True,
            text=True,
            timeout=120,
        )
        assert done.stdout, done.stderr
        return json.loads(done.stdout)

    return run
