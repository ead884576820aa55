"""Wheels and interpreters that are no official release."""

import json
import zipfile

import pytest
from fake_torch import extend_torch
from fake_torch.wheels import add_companions, torch_wheel
from sweep.tiny_project import install

from torchleak.environments.external import interpreter_build
from torchleak.history.load import load_history
from torchleak.records.model import TIMING_METHOD, Timing
from torchleak.releases.builds import wheel_build
from torchleak.releases.spec import parse_torches
from torchleak.support.errors import UsageError
from torchleak.targets.catalogue import catalogued

CANDIDATE = "2.17.0rc1"
LEAKS = "_kept = []\ndef register(): _kept.append(bytes(100_000))"
SOUND = "def register(): pass"
VERDICTS = ("--scenario=registry", "--verdicts-only")


@pytest.fixture
def wheel(project, tmp_path, monkeypatch):
    add_companions(tmp_path / "links")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path / "links"))
    return lambda source, name="a", version=CANDIDATE: torch_wheel(tmp_path / name, version, source)


def gate(project, after, *options, status):
    return project.call("torchleak", "compare", "2.8.0", str(after), *options, status=status)


def test_a_candidate_is_gated_and_a_second_build_replaces_it(project, wheel):
    leaky, mended = wheel(LEAKS), wheel(SOUND, "b")
    project.run(f"--torch=2.8.0,{leaky}", *VERDICTS)
    assert "registry [registered] on cpu: clean -> leak" in gate(project, CANDIDATE, status=1)[0]
    assert "run --torch 2.8.0," in gate(project, mended, status=125)[1]

    assert project.run(f"--torch={mended}", *VERDICTS)["reused"] == 0
    assert "the last one measured counts" in gate(project, mended, status=0)[1]
    (machine,) = load_history(project.results).machines
    assert (machine.releases, machine.builds) == (["2.8.0"], [CANDIDATE])


@pytest.mark.long
def test_going_back_to_the_first_build_measures_it_again(project, wheel):
    leaky, mended = wheel(LEAKS), wheel(SOUND, "b")
    reused = [
        project.run(f"--torch=2.8.0,{w}", *VERDICTS)["reused"] for w in (leaky, mended, leaky)
    ]
    assert reused == [0, 2, 2] and project.run(f"--torch={leaky}", *VERDICTS)["measured"] == 0
    gate(project, CANDIDATE, status=1)


@pytest.mark.long
def test_an_interpreter_never_joins_the_release_whose_number_it_has(project):
    python = install("2.10.0").python
    found = project.run(f"--python={python}", "--torch=2.8.0", "--scenario=registry")
    assert {each["torch"] for each in found["verdicts"]} == {"2.8.0", "2.10.0+local"}
    assert {timing.anchor for timing in project.entries(Timing)} == {"2.8.0"}
    (machine,) = load_history(project.results).machines
    assert not any(series.spans for series in machine.series)
    assert [known.series.variant for known in machine.faults("2.10.0+local")] == ["registered"]
    out, _ = project.call("torchleak", "list", "--torch=2.10.0+local")
    assert "registry [registered]" in out
    gate(project, python, status=1)


def test_check_stores_a_wheel_under_its_version(project, wheel):
    out, _ = project.call("torchleak", "check", "registry", f"--torch={wheel(SOUND)}", "--json")
    assert json.loads(out)["torch"] == CANDIDATE
    assert [record.torch for record in project.entries()] == [CANDIDATE]


def test_a_build_is_known_by_its_files(project, wheel, tmp_path, monkeypatch):
    python, packed = install("2.8.0").python, wheel(SOUND)
    zipfile.ZipFile(packed).extractall(tmp_path / "checkout")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "checkout"))
    assert interpreter_build(python).id == wheel_build(str(packed)).id
    extend_torch(tmp_path / "checkout" / "torch", "edited = True")
    assert interpreter_build(python).id != wheel_build(str(packed)).id


def test_two_builds_of_one_version_are_not_run_together(project, wheel):
    spec = f"--torch={wheel(LEAKS)},{wheel(SOUND, 'b')}"
    assert "two builds of 2.17.0rc1" in project.call("torchleak", "run", spec, status=2)[1]


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("torch.whl", "not a wheel's name"),
        ("torchvision-0.29.0-py3-none-any.whl", "no wheel of torch"),
        ("torch-2.17.0-cp311-cp311-win_amd64.whl", "another platform"),
        ("torch-2.17.0-py3-none-any.whl", "damaged"),
    ],
)
def test_a_file_that_is_no_usable_wheel_is_named(tmp_path, name, said):
    (tmp_path / name).write_text("<html>")
    with pytest.raises(UsageError, match=said):
        parse_torches(f"2.8.0,{tmp_path / name}")


@pytest.mark.parametrize(
    ("after", "fail_on", "status"),
    [
        ({"peak_work_bytes": 200}, "leak", 0),
        ({"peak_work_bytes": 200}, "time", 0),
        ({"peak_work_bytes": 200}, "leak,peak", 1),
        ({"peak_work_bytes": 50}, "peak,time", 0),
        ({"seconds": [2.0], "interval": (1.9, 2.1)}, "time", 1),
        ({"seconds": [1.3], "interval": (0.8, 1.8), "unsteady": True}, "time", 125),
        (None, "peak", 125),
    ],
)
def test_the_gate_fails_on_what_it_is_told_to(project, after, fail_on, status):
    figures = {"seconds": [1.0], "interval": (0.99, 1.01), "peak_work_bytes": 100}
    figures |= {"anchor": "2.8.0", "anchor_seconds": 1.0, "method": TIMING_METHOD, "kind": Timing}
    figures["size"] = catalogued("registry").timed_size("cpu")
    project.store("2.8.0"), project.store("2.8.0", **figures)
    project.store(CANDIDATE, build_id="one")
    if after:
        project.store(CANDIDATE, build_id="one", **figures | after)
    gate(project, CANDIDATE, f"--fail-on={fail_on}", status=status)
