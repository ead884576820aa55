"""Wheels and interpreters under stock asv."""

import json
import re
from pathlib import Path

import pytest
from asv.util import UserError
from fake_torch.wheels import add_companions, torch_wheel
from sweep.tiny_project import install

from torchleak.asv_plugin import history
from torchleak.asv_plugin.history import ReleaseHistory
from torchleak.records.model import Timing

LEAKED = "registry.track_leaked_bytes_per_step"
CPU_BUILD = "2.8.0+cpu"
LEAKS = "_kept = []\nFLAVOUR = 7\ndef register(): _kept.append(bytes(100_000))"
SOUND = "FLAVOUR = 9\ndef register(): pass"
MINE = "import torch\ndef track_flavour(): return getattr(torch, 'FLAVOUR', 1)"


@pytest.fixture
def wheel(project, tmp_path, monkeypatch):
    add_companions(tmp_path / "links")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path / "links"))
    monkeypatch.setattr(history, "_named_builds", {})
    return lambda source, name="a": str(torch_wheel(tmp_path / name, CPU_BUILD, source))


def test_a_build_is_named_by_its_wheel_and_is_in_no_range(wheel):
    repo, first = ReleaseHistory("results", ""), wheel(LEAKS, "a..b")
    assert repo.get_hashes_from_range(f"2.9.0,{first}") == [f"v{CPU_BUILD}", "v2.9.0"]
    assert repo.get_hashes_from_range(first) == [f"v{CPU_BUILD}"]
    assert repo.get_hash_from_parent(first) == "v2.8.0"
    assert f"v{CPU_BUILD}" not in repo.get_branch_commits(None)
    with pytest.raises(UserError, match="two builds"):
        repo.get_hash_from_name(wheel(SOUND, "b"))
    with pytest.raises(UserError, match="only official releases"):
        repo.get_hashes_from_range(f"2.7.0..{CPU_BUILD}")


def test_of_two_builds_with_one_date_asv_shows_the_one_that_list_shows(project):
    project.store(CPU_BUILD, 111_000, build_id="z")
    project.store(CPU_BUILD, 222_000, build_id="a")
    assert "222k" in project.call("asv", "show", CPU_BUILD)[0]
    assert "217 KiB" in project.call("torchleak", "list", "--torch", CPU_BUILD)[0]


def test_a_stored_build_is_compared_but_not_drawn_or_installed_by_name(project):
    project.store("2.8.0")
    project.store("2.9.0")
    project.store(CPU_BUILD, 111, build_id="old", variant="idle")
    project.store(CPU_BUILD, 222, build_id="new", date="2026-02-01T00:00:00.000Z")
    out, _ = project.call("asv", "compare", "v2.8.0", CPU_BUILD)
    assert f"<{CPU_BUILD}>" in out and "222" in out and "111" not in out
    assert f"v{CPU_BUILD}\n" in project.call("asv", "show")[0]
    assert "Give its wheel" in project.call("asv", "run", CPU_BUILD, status=1)[0]
    project.call("asv", "publish")
    assert CPU_BUILD not in Path("html/asv/bundle.js").read_text()
    assert not json.loads(Path("html/asv/regressions.json").read_text())["regressions"]


@pytest.mark.long
def test_a_wheel_is_gated_and_a_second_one_replaces_it(project, wheel):
    Path("benchmarks/mine.py").write_text(MINE)
    leaky, mended = wheel(LEAKS), wheel(SOUND, "b")
    out, _ = project.call("asv", "continuous", "2.8.0", leaky, "-b", f"{LEAKED}|mine", status=1)
    assert re.search(rf"\| \+ .* 100k .*{LEAKED}", out) and re.search(r" 1 .* 7 .*flavour", out)

    project.call("asv", "run", mended, "-b", "mine", "--skip-existing")
    out, _ = project.call("asv", "show", CPU_BUILD)
    assert re.search(r"track_flavour .*\n +9\n", out) and LEAKED not in out

    project.call("asv", "rm", "-y", "commit_hash=v2.8.0")
    assert "track_flavour" in project.call("asv", "show", CPU_BUILD)[0]


@pytest.mark.long
def test_an_interpreter_is_stored_under_its_own_version_and_timed_beside_a_release(project):
    python = str(install("2.9.0").python)
    project.call("asv", "run", "--python", python, "-q", "-b", f"{LEAKED}|moody.time_step")
    assert {entry.torch for entry in project.entries()} == {"2.9.0+local"}
    assert [timing.anchor for timing in project.entries(Timing)] == ["2.9.0"]
    assert "100k" in project.call("asv", "show", "2.9.0+local")[0]
    out, _ = project.call("asv", "continuous", "2.8.0", "2.9.0", "--python", python, status=1)
    assert "An interpreter has one torch" in out
