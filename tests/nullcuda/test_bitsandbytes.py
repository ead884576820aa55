"""bitsandbytes' own library runs on nullcuda, and takes what its formats add up to."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = [pytest.mark.real_torch, pytest.mark.long]

PROGRAM = """
import bitsandbytes as bnb, json, torch

def allocated_by(function):
    before = torch.cuda.memory_allocated()
    function()
    return (torch.cuda.memory_allocated() - before) / 4096**2

frozen = bnb.nn.Linear4bit(4096, 4096, False, torch.half, False, quant_type="nf4")
sizes = {"nf4": allocated_by(frozen.cuda)}
trained = torch.nn.Linear(4096, 4096, bias=False, device="cuda")
optimizer = bnb.optim.AdamW8bit(trained.parameters())
frozen(trained(torch.ones(8, 4096, device="cuda"))).sum().backward()
sizes["adam"] = allocated_by(optimizer.step)
with open("sizes.json", "w") as file:
    json.dump(sizes, file)
for _ in range(4):
    optimizer.step()
"""


def test_bytes_for_each_weight(real_release):
    Path("train.py").write_text(PROGRAM)
    words = ["peak", f"--torch={real_release}", "--device=nullcuda", "--with=bitsandbytes"]
    command = [sys.executable, "-m", "torchleak", *words, "train.py", "--json", "--keep-writes"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "unimplemented" not in json.loads(done.stdout)["estimate_reasons"]
    # A float32 scale goes with each block: of 64 weights, and of 256 values of either moment.
    expected = {"nf4": 1 / 2 + 4 / 64, "adam": 2 * (1 + 4 / 256)}
    assert json.loads(Path("sizes.json").read_text()) == pytest.approx(expected, rel=0.001)
