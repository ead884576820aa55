import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from torchleak.cli.main import main
from torchleak.records.model import TIMING_METHOD, Timing
from torchleak.support.paths import cache_dir

CHECK = "check registry --torch 2.8.0"


def call(command, **streams):
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **streams}
    return subprocess.run([sys.executable, "-m", "torchleak", *command.split()], **streams)


@pytest.fixture
def closed_pipe():
    reading, writing = os.pipe()
    os.close(reading)
    yield writing
    os.close(writing)


@pytest.mark.parametrize(
    ("command", "status"), [("list", 141), ("list --json", 141), (CHECK, 141), ("--help", 0)]
)
def test_a_closed_pipe_is_quiet_and_no_leak(project, closed_pipe, command, status):
    done = call(command, stdout=closed_pipe)
    assert (done.returncode, done.stderr) == (status, b"")


def test_the_answer_comes_when_nobody_reads_the_progress(project, closed_pipe):
    done = call("bisect registry --torch 2.8.0 --json", stderr=closed_pipe)
    assert (done.returncode, json.loads(done.stdout)["tested"]) == (0, {"2.8.0": "clean"})


@pytest.mark.parametrize("closed", [(1, 2), (0, 3)], ids=["stdout", "all"])
def test_closed_streams_leave_the_verdict_to_the_exit_code(project, closed):
    done = call(f"{CHECK} --json", preexec_fn=lambda: os.closerange(*closed))
    assert (done.returncode, done.stderr) == (0, b"")
    assert [record.verdict for record in project.entries()] == ["clean"]


@pytest.mark.skipif(sys.platform != "linux", reason="macOS allows only UTF-8 in names")
def test_a_latin_1_name_and_argument(project, capsys):
    name = os.fsdecode(b"caf\xe9.py")
    Path(name).write_text(
        "import os, sys\ndef step():\n    assert os.fsencode(sys.argv[1]) == b'caf\\xe9.py'\n"
    )
    for command in ("check --plot", "explain --html", "bisect --markdown", "bisect"):
        assert main([*command.split(), "--torch=2.8.0", name, "--", name]) == 0
        out, err = capsys.readouterr()
        assert "caf\\udce9" in out and "clean" in out
    assert "(stored)" in err


@pytest.mark.skipif(sys.platform != "linux", reason="macOS allows only UTF-8 in names")
def test_latin_1_folders(project):
    folder = os.fsdecode(b"caf\xe9")
    run = "run --torch 2.8.0 --device cpu --scenario registry --verdicts-only"
    assert main([*run.split(), f"--results={folder}/results", f"--html={folder}/html"]) == 0
    assert Path(folder, "html/index.html").is_file()
    assert main(["merge", folder]) == 0 and len(project.entries()) == 2


@pytest.mark.long
def test_a_timing_without_times_is_taken_again(project, capsys):
    identity = {"scenario": "import_torch", "variant": None, "workload": "import"}
    project.store("2.8.0", kind=Timing, method=TIMING_METHOD, peak_resident_bytes=-5, **identity)
    assert main(["run", "--torch=2.8.0", "--scenario=import_torch", "--no-publish"]) == 0
    said = capsys.readouterr().out
    assert ("s ±" in said, "-5" in said.partition("Results:")[0]) == (True, False)


def test_a_terminal_that_cannot_show_a_name_gets_it_spelled(project, monkeypatch):
    Path("\u6f0f.py").write_text("def step(): pass")
    monkeypatch.setenv("PYTHONIOENCODING", "latin-1")
    done = call("check \u6f0f.py --torch 2.8.0")
    assert done.returncode == 0 and b"\\u6f0f" in done.stdout


def test_a_verdict_that_cannot_be_stored_is_given_with_a_warning(project, capsys):
    project.results.touch()
    (cache_dir() / "records").touch()
    assert main(["check", "registry", "--torch", "2.9.0", "--json"]) == 1
    out, err = capsys.readouterr()
    assert json.loads(out)["verdict"] == "leak" and "could not be stored" in err


@pytest.mark.parametrize("figure", [-5, 10**400, 1e308])
def test_a_record_with_an_absurd_figure_is_named_and_skipped(project, capsys, figure):
    project.store("2.8.0")
    project.store("2.9.0", 100, counter="heap")
    project.store("2.9.0", kind=Timing, seconds=[0.1])
    path = project.results / "here/2.9.0.jsonl"
    record, timing = map(json.loads, path.read_text().splitlines())
    absurd = [{**record, name: figure} for name in ("bytes_per_step", "stranded_bytes", "steps")]
    absurd += [{**record, "growth": {"heap": figure}}, {**timing, "seconds": [figure]}]
    path.write_text("".join(f"{json.dumps(line)}\n" for line in [record, *absurd]))
    for command, status in [("list --torch 2.9.0", 0), ("compare 2.8.0 2.9.0", 1), ("publish", 0)]:
        assert main(command.split()) == status
        assert "skipped 5" in capsys.readouterr().err
