"""The job is left as it is, whatever happens to it or to its watcher."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from torchleak.support.units import MIB

pytestmark = pytest.mark.usefixtures("fake_torch")

LEAKS = """
    import os, time, torch
    print(os.getpid(), flush=True)
    kept = []
    while not os.path.exists("end"):
        kept.append(bytearray(b"x" * (1 << 20)) if len(kept) < 600 else None)
        time.sleep(0.04)
    print("done")
"""
STEPS_ON_DEMAND = """
    import sys, torch
    print("ready", flush=True)
    for line in sys.stdin:
        exec(line)
    print("done")
"""


def unwatched(stdin=""):
    return subprocess.run([sys.executable, "job.py"], input=stdin, capture_output=True, text=True)


def test_streams_settings_and_exit_code_are_the_programs_own(watch):
    source = """
        import gc, os, resource, signal, sys, torch
        gc.collect(), gc.disable()
        ring = [None]; ring[0] = ring; del ring
        collections = gc.get_stats()
        for line in sys.stdin:
            print(line.upper(), end="")
        ours = ("PYTHONPATH", "TORCHLEAK_PROBE", "PYTEST_CURRENT_TEST", "COLUMNS", "LINES")
        print(sorted(item for item in os.environ.items() if item[0] not in ours))
        print(gc.get_stats() == collections, gc.get_threshold(), gc.get_freeze_count())
        print([signal.getsignal(n) for n in signal.valid_signals()], signal.pthread_sigmask(0, []))
        print(resource.getrlimit(resource.RLIMIT_NOFILE), sys.path, sys.argv, file=sys.stderr)
        sys.exit(7)
    """
    done = watch.run(source, stdin="a line\n" * 50)
    plain = unwatched("a line\n" * 50)
    assert (done.returncode, done.stdout, done.stderr) == (7, plain.stdout, plain.stderr)
    report = watch.report
    assert (report["verdict"], report["step_source"], report["exit_status"]) == ("clean", "loop", 7)
    assert [(p["role"], p["rank"]) for p in report["processes"]] == [("main", None)]
    assert sorted(os.listdir()) == ["job.py", "r.json", "site-packages"]


def test_a_traceback_has_none_of_our_frames(watch):
    source = """
        import torch
        def items():
            yield from range(9)
            raise KeyError("first")
        try:
            for item in items():
                pass
        except KeyError:
            raise ValueError("second")
    """
    done = watch.run(source)
    said = [line for line in done.stderr.splitlines() if line.strip(" ^~")]
    assert done.returncode == 1
    assert said == [line for line in unwatched().stderr.splitlines() if line.strip(" ^~")]


def test_each_signal_arrives_once_whether_sent_to_the_group_or_to_us(watch):
    process = watch.start("""
        import os, signal, sys, time, torch
        for number in (signal.SIGINT, signal.SIGUSR1):
            signal.signal(number, lambda number, frame: os.write(1, b"%d\\n" % number))
        print("ready", flush=True)
        while True:
            time.sleep(0.01)
    """)
    assert process.stdout.readline() == "ready\n"
    for send, number in [
        (os.killpg, signal.SIGINT),
        (os.kill, signal.SIGUSR1),
        (os.kill, signal.SIGINT),
    ]:
        send(process.pid, number)
        assert process.stdout.readline() == f"{number}\n"
    process.terminate()
    assert process.communicate(timeout=120)[0] == ""
    assert process.returncode == -signal.SIGTERM


def test_report_and_page_outlive_a_kill_and_hold_no_secret(watch):
    secret = "hf_" + "a1B2" * 9
    command = (sys.executable, "job.py", "--token", secret)
    process = watch.start(LEAKS, "--budget", "1", "--html", "r.html", command=command)
    pid = int(process.stdout.readline())
    warning = process.stderr.readline()
    assert f"leak in main process (pid {pid})" in warning and "is full in about" in warning
    assert watch.report["running"] and watch.report["seconds_left"] > 0
    os.kill(pid, signal.SIGKILL)
    assert process.wait(timeout=120) == -signal.SIGKILL
    report, page = watch.report, Path("r.html").read_text()
    assert (report["verdict"], report["running"]) == ("leak", False)
    assert report["bytes_per_step"] == pytest.approx(MIB, rel=0.1)
    assert len(report["curve"]) > 5 and "<polyline" in page and "SIGKILL" in page
    assert secret not in page + str(report)


@pytest.mark.parametrize("blow", [signal.SIGKILL, signal.SIGSTOP])
def test_the_job_outlives_its_watcher(watch, blow, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    process = watch.start(STEPS_ON_DEMAND)
    assert process.stdout.readline() == "ready\n"
    process.send_signal(blow)
    # It posts more than any queue holds. A new process finds nobody either.
    process.stdin.write(
        "pass\n" * 20 + "import signal, subprocess; signal.signal(signal.SIGPIPE, signal.SIG_DFL)\n"
        "post = sys.excepthook.func.__self__._post; [post() for _ in range(5000)]\n"
        + "pass\n" * 200
        + "subprocess.run([sys.executable, '-c', 'import torch'], check=True)\n"
    )
    process.stdin.close()
    assert process.stdout.readline() == "done\n"
    process.send_signal(signal.SIGCONT)
    assert process.stderr.read() == ""
    if blow == signal.SIGSTOP:
        assert process.wait(timeout=120) == 0 and not watch.report["running"]


def test_a_broken_probe_says_so_once(watch):
    breakage = "sys.modules['torchleak.probe.watch.gauge'].Gauge.read = None\n"
    done = watch.run(STEPS_ON_DEMAND, stdin=breakage + "pass\n" * 50)
    assert (done.returncode, done.stdout) == (0, "ready\ndone\n")
    assert done.stderr.count("\n") == 1 and "the probe failed" in done.stderr


def test_a_signal_handler_may_raise_inside_the_probe(watch):
    lines = (
        "import signal; signal.signal(signal.SIGALRM, lambda *_: 1 / 0)\n"
        "gauge = sys.modules['torchleak.probe.watch.gauge'].Gauge; "
        "gauge.read = lambda _: signal.raise_signal(signal.SIGALRM)\n"
    )
    done = watch.run(STEPS_ON_DEMAND, stdin=lines + "pass\n" * 50)
    assert done.returncode == 1 and "ZeroDivisionError" in done.stderr


def test_an_unwritable_report_is_said_once(watch):
    os.mkdir("out")
    process = watch.start(LEAKS, "--html", "out/r.html")
    watch.wait_for(lambda report: os.path.exists("out/r.html"))
    shutil.move("out", "moved")
    assert "cannot write out/r.html" in process.stderr.readline()
    Path("end").touch()
    out, err = process.communicate(timeout=120)
    assert (process.returncode, out.split()[-1]) == (0, "done") and "cannot write" not in err


def test_a_leaking_worker_is_named_and_its_parent_is_not(watch):
    source = """
        import multiprocessing, os, time, torch
        def work(size):
            kept = []
            while not os.path.exists("end"):
                kept.append(bytearray(size if len(kept) < 600 else 0))
                time.sleep(0.04)
        if __name__ == "__main__":
            multiprocessing.get_context("fork").Process(target=work, args=(1 << 20,)).start()
            work(0)
    """
    process = watch.start(source, "--budget", "1.5")
    assert "leak in worker process" in process.stderr.readline()
    Path("end").touch()
    assert process.wait(timeout=120) == 0
    verdicts = {p["role"]: p["verdict"] == "leak" for p in watch.report["processes"]}
    assert verdicts == {"main": False, "worker": True}


@pytest.mark.parametrize("option", [("--step", "parts:serve"), ("--loop", "parts.py:5")])
def test_a_named_step(watch, option):
    Path("parts.py").write_text(
        "kept = []\ndef serve():\n    kept.append(bytearray(50_000))\n"
        "def main():\n    for _ in range(100):\n        serve()\n"
    )
    done = watch.run("import torch, parts\nparts.main()", *option)
    assert done.returncode == 0 and done.stderr.count("\n") == 1
    assert watch.report["bytes_per_step"] == pytest.approx(50_000, rel=0.05)


@pytest.mark.parametrize(
    ("source", "command", "options", "code", "cause"),
    [
        ("", ("no-such-command",), (), 2, "was not found"),
        ("", (), (), 2, "give the command after --"),
        ("", ("true",), ("--report", "job.py"), 2, "as .json"),
        ("", ("sh", "-c", "exit 3"), (), 3, "started no Python"),
        ("for i in range(99): pass", None, (), 0, "never imported torch"),
        ("import torch", None, (), 0, "no step was found"),
        ("import torch, json", None, ("--step", "json:nothing"), 0, "json has no nothing"),
    ],
)
def test_bad_input_gets_one_message(watch, source, command, options, code, cause):
    done = watch.run(source, *options, **({} if command is None else {"command": command}))
    assert (done.returncode, done.stdout) == (code, "")
    assert done.stderr.count("\n") == 1 and cause in done.stderr
