import json
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from urllib.request import ProxyHandler, build_opener

import psutil
import pytest
from asv.runner import BENCHMARK_RUN_SCRIPT
from sweep.tiny_project import contents, install

from torchleak.asv_plugin.discovery import probed_benchmarks
from torchleak.asv_plugin.suite import benchmarks
from torchleak.records.model import Entry, Record, Timing
from torchleak.releases.table import all_releases, newest, version_key
from torchleak.support.paths import shipped_dir

LEAKED = "registry.track_leaked_bytes_per_step"


def test_discovery_finds_what_the_export_lists(project):
    Path("repro/odd-name.py").write_text("def step(): pass")
    command = [BENCHMARK_RUN_SCRIPT, "discover", project.folder / "benchmarks", "found.json"]
    subprocess.run([sys.executable, *command], check=True)
    found = {each["name"]: each for each in json.loads(Path("found.json").read_text())}
    assert len(found) == len(benchmarks())
    for benchmark in benchmarks():
        described, listed = benchmark.describe(), found[benchmark.name]
        assert described.pop("code").split()[-1] in listed["code"]
        assert described.items() <= listed.items()


def test_each_method_returns_the_figure_that_is_exported_under_its_name():
    identity = dict.fromkeys(Entry.__struct_fields__[:9], "")
    figures = {"peak_host_bytes": 2, "peak_device_bytes": 3, "stranded_bytes": 4}
    time = {"seconds": [5], "interval": (4, 6), "anchor_seconds": 5}
    peaks = {"peak_resident_bytes": 16, "resident_at_import_bytes": 9, "peak_work_bytes": 8}
    entries = {
        Record: Record(**identity, verdict="leak", bytes_per_step=1, **figures),
        Timing: Timing(**identity, **time, **peaks),
    }
    probe = SimpleNamespace(verdict=lambda _: entries[Record], timing=lambda _: entries[Timing])
    probed = probed_benchmarks(str(shipped_dir() / "benchmarks"))
    assert len(probed) == len(benchmarks())
    for benchmark in benchmarks():
        method, request = probed[benchmark.name].func, benchmark.requests()[0]
        arguments = (request.variant, request.device) if benchmark.axes else ()
        method.__self__.probe = probe
        method.__self__.setup(*arguments)
        assert method.__self__.request.key(None) == request.key(None)
        assert method(*arguments) == benchmark.value(entries[benchmark.figure.kind])
    assert type(probed["copy_cast.time_step"].func.__self__).__name__ == "CopyCast"


def test_commands_that_only_read_write_nothing(project):
    project.store("2.8.0")
    project.store("2.9.0", 100)
    with (project.results / "here/2.9.0.jsonl").open("a") as records:
        records.write("{")
    Path("benchmarks/mine.py").write_text("import torch\ndef track_one(): return 1")
    before = contents(project.folder)
    for command in ("check", "show", "show 2.9.0", "compare 2.8.0 2.9.0", "update"):
        project.call("asv", *command.split())
    assert contents(project.folder) == before


@pytest.mark.parametrize(
    ("theirs", "command"),
    [
        ("html/index.html", "publish"),
        ("html/index.html", "preview"),
        ("html/asv/notes.txt", "publish"),
        ("pages/notes.txt", "publish --html-dir pages"),
        ("results/benchmarks.json", "run 2.8.0"),
        ("results/experiment/metrics.json", "continuous 2.8.0 2.9.0"),
    ],
)
def test_somebody_elses_folder_is_refused_and_left_as_it_is(project, theirs, command):
    Path(theirs).parent.mkdir(parents=True)
    Path(theirs).write_text("{}")
    before = contents(project.folder)
    out, _ = project.call("asv", *command.split(), status=1)
    assert str(project.folder / Path(theirs).parts[0]) in out
    assert contents(project.folder) == before


def test_check_installs_nothing(project):
    assert "No problems found" in project.call("asv", "check")[0]


def test_a_bare_run_measures_the_newest_release_once_and_leaves_torchleaks_records(project):
    install(newest())
    project.store(newest(), 1)
    project.call("asv", "run", "--quick")
    assert len(project.entries()) == 1 + 3 and len(project.entries(Timing)) == 4
    assert project.exported(newest())[LEAKED][0] == pytest.approx(100_000, rel=0.05)
    assert project.run("--torch", "latest", "--device", "cpu")["measured"] == 0


