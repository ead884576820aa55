"""The API, in an interpreter that is set up as `check` sets one up, gives the command's answer."""

import os
import subprocess
import sys

import pytest

SAWTOOTH = """
pending, kept = [], []
def step():
    kept.append(bytearray(1500))
    pending.append(bytearray(50_000))
    if len(pending) == 550: pending.clear()
report = torchleak.check(step, device="cpu", budget=60)
print(report.verdict, round(report.bytes_per_step, -2))
"""
RUNS_OUT = """
calls = 0
def step():
    global calls
    if (calls := calls + 1) == {}: raise MemoryError("mine")
try: torchleak.check(step, device="cpu")
except MemoryError as error: print(error)
"""
FIT = """
import collections, torch
buffer, history = collections.deque(maxlen={}), []
def fit():
    for n in range(400):
        torch.autograd.backward(None); buffer.append(bytearray(9000)); history.append(n / 3)
report = torchleak.check(fit, device="cpu")
print(report.verdict, *sorted(set(a["cause"] for a in report.allowances).difference(["records"])))
"""


@pytest.mark.parametrize(
    ("source", "said"),
    [
        (SAWTOOTH, "leak 1600"),
        *((RUNS_OUT.format(call), "mine") for call in (1, 2, 3, 4, 40)),
        (FIT.format(5000), "bounded limited log"),
        (FIT.format(10**12), "leak log"),
    ],
    ids=lambda value: value if len(value) < 30 else "",
)
def test_the_answer(fake_torch, source, said):
    variables = {**os.environ, "PYTHONMALLOC": "malloc"}
    command = [sys.executable, "-c", f"import torchleak\n{source}"]
    assert subprocess.check_output(command, env=variables, text=True).strip() == said
