"""`bisect --metric`: the search on scripted figures, and the command on real ones."""

import contextlib
import json
import shlex
import types

import pytest

from torchleak.bisection import axis, metrics, torch_axis
from torchleak.measuring import peaks
from torchleak.measuring.peaks import PeakFigures
from torchleak.releases.table import version_key
from torchleak.support.estimate import Estimate, Unmeasured
from torchleak.support.units import MIB

HUNGRY = """\
import torch
steps = iter(range(10**9))
def step():
    if next(steps) < 8:
        return len(b"x" * ((40 if torch.__version__ == "2.7.1" else 4) << 20))
"""
LOOP = "for _ in range(10**9):\n    step()\n"


def about(value, spread=0.01):
    return Estimate(value, value * (1 - spread), value * (1 + spread), spread <= 0.05)


class Machine:
    """Gets a fifth slower with every call. A release has the figure of the last one listed."""

    def __init__(self):
        self.figures, self.flukes, self.slowness = {}, {}, 1.0

    def figure(self, release):
        since = [first for first in self.figures if version_key(first) <= version_key(release)]
        return self.flukes.pop(release, None) or self.figures[since[-1]]

    def peaks(self, measurer, request):
        found = self.figure(measurer.release)
        found = found(request) if callable(found) else found
        return PeakFigures(found, 0) if isinstance(found, Estimate) else found

    def time_in_turns(self, sides):
        self.slowness *= 1.2
        found = [self.figure(measurer.release) for measurer, _ in sides]
        return [f.scaled(self.slowness) if isinstance(f, Estimate) else f for f in found]


@pytest.fixture
def machine(project, monkeypatch):
    def measurer(release, python, numpy):
        return contextlib.nullcontext(types.SimpleNamespace(release=release))

    machine = Machine()
    monkeypatch.setattr(axis, "Measurer", measurer)
    monkeypatch.setattr(metrics, "time_in_turns", machine.time_in_turns)
    monkeypatch.setattr(peaks, "measure_peaks", machine.peaks)
    monkeypatch.setattr(torch_axis, "use_environment", lambda *_, **__: contextlib.nullcontext())
    monkeypatch.setattr(torch_axis.Prefetcher, "fetch", lambda self, release: None)
    monkeypatch.setattr(torch_axis, "common_setup", lambda a, b: ("3.11", "1.26.4"))
    project.write("def step(): pass")
    return machine


@pytest.mark.parametrize("metric", ["peak", "time"])
def test_a_range_is_found_confirmed_and_pinned(project, machine, metric):
    machine.figures = {"1.0.0": Unmeasured("error", "boom"), "2.0.0": about(103)}
    machine.figures |= {"2.4.0": about(120), "2.7.1": about(100)}
    found = project.bisect("case.py", "--metric", metric)
    assert (found["metric"], found["affected"]) == (metric, [["2.4.0", "2.7.0"]])
    assert found["pin"] == "!=2.4.*,!=2.5.*,!=2.6.*,!=2.7.0"
    assert [second["standing"] for second in found["confirmations"]] == ["confirmed"] * 2
    assert found["values"]["2.4.0"] / found["values"]["2.7.1"] == pytest.approx(1.2)
    assert (found["tested"]["2.4.0"], found["skipped"]["1.13.0"]) == ("affected", "boom")


def test_neither_drift_nor_one_lucky_process_is_a_change(project, machine):
    machine.figures, machine.flukes = {"1.0.0": about(0.01)}, {"1.13.0": about(0.009)}
    assert "no change in time (12 ms/step" in project.call("bisect", "case.py", "--metric=time")


def test_an_unsteady_figure_is_not_called_safe(project, machine):
    machine.figures = {"2.6.0": about(2, spread=0.6), "2.7.0": about(1)}
    found = project.bisect("case.py", "--metric=time", "--torch=2.6.0,2.7.0")
    assert found["tested"] == {"2.6.0": "inconclusive", "2.7.0": "unaffected"}
    assert "nothing to compare" in found["summary"]


def test_a_change_that_does_not_repeat_names_no_release(project, machine):
    machine.figures, machine.flukes = {"1.0.0": about(MIB)}, {"2.7.0": about(9 * MIB)}
    found = project.bisect("case.py", "--metric=peak", "--torch=2.6.0,2.7.0")
    assert (found["outcome"], found["introduced"]) == ("disputed", None)
    assert (found["pin"], found["upgrade"], found["downgrade"]) == (None, None, None)


def test_told_ends_are_held_against_each_other(project, machine):
    machine.figures = {"1.0.0": about(MIB), "2.3.0": about(2 * MIB), "2.6.0": about(50 * MIB)}
    search = ("case.py", "--metric=peak")
    found = project.bisect(*search, "--good=2.1.0", "--bad=2.8.0")
    assert (found["introduced"], found["pin"]) == ("2.3.0", "<2.3.0")
    assert "between 2.5.1 (2,048 KiB) and 2.6.0 (50 MiB)" in found["notes"][0]
    assert project.bisect(*search, "--bad=2.8.0")["introduced"] == "2.3.0"
    assert "no change" in project.bisect(*search, "--good=2.6.0", "--bad=2.8.0")["summary"]
    assert "Swap" in project.bisect(*search, "--good=2.8.0", "--bad=2.1.0")["notes"][0]


