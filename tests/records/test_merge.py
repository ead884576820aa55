import json
from pathlib import Path

import pytest
from sweep.tiny_project import contents

from torchleak.cli.main import main
from torchleak.records.merge import merge


@pytest.fixture
def sources(project):
    first, second = Path("first"), Path("second")
    project.store("2.8.0", results=first)
    project.store("2.9.0", 100, results=first)
    project.store("2.9.0", 100, results=second)
    project.store("2.9.0", results=second, verdict="error", date="2026-02-01T00:00:00.000Z")
    project.store("2.9.0", 200, machine="other", results=second)
    return first, second


def test_merging_loses_nothing_and_is_idempotent(project, sources, capsys):
    before = [contents(source) for source in sources]
    assert main(["merge", "first", "second", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["added"] == 4
    once = contents(project.results)
    assert main(["merge", "second", "first", "results"]) == 0
    assert contents(project.results) == once
    assert [record.verdict for record in project.entries()] == ["clean", "leak", "error"]
    assert project.exported("2.9.0")["registry.track_leaked_bytes_per_step"][0] == 100
    assert project.exported("2.9.0", "other")["registry.track_leaked_bytes_per_step"][0] == 200
    assert [contents(source) for source in sources] == before


def test_the_order_of_merging_makes_no_difference(sources):
    merge(sources, Path("a"))
    merge(sources[::-1], Path("b"))
    assert contents(Path("a")) == contents(Path("b"))


def test_a_newer_format_comes_along_and_a_cut_line_is_named(project, sources, capsys):
    newer = b'{"kind":"verdict","format":99,"novelty":1}'
    with Path("first/here/2.8.0.jsonl").open("ab") as stream:
        stream.write(newer + b'\n{"kind":"verd')
    assert merge(sources[:1], project.results) == 3
    assert "2.8.0.jsonl" in capsys.readouterr().err
    assert newer in (project.results / "here" / "2.8.0.jsonl").read_bytes()


@pytest.mark.parametrize("wrong", ["missing", "repro", "asv.conf.json"])
def test_a_folder_without_results_is_refused_before_anything_is_written(project, sources, wrong):
    assert main(["merge", "first", wrong]) == 2
    assert not project.results.exists()
