"""What keeps a first run short."""

import json
from pathlib import Path

import pytest
from sweep.test_timings import NAP
from sweep.tiny_project import BRIEFLY, install

from torchleak.cli.main import main
from torchleak.measuring.measurer import Measurer
from torchleak.measuring.request import Request
from torchleak.records.model import Timing
from torchleak.support.units import GIB
from torchleak.sweep import runner, timer
from torchleak.sweep.known_leaks import confirm_or_judge, known_leaks
from torchleak.sweep.plan import default_releases
from torchleak.targets.catalogue import catalogued


@pytest.mark.parametrize(
    ("release", "shipped", "verdict", "is_brief"),
    [
        ("2.9.0", 100_000, "leak", True),
        ("2.9.0", 50_000, "leak", False),
        ("2.9.0", 0, "leak", False),
        ("2.8.0", 100_000, "clean", False),
    ],
)
def test_a_brief_run_stands_only_where_it_finds_the_shipped_leak(
    project, release, shipped, verdict, is_brief
):
    project.store(release, shipped, machine="reference", counter="heap")
    request = Request(catalogued("registry"))
    with Measurer(release) as measurer:
        record = confirm_or_judge(measurer, request, known_leaks(release)).record
    assert (record.verdict, record.key) == (verdict, request.key(release))
    assert any("briefly" in note for note in record.notes) == is_brief


@pytest.mark.long
@pytest.mark.parametrize(("memory", "sides"), [(9 * GIB, [3]), (8 * GIB, [2, 2])])
def test_the_releases_share_their_turns_if_they_fit(project, monkeypatch, capsys, memory, sides):
    Path("repro/registry.py").unlink()
    Path("repro/nap.py").write_text(NAP)
    Path("slowness").write_text("1")
    for release in default_releases():
        install(release)
    stock, turns = timer.time_in_turns, []
    monkeypatch.setattr(timer, "time_in_turns", lambda each: turns.append(len(each)) or stock(each))
    monkeypatch.setattr(runner, "default_memory_cap", lambda: memory)
    assert main(["run", "--no-publish", "--json", BRIEFLY]) == 0
    assert turns == sides and len(json.loads(capsys.readouterr().out)["verdicts"]) == 3
    ratios = {t.torch: t.time.value / t.anchor_seconds for t in project.entries(Timing)}
    assert ratios.pop("2.8.0") == pytest.approx(1, abs=0.01)
    assert len(ratios) == 2 and all(1.4 < ratio < 2.6 for ratio in ratios.values())
