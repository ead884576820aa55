"""`compare A B TARGET`: one program on two torches."""

import json

import pytest
from fake_torch import extend_torch

PROGRAM = """
import time, torch
kept = []
for step in range(100_000):
    torch.work(kept)
    open("log.txt", "w").close()
"""
WORK = {
    "sound": "def work(kept): pass",
    "leaks": "def work(kept): kept.append(bytes(100_000))",
    "grows": "def work(kept): bytearray(50_000_000)",
    "fails": "def work(kept): raise RuntimeError('planted')",
}


@pytest.fixture
def compare(project):
    def run(before, after, *options, status):
        for release, work in (("2.8.0", before), ("2.9.0", after)):
            python = project.install(release)
            extend_torch(next(python.parents[1].glob("lib/*/site-packages/torch")), WORK[work])
        project.write(PROGRAM)
        quickly = ("--steps=100", "--budget=1")
        return project.call("compare", "2.8.0", "2.9.0", *quickly, *options, status=status)

    return run


@pytest.mark.long
def test_a_higher_peak_fails_the_gate_that_asks_for_it(project, compare):
    found = json.loads(
        compare("sound", "grows", "case.py", "--json", "--fail-on=leak,peak", status=1)
    )
    assert found["worse"] == {"leak": False, "peak": True} and found["new_leak"] is False
    peak, time = found["costs"]
    assert peak["change"] == "worse" and time["figure"] == "time" and time["after"]["value"] > 0
    assert peak["after"]["value"] - peak["before"]["value"] == pytest.approx(5e7, rel=0.05)
    assert found["undone"] and not (project.folder / "log.txt").exists()


@pytest.mark.long
@pytest.mark.parametrize(
    ("before", "after", "status", "said"),
    [
        ("sound", "leaks", 1, "/step: began"),
        ("leaks", "sound", 0, "clean: ceased"),
        ("sound", "grows", 0, "MiB: worse"),
        ("sound", "fails", 125, "On 2.9.0: "),
    ],
)
def test_a_command_is_judged_by_its_leak(compare, before, after, status, said):
    assert said in compare(before, after, "--", "python", "case.py", status=status)


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["--steps=100"], "--steps is for a program"),
        (["case.py", "--device=nullcuda", "--fail-on=time"], "no time"),
    ],
)
def test_options_that_cannot_apply_are_refused(project, words, said):
    project.write(PROGRAM)
    project.call("compare", "2.8.0", "2.9.0", *words, status=2)
    assert said in project.said
