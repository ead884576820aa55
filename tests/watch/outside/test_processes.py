"""Real processes with no probe in them, by their id and as commands."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from torchleak.cli.main import main
from torchleak.measuring.process_tree import host_room
from torchleak.support.units import MIB
from torchleak.trace.model import Room
from torchleak.watch.outside.sampler import resident_bytes

LEAKS = ("1024", "1000")


@pytest.fixture
def start():
    started = []

    def start(*command):
        started.append(process := subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
        process.stdout.readline()
        return process

    yield start
    Path("end").touch()
    for process in started:
        with process:
            process.kill()


def watch_pid(watch, pid, *options):
    return watch.start("", "--pid", str(pid), *options, command=())


def test_a_leaking_process_is_left_alone_and_judged_at_ctrl_c(watch, start, grows, capsys):
    target = start(grows, *LEAKS)
    options = "--budget", "1", "--html", "r.html", "--save-trace", "t.json"
    watcher = watch_pid(watch, target.pid, *options)
    assert f"watching grows (pid {target.pid})" in watcher.stderr.readline()
    warning = watcher.stderr.readline()
    assert f"leak in main process (pid {target.pid})" in warning and "is full in about" in warning
    os.killpg(watcher.pid, signal.SIGINT)
    answer, _ = watcher.communicate(timeout=120)
    assert watcher.returncode == 1 and "step" not in warning + answer
    assert "/second of host memory" in answer and "an hour" in answer and "is full in" in answer

    report = watch.report
    assert (report["step_source"], report["running"], report["exit_status"]) == ("time", True, None)
    assert 0 < report["bytes_per_second"] < 75 * MIB and report["seconds_left"] > 0
    assert "<polyline" in Path("r.html").read_text()
    assert main(["replay", "t.json", "--json"]) == 1
    assert json.loads(capsys.readouterr().out) == report
    Path("end").touch()
    assert (target.communicate(timeout=120)[0], target.returncode) == ("", 0)


def test_it_ends_with_a_process_that_nobody_reaps(watch, start, grows):
    target = start(grows, "1024", "10")
    watcher = watch_pid(watch, target.pid)
    watch.wait_for(lambda report: report["verdict"] in ("clean", "bounded"))
    Path("end").touch()
    answer, said = watcher.communicate(timeout=120)
    assert psutil.Process(target.pid).status() == psutil.STATUS_ZOMBIE
    assert watcher.returncode == 0 and "warning" not in said and "step" not in answer
    assert (watch.report["running"], watch.report["exit_status"]) == (False, None)


def test_too_short_a_look_is_inconclusive(start, capsys, monkeypatch):
    target = start("sh", "-c", "echo; exec sleep 600")
    monkeypatch.setattr("torchleak.verdict.thresholds.SHORTEST_LIFE", 600)
    monkeypatch.setattr("torchleak.cli.watch_process.notify", lambda greeting: target.kill())
    assert main(["watch", "--pid", str(target.pid)]) == 125
    assert "the process ended too soon" in capsys.readouterr().out
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_a_command_under_a_shell_keeps_its_exit_code_and_is_named(watch, grows):
    command = "sh", "-c", f"{grows} {' '.join(LEAKS)}; exit 7"
    watcher = watch.start("", "--budget", "1", command=command)
    pid = int(watcher.stdout.readline())
    assert f"leak in worker process (pid {pid})" in watcher.stderr.readline()
    Path("end").touch()
    assert watcher.wait(timeout=120) == 7
    verdicts = {p["pid"] == pid: p["verdict"] for p in watch.report["processes"]}
    assert (watch.report["verdict"], verdicts) == ("leak", {False: "clean", True: "leak"})


def test_reading_a_mapped_file_is_no_growth(watch, grows):
    with open("data", "wb") as data:
        data.truncate(400 * MIB)
    watcher = watch.start("", "--budget", "1", command=(grows, "1024", "400", "data"))
    watch.wait_for(lambda report: report["steps"] >= 2)
    assert psutil.Process(int(watcher.stdout.readline())).memory_info().rss > 20 * MIB
    Path("end").touch()
    assert watcher.communicate(timeout=120)[1] == "" and watch.report["verdict"] == "clean"


@pytest.mark.usefixtures("fake_torch")
def test_once_torch_is_imported_only_the_probes_count(watch, grows):
    command = "sh", "-c", f"{grows} 0 0; {sys.executable} job.py; true"
    watcher = watch.start("import torch\nfor _ in range(50): pass", command=command)
    watch.wait_for(lambda report: report["step_source"] == "time")
    Path("end").touch()
    assert watcher.communicate(timeout=120)[1] == ""
    assert [(p["role"], p["step_source"]) for p in watch.report["processes"]] == [("main", "loop")]


def test_the_client_of_a_daemon_is_not_called_clean(watch):
    client = shutil.copy(shutil.which("sleep"), "./docker")
    done = watch.run("", command=(client, "2.5"))
    assert watch.report["verdict"] == "error" and "started no Python" in done.stderr


@pytest.mark.long
def test_a_helper_that_grew_and_ended_is_not_the_jobs_leak(watch, grows):
    watcher = watch.start("", command=("sh", "-c", f"{grows} {' '.join(LEAKS)}; read line"))
    watch.wait_for(lambda report: len(report["processes"]) == 2)
    Path("end").touch()
    watch.wait_for(lambda report: len(report["processes"]) == 1)
    assert watcher.communicate("\n", timeout=120)[1] == "" and watch.report["verdict"] == "clean"


@pytest.mark.long
def test_children_that_pile_up(watch):
    command = "sh", "-c", "for n in $(seq 200); do sleep 600 & sleep 0.1; done; wait"
    watcher = watch.start("", "--budget", "3", command=command)
    assert "the number of its processes grew by" in watcher.stderr.readline()


@pytest.mark.long
def test_a_python_that_never_imports_torch_is_followed_too(watch):
    source = """
        import time
        kept = []
        while len(kept) < 1000:
            kept.append(b"x" * (1 << 20))
            time.sleep(0.04)
    """
    assert "resident memory grew by" in watch.start(source, "--budget", "2").stderr.readline()


def test_an_id_that_is_used_again_is_another_process(monkeypatch):
    process = psutil.Process()
    assert resident_bytes(process) > MIB
    monkeypatch.setattr(process, "_ident", (process.pid, 1.0))  # it began at another time
    assert resident_bytes(process) == 0


def test_the_room_is_that_of_the_targets_cgroup(tmp_path):
    files = {"proc/self/cgroup": "0::/ours", "proc/7/cgroup": "0::/theirs"}
    for group, limit in (("ours", 100), ("theirs", 900)):
        figures = {"max": limit, "current": 50, "stat": "anon 50"}
        files |= {f"sys/fs/cgroup/{group}/memory.{name}": text for name, text in figures.items()}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert host_room(tmp_path, pid=7) == Room(850, "cgroup")


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--pid", "4194304"], "there is no process 4194304"),
        (["--pid", "OWN", "--", "true"], "not both"),
        (["--pid", "OWN", "--device", "nullcuda"], "--device is for a command"),
        (["--pid", "OWN", "--loop", "3"], "--loop is for a command"),
    ],
)
def test_bad_input_gets_one_message(words, cause, capsys):
    assert main(["watch", *(word.replace("OWN", str(os.getpid())) for word in words)]) == 2
    said = capsys.readouterr()
    assert (said.out, said.err.count("\n")) == ("", 1) and cause in said.err


@pytest.mark.parametrize("command", ["watch", "explain"])
@pytest.mark.parametrize("text", ["-4", "0", "9" * 30])
def test_what_is_no_process_id_is_refused(command, text, capsys):
    with pytest.raises(SystemExit, match="2"):
        main([command, "--pid", text])
    assert f"--pid: '{text}' is not a whole number from 1" in capsys.readouterr().err


def test_a_process_that_has_ended_or_cannot_be_read(start, capsys, monkeypatch):
    ended = start("echo")
    while psutil.Process(ended.pid).status() != psutil.STATUS_ZOMBIE:
        time.sleep(0.01)
    assert main(["watch", "--pid", str(ended.pid)]) == 2
    assert "has already ended" in capsys.readouterr().err
    monkeypatch.setattr("torchleak.cli.watch_process.resident_bytes", lambda process: 0)
    assert main(["watch", "--pid", str(os.getpid())]) == 2
    assert "cannot be read" in capsys.readouterr().err
