"""The packages and variables that asv's `matrix` gives a user's own benchmarks."""

import json
import re
from pathlib import Path

import pytest
from environments.conftest import PYTHON, Wheels
from sweep.tiny_project import install

from torchleak.asv_plugin.export import export_results
from torchleak.records.own_results import (
    AsvDescription,
    AsvRow,
    MatrixEntry,
    OwnResult,
    keep_own,
    own_results,
)

MINE = """
import os, helper
def track_helper(): return int(helper.__version__[0]) + int(os.environ.get("OFFSET", 0))
def timeraw_helper(): return "import helper"
"""


def configure(**settings):
    conf = Path("asv.conf.json")
    conf.write_text(json.dumps(json.loads(conf.read_text()) | settings))


@pytest.fixture
def wheels(project, tmp_path, monkeypatch):
    wheels = Wheels(tmp_path / "links")
    monkeypatch.setenv("PIP_FIND_LINKS", str(wheels.folder))
    wheels.add("helper", "1.0", ["beneath", "torch"])
    wheels.add("beneath", "0.5")
    for release in ("2.8.0", "2.9.0"):
        [site] = install(release).folder.glob("lib/*/site-packages")
        (info := site / f"torch-{release}.dist-info").mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: torch\nVersion: {release}\n")
    Path("benchmarks/mine.py").write_text(MINE)
    return wheels


def stored(project):
    found = own_results(project.results)
    return {
        (release, own.matrix.name): (own.row.result, own.packages)
        for _, release, each in found
        for own in each
        if own.benchmark.name == "mine.track_helper"
    }


def store(project, release, value, matrix):
    benchmark = AsvDescription("mine.track_helper", "", "track", "unit", "1", [], [])
    row = AsvRow(1, 1.0, [value], [value - 1], [value + 1], [value], [value], [1], [5])
    export_results(project.results)
    keep_own(project.results, "lab", release, [OwnResult(benchmark, row, matrix)])


def test_each_combination_is_drawn_with_its_own_interval(project):
    store(project, "2.8.0", 10, MatrixEntry({"helper": "1.0"}))
    store(project, "2.8.0", 20, MatrixEntry({"helper": ""}))
    store(project, "2.8.0", 30, MatrixEntry({"helper": "1.0"}, {"OFFSET": "10"}))
    project.call("asv", "publish")
    graphs = Path("html/asv/graphs").rglob("mine.track_helper.json")
    drawn = [json.loads(path.read_text()) for path in graphs if "summary" not in path.parts]
    assert sorted(point[1:] for points in drawn for point in points) == [
        [value, [[value - 1, value + 1]]] for value in (10, 20, 30)
    ]


def test_rm_takes_a_minor_release_and_not_those_that_begin_like_it(project):
    for release in ("2.1.0", "2.1.2", "2.10.0", "2.16.0"):
        store(project, release, 10, MatrixEntry())
    project.call("asv", "rm", "-y", "commit_hash=v2.1")
    assert {release for release, _ in stored(project)} == {"2.10.0", "2.16.0"}


def test_rm_takes_one_version_of_a_package(project):
    for version in ("1.0", "2.0"):
        store(project, "2.8.0", 10, MatrixEntry({"helper": version}))
    store(project, "2.8.0", 10, MatrixEntry())
    project.call("asv", "rm", "-y", "helper=1.0")
    assert {name for _, name in stored(project)} == {"wheels", "wheels-helper2.0"}


@pytest.mark.long
def test_each_combination_is_a_line_and_a_scenario_is_measured_once(project, wheels):
    wheels.add("helper", "2.0")
    configure(
        matrix={"req": {"helper": ["1.0", "2.0"]}, "env": {"OFFSET": ["10", None]}},
        exclude=[{"req": {"helper": "2.0"}}],
        include=[{"python": PYTHON, "req": {"pip+helper": ""}}],
    )
    chosen = ("-q", "-b", "mine|moody.track_leaked")
    project.call("asv", "run", "2.8.0", *chosen)
    old = {"helper": "1.0", "beneath": "0.5"}
    assert stored(project) == {
        ("2.8.0", "wheels-helper1.0"): ([1], old),
        ("2.8.0", "wheels-helper1.0-OFFSET10"): ([11], old),
        ("2.8.0", "wheels-pip+helper"): ([2], {"helper": "2.0"}),
    }
    project.call("asv", "run", "2.8.0", *chosen, "--skip-existing")
    assert len(project.entries()) == 1
    assert "packages: beneath 0.5, helper 1.0" in project.call("asv", "show", "2.8.0")[0]

    project.call("torchleak", "publish")
    graphs = Path("html/asv/graphs").rglob("mine.track_helper.json")
    drawn = [json.loads(path.read_text()) for path in graphs if "summary" not in path.parts]
    assert sorted(value for points in drawn for _, value in points) == [1, 2, 11]
    index = json.loads(Path("html/asv/index.json").read_text())
    assert "torch 2.8.0 ran with helper 2.0" in index["benchmarks"]["mine.track_helper"]["code"]


@pytest.mark.long
def test_a_comparison_says_that_another_package_moved(project, wheels):
    configure(matrix={"helper": []})
    project.call("asv", "run", "2.8.0", "-b", "track_helper")
    wheels.add("helper", "2.0")
    project.call("asv", "run", "2.9.0", "-b", "track_helper")
    out = " ".join(project.call("asv", "compare", "2.8.0", "2.9.0")[0].split())
    assert re.search(r"\+ .* 1 .* 2 .*track_helper", out)
    assert "helper 1.0 with torch 2.8.0; helper 2.0 with torch 2.9.0" in out


@pytest.mark.long
def test_a_package_that_cannot_be_installed_stops_no_scenario(project, wheels):
    configure(matrix={"req": {"helper": ["9.0"]}})
    out, _ = project.call("asv", "run", "2.8.0", "-b", "mine|moody.track_leaked")
    assert "cannot install" in out and len(project.entries()) == 1 and not stored(project)


@pytest.mark.parametrize(
    ("wanted", "words"),
    [
        ({"pip+torch": ["2.8.0"]}, "which is what asv steps through"),
        ({"helper": ["one two"]}, "is no package and version"),
        ({"helper": [1.0]}, 'as "1.0"'),
    ],
)
def test_what_the_matrix_cannot_hold_is_refused(project, wanted, words):
    configure(matrix={"req": wanted})
    assert words in " ".join(project.call("asv", "run", "2.8.0", status=1)[0].split())


def test_combinations_have_distinct_names_that_suit_a_file():
    names = {MatrixEntry({"a": text}).name for text in (">=1", "<=1", "/" * 300, "/" * 301)}
    assert len(names) == 4 and all(re.fullmatch(r"[\w.+-]{1,120}", name) for name in names)
