"""A saved trace gives the answer of the run that saved it, with no program at hand."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from torchleak.cli.main import main

PROGRAM = """
import torch
password, kept, history = "tr0ub4dor-and-3", [], []
open("made.txt", "w").close()
for n in range(300):
    torch.autograd.backward(None)
    kept.append(bytearray(3000))
    history.append({"n": n / 3})
    ring = [bytearray(90_000)]; ring.append(ring)
"""


@pytest.fixture
def call(fake_torch, capsys):
    def run(*words):
        return main(list(map(str, words))), *capsys.readouterr()

    return run


def check(call, source=PROGRAM):
    Path("train.py").write_text(source)
    code, said, _ = call(
        "check", "train.py", "--python", sys.executable, "--json", "--save-trace=saved"
    )
    Path("train.py").unlink()
    return code, said


def test_it_has_the_runs_exit_code_and_json_and_takes_another_tolerance(call):
    code, said = check(call)
    assert call("replay", "saved", "--json")[:2] == (code, said)
    answer = json.loads(said)
    assert [fault["verdict"] for fault in answer["faults"]] == ["leak", "cycle"]
    assert ([each["cause"] for each in answer["allowances"]], len(answer["undone"])) == (["log"], 1)
    assert "cycle 8" in call("replay", "saved", "--tolerate=4KiB")[1]
    assert call("replay", "saved", "--tolerate=1MiB")[0] == 0


def test_a_check_says_how_long_it_can_take_and_shows_its_progress(fake_torch):
    Path("train.py").write_text("import time, torch\nwhile True: time.sleep(0.01); torch.empty(1)")
    command = [sys.executable, "-m", "torchleak", "check", "train.py", "--budget=6", "--python"]
    said = subprocess.run([*command, sys.executable], capture_output=True, text=True).stderr
    assert said.startswith("Following its steps for 6 s; for at most 78 s")
    assert re.search(r"\d s of at most 78: \d+ steps, so far clean", said)


def test_a_failed_run_is_saved_without_its_secrets(call):
    code, said = check(call, PROGRAM.replace("300", "9") + "raise ValueError(password)")
    assert (code, "tr0ub4dor" in Path("saved").read_text()) == (125, False)
    assert call("replay", "saved", "--json")[:2] == (code, said)


def test_a_watched_job_is_replayed(call):
    Path("train.py").write_text(PROGRAM.replace("3000", "300_000"))
    call("watch", "--report=report.json", "--save-trace=saved", "--", sys.executable, "train.py")
    code, said, _ = call("replay", "saved", "--json")
    assert (code, json.loads(said)) == (1, json.loads(Path("report.json").read_text()))


def test_a_trace_as_it_is_mailed_or_damaged(call):
    code, said = check(call)
    text = Path("saved").read_text()
    for encoding in ("utf-8-sig", "utf-16"):
        Path("sent").write_text(json.dumps(json.loads(text), indent=1), encoding, newline="\r\n")
        assert call("replay", "sent", "--json")[:2] == (code, said)
    later = text.replace('"torchleak_trace":1', '"torchleak_trace":2')
    for damaged in ("", said, text[:-99], later, text.replace('"step":[', '"stop":[')):
        Path("sent").write_text(damaged)
        code, _, complaint = call("replay", "sent")
        assert (code, complaint.count("\n"), "--save-trace" in complaint) == (2, 1, True)


@pytest.mark.parametrize("make", [lambda path: path.write_text("mine"), os.mkfifo, os.mkdir])
def test_only_a_trace_is_replaced(call, make):
    make(Path("saved"))
    before = os.stat("saved")
    assert (check(call)[0], os.stat("saved")[:2]) == (2, before[:2])
