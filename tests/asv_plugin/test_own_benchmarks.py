"""Ordinary asv benchmarks that a user drops into benchmarks/."""

import json
import re
import shutil
from pathlib import Path

import pytest
from sweep.tiny_project import contents, install

MINOR = "mine.track_minor"
MINOR_SOURCE = """
import torch
def track_minor(): return int(torch.__version__.split(".")[1])
"""
EVERY_KIND = f"""{MINOR_SOURCE}
def timeraw_import(): return "import torch"
def track_renamed(): return 5
track_renamed.benchmark_name = "other.track_name"

class Sizes:
    params = [1000, 2000, torch.Tensor]
    param_names = ["size"]
    repeat, number, warmup_time = 2, 1, 0
    def setup_cache(self): return torch.__version__
    def setup(self, version, size):
        assert version == torch.__version__
        if size is torch.Tensor:
            raise NotImplementedError
    def time_empty(self, version, size): torch.empty(size)
    def peakmem_empty(self, version, size): torch.empty(size)
    def mem_empty(self, version, size): return bytearray(size)
    def track_size(self, version, size): return size
"""


def write(source, name="mine"):
    Path(f"benchmarks/{name}.py").write_text(source)


def graph(name, machine="here"):
    """Release -> value, as published."""
    releases = json.loads(Path("html/asv/index.json").read_text())["revision_to_hash"]
    [path] = Path("html/asv/graphs").glob(f"**/machine-{machine}/{name}.json")
    return {releases[str(revision)]: value for revision, value in json.loads(path.read_text())}


def test_every_kind_runs_in_each_release_and_is_published(project):
    write(EVERY_KIND)
    project.call("asv", "run", "2.8.0,2.9.0", "--quick", "--bench", "mine|other")
    project.call("asv", "publish")
    assert graph(MINOR) == {"v2.8.0": 8, "v2.9.0": 9}
    assert graph("other.track_name") == {"v2.8.0": 5, "v2.9.0": 5}
    assert graph("mine.Sizes.track_size")["v2.8.0"] == [1000, 2000, None]
    assert graph("mine.timeraw_import")["v2.9.0"] > 0
    for kind in ("time", "peakmem", "mem"):
        small, large, skipped = graph(f"mine.Sizes.{kind}_empty")["v2.9.0"]
        assert small > 0 and large > 0 and skipped is None
    [labels] = json.loads(Path("html/asv/index.json").read_text())["benchmarks"][
        "mine.Sizes.track_size"
    ]["params"]
    assert labels[2] == "\u2039class 'torch.Tensor'\u203a"
    out, _ = project.call("asv", "show", "2.8.0", "--bench", "track_size")
    assert re.search(r"Tensor\S* +n/a", out)


@pytest.mark.long
def test_they_are_compared_and_outlive_a_run_a_merge_and_their_file(project):
    write(f"{MINOR_SOURCE}\ndef time_nothing(): pass")
    timing = ("-a", "repeat=2", "-a", "number=1", "-a", "warmup_time=0")
    out, _ = project.call("asv", "continuous", "2.8.0", "2.9.0", "-b", "mine", *timing, status=1)
    assert re.search(rf"\| \+ .* 8 .* 9 .*{MINOR}", out)
    out, _ = project.call("asv", "show", "2.9.0", "--bench", "time_nothing", "--details")
    assert "repeat: 4" in out  # both of the interleaved rounds

    Path("benchmarks/mine.py").unlink()
    shutil.move(project.results, "shard")
    project.call("torchleak", "merge", "shard")
    project.run("--torch", "2.8.0", "--scenario", "moody", "--verdicts-only")
    merged = contents(project.results)
    project.call("torchleak", "merge", "shard")
    assert contents(project.results) == merged and not list(Path().rglob("*.damaged"))
    assert re.search(rf" 8 .* 9 .*{MINOR}", project.call("asv", "compare", "2.8.0", "2.9.0")[0])
    project.call("torchleak", "publish")
    assert graph(MINOR) == {"v2.8.0": 8, "v2.9.0": 9}
    assert list(graph("moody.track_leaked_bytes_per_step")) == ["v2.8.0"]


@pytest.mark.long
def test_what_is_kept_follows_asvs_options(project):
    write(MINOR_SOURCE)
    project.call("asv", "run", "2.8.0", "-b", MINOR, "--dry-run")
    assert not project.results.exists()
    existing = ("-E", f"existing:{install('2.9.0').python}", "--set-commit-hash", "2.9.0")
    assert re.search(r"track_minor +9", project.call("asv", "run", "-b", MINOR, *existing)[0])
    assert [path.stem for path in project.results.rglob("*.jsonl")] == ["2.9.0+local"]
    project.call("asv", "rm", "-y", "commit_hash=v2.9.0+local")
    shutil.rmtree(project.results)

    project.call("asv", "run", "2.7.1,2.8.0,2.9.0", "-b", MINOR, status=2)
    kept = contents(project.results)
    assert {path.stem for path in project.results.rglob("*.jsonl")} == {"2.8.0", "2.9.0"}
    project.call("asv", "run", "2.8.0", "-b", MINOR, "--skip-existing")
    assert contents(project.results) == kept
    project.call("asv", "rm", "-y", "commit_hash=v2.8.0")
    project.call("asv", "publish")
    assert graph(MINOR) == {"v2.9.0": 9}


def test_a_file_that_only_the_older_release_can_import_is_found_there(project):
    write(f"{MINOR_SOURCE}\nassert torch.__version__ == '2.8.0'")
    project.call("asv", "run", "2.8.0,2.9.0", "-b", MINOR, status=2)
    project.call("asv", "publish")
    assert graph(MINOR)["v2.8.0"] == 8


def test_a_broken_one_is_named_and_stops_nothing_else(project):
    write(MINOR_SOURCE)
    write("def time_x(:", "unfinished")
    write("import absent_package", "lacking")
    write("def time_step(): pass", "registry")
    write("def track_word(): return 'a'\ndef track_inf(): return float('inf')", "odd")
    out, _ = project.call("asv", "run", "2.8.0", "-e", "-b", "mine|odd|moody.track_l", status=2)
    named = ("unfinished.py", "absent_package", "registry.time_step is a scenario's")
    assert all(text in out for text in named) and out.count("must be a finite number") == 2
    assert "check failed" in project.call("asv", "check", status=1)[0]

    write("raise SystemExit", "__init__")
    with (project.results / "_own" / "here" / "2.8.0.jsonl").open("a") as kept:
        kept.write('{"benchmark": 1}\n')
    project.run("--torch", "2.8.0", "--scenario", "moody", "--verdicts-only")
    project.call("torchleak", "list")
    assert "1 unreadable line" in project.call("torchleak", "publish")[1]
    assert graph(MINOR) == {"v2.8.0": 8}


@pytest.mark.real_torch
@pytest.mark.long
def test_the_example_in_the_folders_readme_runs_on_a_real_release(real_python, project):
    write(Path("benchmarks/README.md").read_text().split("```python")[1].split("```")[0])
    out, _ = project.call("asv", "run", "-q", "-b", r"mine.*\(64", "-E", f"existing:{real_python}")
    assert re.search(r"64 +\d+M", out) and "failed" not in out
