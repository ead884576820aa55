import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from torchleak.environments.interpreter import Interpreter
from torchleak.nullcuda import DEFAULT_CAPACITY, launch_environment
from torchleak.support.paths import PACKAGE_DIR
from torchleak.support.units import MIB

pytestmark = pytest.mark.real_torch


def test_ordinary_cuda_code_runs_with_nothing_unimplemented(real_python):
    variables = {**os.environ, "OMP_NUM_THREADS": "1"}
    variables |= launch_environment(Interpreter(real_python), DEFAULT_CAPACITY, variables)
    command = [real_python, Path(__file__).with_name("cuda_workloads.py"), PACKAGE_DIR.parent]
    report = json.loads(subprocess.check_output(command, env=variables).splitlines()[-1])
    assert (report["failures"], report["unimplemented"]) == ({}, [])
    assert "cuDNN" not in "".join(report["notes_at_start"])
    assert "cuDNN took no workspace" in "".join(report["notes"])
    assert "read values back" not in "".join(report["notes_at_start"])
    assert "read values back" in "".join(report["notes"])


def test_the_forum_threads_fragmentation(real_python):
    command = [sys.executable, "-m", "torchleak", "check", "conv_softmax", "--python", real_python]
    command += ["--device", "nullcuda", "--capacity", "14GiB", "--json", "--plot", "segments.png"]
    done = subprocess.run(command, stdout=subprocess.PIPE)
    result = json.loads(done.stdout)
    assert (done.returncode, result["verdict"], result["device"]) == (
        1,
        "fragmentation",
        "nullcuda",
    )
    assert result["stranded_bytes"] == pytest.approx(3968 * MIB, rel=0.01)
    assert Path("segments.png").read_bytes().startswith(b"\x89PNG")
