import json
import math
from pathlib import Path

import pytest
from sweep.tiny_project import contents

from torchleak.asv_plugin.export import export_results
from torchleak.records.model import Timing

LEAKED = "registry.track_leaked_bytes_per_step"


def test_the_same_records_give_the_same_bytes(project):
    project.store("2.9.0", 100)
    resident = {"peak_resident_bytes": 107, "resident_at_import_bytes": 100}
    project.store("2.9.0", kind=Timing, seconds=[0.1, 0.2, 0.3], **resident)
    export_results(project.results)
    first = contents(project.results)
    for path in project.results.rglob("*.json"):
        path.unlink()
    export_results(project.results)
    assert contents(project.results) == first
    exported = project.exported("2.9.0")
    assert (exported["registry.time_step"][0], exported["registry.peakmem_steps"][0]) == (0.2, 7)


def test_a_skip_is_nan_and_a_failure_null_but_never_zero(project):
    project.store("2.8.0", verdict="unsupported", bytes_per_step=None)
    project.store("2.8.0", variant="idle", verdict="error", bytes_per_step=None)
    export_results(project.results)
    unsupported, unmeasured, failed, _ = project.exported("2.8.0")[LEAKED]
    assert math.isnan(unsupported) and math.isnan(unmeasured) and failed is None


def test_a_comment_keeps_the_history_and_a_new_workload_starts_another(project):
    project.store("2.9.0", 100)
    scenario = Path("repro/registry.py")
    scenario.write_text(scenario.read_text() + "# a remark\n")
    export_results(project.results)
    assert project.exported("2.9.0")[LEAKED][0] == 100
    scenario.write_text(scenario.read_text().replace("register()", "register(2)"))
    export_results(project.results)
    assert project.exported("2.9.0") == {}


@pytest.mark.parametrize("content", [b'{"commit_hash": "v2', b"\xff\x00", b""])
@pytest.mark.parametrize("name", ["here/machine.json", "here/v2.9.0-wheels.json"])
def test_a_cut_file_is_named_set_aside_and_rebuilt(project, capsys, name, content):
    project.store("2.9.0", 100)
    export_results(project.results)
    sound = contents(project.results)
    (project.results / name).write_bytes(content)
    (project.results / "benchmarks.json").write_bytes(sound["benchmarks.json"][:100])
    export_results(project.results)
    assert Path(name).name in capsys.readouterr().err
    [aside] = project.results.rglob("*.damaged")
    assert aside.read_bytes() == content
    aside.unlink()
    assert contents(project.results) == sound


def test_the_users_own_files_under_results_are_left_alone(project):
    project.store("2.9.0", 100)
    theirs = project.results / "experiment"
    theirs.mkdir(parents=True)
    (theirs / "metrics.json").write_text("{}")
    (theirs / "log.jsonl").write_text('{"loss": 1}\n')
    before = contents(theirs)
    export_results(project.results)
    assert contents(theirs) == before


def test_nullcuda_is_a_device_of_its_own_without_timings(project):
    Path("repro/gpu.py").write_text('DEVICES = ["cuda"]\ndef step(): pass')
    export_results(project.results)
    listed = json.loads((project.results / "benchmarks.json").read_text())
    assert listed["gpu.track_stranded_bytes"]["params"] == [["'cuda'", "'nullcuda'"]]
    assert listed["gpu.time_step"]["params"] == [["'cuda'"]]