ON_NULLCUDA = ("case.py", "--metric=peak", "--device=nullcuda", "--capacity=100MiB")


def needs(mib):
    def figure(request):
        fits = mib * MIB < request.capacity
        return about(mib * MIB) if fits else Unmeasured("error", "full", ran_out_on="nullcuda")

    return figure


def with_cudnn(mib):
    return PeakFigures(about(mib * MIB), 0, doubts=("cudnn",), unseen_bytes=25 * MIB)


@pytest.mark.parametrize("mib", [101, 900])
def test_a_release_that_runs_out_is_affected_however_little_more_it_needs(project, machine, mib):
    machine.figures = {"1.0.0": needs(99), "2.5.0": needs(mib)}
    found = project.bisect(*ON_NULLCUDA, "--good=2.1.2", "--bad=2.8.0")
    assert (found["introduced"], found["pin"]) == ("2.5.0", "<2.5.0")
    assert (found["values"]["2.8.0"], found["out_of_memory"][0]) == (mib * MIB, "2.5.0")
    assert f"needing up to {mib} MiB, against 99 MiB" in found["summary"]


def test_running_out_counts_without_a_figure(project, machine):
    full = Unmeasured("error", "full", ran_out_on="cpu")
    machine.figures = {"1.0.0": about(MIB), "2.3.0": about(9 * MIB), "2.5.0": full}
    found = project.bisect("case.py", "--metric=peak", "--torch=2.2.2,2.3.0,2.5.0,2.8.0")
    assert (found["affected"], found["downgrade"]) == ([["2.3.0", "2.8.0"]], "2.2.2")
    assert "2.8.0" not in found["values"]


def test_nothing_is_pinned_where_every_release_runs_out(project, machine):
    machine.figures = {"1.0.0": needs(200), "2.5.0": needs(400)}
    found = project.bisect(*ON_NULLCUDA, "--torch=2.1.2,2.8.0")
    assert (found["pin"], set(found["tested"].values())) == (None, {"affected"})
    assert any("raise --capacity" in note for note in found["notes"])
    told = project.bisect(*ON_NULLCUDA, "--good=2.1.2", "--bad=2.8.0")
    assert "--good 2.1.2 is affected (out of memory, needs 200 MiB)" in told["summary"]


@pytest.mark.parametrize("newer", [with_cudnn(10), about(30 * MIB)])
def test_what_nullcuda_cannot_see_clears_no_release(project, machine, newer):
    machine.figures = {"1.0.0": with_cudnn(10), "2.5.0": newer}
    search = (*ON_NULLCUDA, "--good=2.1.2", "--bad=2.8.0", "--gpus=2")
    found = project.bisect(*search)
    assert (found["outcome"], found["pin"], found["gpus"]) == ("cannot_tell", None, 2)
    assert found["tested"] == {"2.1.2": "inconclusive", "2.8.0": "inconclusive"}
    assert "2.1.2" in found["doubts"]["cudnn"]
    assert "cuDNN" in " ".join(found["notes"])
    assert "cuDNN" in project.call("bisect", *search)
    report = project.call("bisect", *search, "--markdown")
    assert "cuDNN" in report
    assert "--gpus 2" in report


def test_a_rise_beyond_any_workspace_is_found(project, machine):
    machine.figures = {"1.0.0": with_cudnn(10), "2.5.0": about(50 * MIB)}
    found = project.bisect(*ON_NULLCUDA, "--good=2.1.2", "--bad=2.8.0")
    assert (found["outcome"], found["pin"]) == ("found", "<2.5.0")


def test_nullcuda_has_no_time(project, machine):
    project.call("bisect", "case.py", "--metric=time", "--device=nullcuda", status=2)


def test_a_search_for_a_leak_gives_the_command_that_finds_the_peak(project):
    project.install("2.7.1")
    project.install("2.8.0")
    plain = project.bisect(project.write(HUNGRY), "--torch=2.7.1,2.8.0")
    assert plain["outcome"] == "none_affected"
    found = json.loads(project.call(*shlex.split(plain["next_command"])[1:], "--json"))
    assert (found["fixed"], found["pin"], found["next_command"]) == ("2.8.0", ">=2.8.0", None)
    assert found["values"] == pytest.approx({"2.7.1": 40 * MIB, "2.8.0": 4 * MIB}, rel=0.1)


@pytest.mark.long
@pytest.mark.parametrize("metric", ["peak", "time"])
@pytest.mark.parametrize("target", ["case.py", "loop.py", "-- python -m loop"])
def test_each_kind_of_target_over_a_package(project, metric, target):
    project.install("2.8.0")
    for version, size in (("1.0", 1), ("2.0", 1), ("3.0", 16)):
        project.publish("gadget", version, f"def work(): return (b'x' * ({size} << 20)).count(0)")
    case = "import torch, gadget\ndef step():\n    gadget.work()\n"
    project.write(case)
    project.write(case + LOOP, "loop.py")
    options = ("--package=gadget", "--torch=2.8.0", "--metric", metric, "--budget=2")
    found = project.bisect(*options, *target.split())
    assert found["tested"]["3.0"] == "affected"
    assert found["values"]["3.0"] > 5 * found["values"]["2.0"]
