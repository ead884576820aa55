"""Triton comes when it is needed, and the user's compile caches are left alone."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from torchleak.nullcuda.launch import generation_variables

pytestmark = [pytest.mark.real_torch, pytest.mark.long]
STARTED_AGAIN = "The program needs Triton"


def torchleak(command, python, *arguments, **variables):
    words = [sys.executable, "-m", "torchleak", command, "--python", python, "--device", "nullcuda"]
    variables = {**os.environ, "OMP_NUM_THREADS": "1", **variables}
    return subprocess.run([*words, *arguments], capture_output=True, text=True, env=variables)


def test_compiled_and_hand_written_kernels_take_what_they_would(real_python):
    program = Path(__file__).with_name("compiled_workloads.py")
    done = torchleak(
        "watch", real_python, "--", "python", program, **generation_variables("hopper")
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("ran ") == program.read_text().count("def case_")
    assert done.stderr.count(STARTED_AGAIN) == 1


def test_no_cache_that_is_named_is_touched(real_python, tmp_path):
    Path("train.py").write_text(f"""
import os
os.environ["TORCHINDUCTOR_CACHE_DIR"] = "{tmp_path}/caches/program"
import torch
model = torch.compile(torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.GELU()).cuda())
os.environ["TRITON_CACHE_DIR"] = "{tmp_path}/caches/triton"
torch._inductor.config.fx_graph_remote_cache = True
for _ in range(8):
    model(torch.ones(64, 64, device="cuda")).sum().backward()
""")
    named = {"TORCHINDUCTOR_CACHE_DIR": f"{tmp_path}/caches/user"}
    done = torchleak("peak", real_python, "train.py", "--json", "--keep-writes", **named)
    assert json.loads(done.stdout)["peak_bytes"] > 0
    assert not (tmp_path / "caches").exists()


def test_an_eager_program_gets_no_triton(real_python):
    Path("train.py").write_text("""
import torch
model = torch.nn.Linear(4, 4).cuda()
optimizer = torch.optim.SGD(model.parameters(), 0.1)  # it imports the compiler
for _ in range(8):
    model(torch.ones(4, device="cuda")).sum().backward()
    optimizer.step()
""")
    done = torchleak("peak", real_python, "train.py")
    assert done.returncode == 0
    assert STARTED_AGAIN not in done.stderr
