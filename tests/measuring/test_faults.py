"""Workloads that misbehave, through the command: one message, no traceback, nothing left over."""

import json
import os
import signal
import subprocess
import time
from pathlib import Path

import psutil
import pytest
from fake_torch import extend_torch

LEAVES_CHILDREN = """
    import os, pathlib, subprocess, sys, time
    def setup():
        sleeper = [sys.executable, "-c", "import time; time.sleep(120)"]
        pids = [subprocess.Popen(sleeper, start_new_session=own).pid for own in (False, True)]
        pathlib.Path("pids").write_text(" ".join(map(str, [os.getpid(), os.getppid(), *pids])))
    def step():
        %s
"""


def finish(process):
    out, err = process.communicate(timeout=120)
    assert "torchleak/" not in err.replace("/logs/", "").partition("output is in")[0]
    answer = json.loads(out)
    assert answer["schema"] == 1
    return process.returncode, answer, err


def test_a_slow_follow_up_is_waited_for(measure):
    source = """
        import time
        def step(): pass
        def follow_up():
            time.sleep(0.5)
            raise MemoryError
    """
    assert measure(source).record.details["follow_up"] == "out of memory"


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.fixture
def hear_pids():
    """Through a pipe, since a file would be undone."""
    os.mkfifo("pids")
    return lambda: list(map(int, subprocess.check_output(["cat", "pids"], timeout=60).split()))


def survivors(pids):
    def running(pid):
        try:
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return [pid for pid in pids if running(pid)]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("time.sleep(600)", "hung"),
        ("[print('x' * 100) for _ in iter(int, 1) if print('still here')]", "hung"),
        ("ctypes.string_at(0)", "SIGSEGV"),
        ("os._exit(0)", "exit code 0"),
        ("sys.exit(3)", "SystemExit: 3"),
        ("input()", "EOFError"),
        ("1 / 0", "ZeroDivisionError: division by zero (workload.py, line 3)"),
        ("import not_installed_anywhere", "--with"),
        ("os.closerange(3, 1000)", "ended its own process"),
    ],
)
def test_error_keeps_its_cause(start_check, line, cause):
    source = f"import ctypes, os, sys, time\ndef step():\n    {line}"
    limit = "2" if cause == "hung" else "60"
    code, answer, _ = finish(start_check(source, "--json", "--timeout", limit))
    assert (code, answer["verdict"], answer["bytes_per_step"]) == (125, "error", None)
    assert cause in answer["reason"]


def test_gigabytes_of_output_leave_a_small_log(start_check):
    source = "import os\nblock = b'x' * 2**22\ndef step():\n    os.write(1, block)"
    code, answer, err = finish(start_check(source, "--json", "--steps", "300"))
    assert (code, answer["verdict"]) == (0, "clean")
    log = Path(err.strip().rpartition(" in ")[2])
    assert log.stat().st_size < 1.1 * 2**20
    assert "of output left out" in log.read_text()


def test_memory_cap_reports_the_leak(start_check):
    source = "kept = []\ndef step():\n    kept.append(b'x' * 20_000_000)"
    code, answer, _ = finish(start_check(source, "--json", "--memory-cap", "300MiB"))
    assert (code, answer["verdict"]) == (1, "leak")
    assert answer["bytes_per_step"] == pytest.approx(20_000_000, rel=0.01)
    assert "memory cap" in answer["reason"]


def test_memory_cap_within_one_step_is_an_error(start_check):
    source = "def step():\n    kept = []\n    while True: kept.append(b'x' * 1_000_000)"
    code, answer, _ = finish(start_check(source, "--json", "--memory-cap", "300MiB"))
    assert (code, answer["verdict"]) == (125, "error")
    assert "memory cap of 300 MiB" in answer["reason"]


def test_running_out_of_descriptors_is_the_leak(start_check):
    source = """
        import os, resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (200, 200))
        def step():
            os.open(os.devnull, os.O_RDONLY)
    """
    code, answer, _ = finish(start_check(source, "--json"))
    assert (code, answer["verdict"], answer["counter"]) == (1, "leak", "descriptors")


def test_children_do_not_outlive_the_command(start_check, hear_pids):
    process = start_check(LEAVES_CHILDREN % "pass", "--json")
    pids = hear_pids()
    assert finish(process)[0] == 0
    assert (len(pids), survivors(pids)) == (4, [])


@pytest.mark.parametrize("sent", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_nothing_outlives_an_interrupted_command(start_check, hear_pids, sent):
    process = start_check(LEAVES_CHILDREN % "time.sleep(120)")
    pids = hear_pids()
    process.send_signal(sent)
    _, err = process.communicate(timeout=60)
    if sent != signal.SIGKILL:
        assert (process.returncode, err.count("\n")) == (130, 1)
        assert "interrupted" in err
    wait_until(lambda: not survivors(pids))


def test_an_import_does_not_outlive_a_killed_command(start_check, hear_pids, fake_torch):
    extend_torch(
        fake_torch,
        "import os, time\nwith open('pids', 'w') as pipe: print(os.getpid(), file=pipe)\n"
        "time.sleep(120)",
    )
    process = start_check("def step(): pass")
    pids = hear_pids()
    assert survivors(pids)
    process.kill()
    process.communicate()
    wait_until(lambda: not survivors(pids))


def test_the_workloads_text_cannot_drive_the_terminal(start_check):
    source = "def step():\n    raise ValueError('\\x1b[2J[bold]:smile:')"
    out, err = start_check(source).communicate(timeout=60)
    assert "\x1b" not in out + err
    assert "\\x1b[2J[bold]:smile:" in out


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("import torch; torch.not_in_this_release", "this release lacks"),
        ("type('torch._C.Thing', (), {})().reset", "this release lacks"),
        ("raise AssertionError('Torch not compiled with CUDA enabled')", "--device nullcuda"),
    ],
)
def test_what_the_release_lacks_is_unsupported(start_check, line, advice):
    code, answer, _ = finish(start_check(f"def step():\n    {line}", "--json"))
    assert (code, answer["verdict"], answer["bytes_per_step"]) == (125, "unsupported", None)
    assert advice in answer["reason"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--variant", "nope"], "declares no VARIANTS"),
        (["--capacity", "14GiB"], "--device nullcuda"),
        (["--capacity", "lots"], "like 14GiB"),
        (["--budget", "nan"], "positive number"),
        (["--machine", "../up"], "cannot name a machine"),
        (["--plot", "nowhere/a.png"], "folder that exists"),
    ],
)
def test_usage_errors_exit_2(start_check, options, message):
    process = start_check("def step(): pass", *options)
    out, err = process.communicate(timeout=60)
    assert (process.returncode, out) == (2, "")
    assert message in err
    assert "Traceback" not in err