def test_a_dry_run_adds_nothing_to_the_history(project):
    project.call("asv", "run", "2.8.0", "--bench", LEAKED, "--dry-run")
    python = install("2.9.0").python
    out, _ = project.call("asv", "run", "-b", LEAKED, "-E", f"existing:{python}", "--dry-run")
    assert re.search(r"registered +100k", out)
    assert project.entries() == []


def test_a_release_that_cannot_be_installed_fails_but_hides_nothing(project):
    project.store("2.7.1", 100)
    project.call("asv", "run", "2.7.1,2.8.0", "--bench", LEAKED, status=2)
    assert [project.exported(release)[LEAKED][0] for release in ("2.7.1", "2.8.0")] == [100, 0]


def test_continuous_reports_a_new_leak(project):
    Path("repro/gpu.py").write_text('DEVICES = ["mps"]\ndef step(): pass')
    out, _ = project.call("asv", "continuous", "v2.8.0", "2.9.0", "-b", "track_leaked", status=1)
    [changed] = [line for line in out.splitlines() if line.startswith("| +")]
    assert f"{LEAKED}('registered', 'cpu')" in changed
    assert "Before [v2.8.0]" in out and "After [v2.9.0]" in out


def test_compare_prefers_this_machine_and_show_names_releases(project):
    for machine, leaked in (("here", 111), ("committed", 222)):
        project.store("2.8.0", machine=machine)
        project.store("2.9.0", leaked, machine=machine)
    out, _ = project.call("asv", "compare", "2.8.0", "v2.9.0")
    assert "111" in out and "222" not in out
    out, _ = project.call("asv", "show", "2.9.0", "--machine", "committed")
    assert "2.9.0" in out and "222" in out


def test_the_regressions_page_names_the_release_where_a_leak_began(project):
    for release in (known.version for known in all_releases()):
        project.store(release, 96 + len(release) if version_key(release) >= (2, 9) else 0)
    foreign = project.results / "theirs"
    foreign.mkdir()
    (foreign / "machine.json").write_text('{"machine": "theirs", "version": 1}')
    (foreign / "abcdef12-conda.json").write_text("[]")
    project.call("asv", "publish")
    index, found = (
        json.loads(Path(f"html/asv/{n}.json").read_text()) for n in ("index", "regressions")
    )
    [(name, *_, [(before, revision, _, _)])] = found["regressions"]
    assert name.startswith(LEAKED) and before is None
    assert index["revision_to_hash"][str(revision)] == "v2.9.0"


@pytest.mark.parametrize(("stranded", "listed"), [(2_000_000, 0), (400_000_000, 1)])
def test_a_part_used_segment_is_no_regression(project, stranded, listed):
    for release in (known.version for known in all_releases()):
        later = version_key(release) >= (2, 9)
        project.store(release, device="mps", stranded_bytes=stranded if later else 500_000)
    project.call("asv", "publish")
    assert len(json.loads(Path("html/asv/regressions.json").read_text())["regressions"]) == listed


def test_preview_needs_no_earlier_step_and_listens_on_loopback_only(project, monkeypatch):
    project.store("2.8.0")
    monkeypatch.setenv("PYTHONUNBUFFERED", "1")
    with project.start("asv", "preview") as process:
        try:
            address = next(line.split()[-1] for line in process.stdout if "Serving at" in line)
            with build_opener(ProxyHandler({})).open(f"{address}index.json") as response:
                assert json.load(response)["project"] == "torch"
            sockets = psutil.Process(process.pid).net_connections()
            assert {connection.laddr.ip for connection in sockets} == {"127.0.0.1"}
        finally:
            process.kill()


def test_progress_shows_once_in_asvs_log_as_plain_text(project):
    project.store("2.8.0", machine="odd\x1b[31m")
    with next(project.results.glob("*/2.8.0.jsonl")).open("a") as records:
        records.write("{")
    out, err = project.call("asv", "publish")
    assert out.count("odd\\x1b[31m/2.8.0.jsonl") == 1 and "\x1b" not in out and err == ""
