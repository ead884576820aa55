"""Who holds the memory, in a job that goes on or has died."""

import json
import os
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from torchleak.cli.main import main
from torchleak.protocol.looks import LOOKS_FOLDER, DeniedRequest, Look, answer_file, leave
from torchleak.support.units import MIB
from torchleak.trace.steps import Identity
from torchleak.watch.looks import Looks

pytestmark = pytest.mark.usefixtures("fake_torch")

GROWS_BESIDE_A_DATASET = """
    import os, time, torch
    class Trainer:
        def __init__(self):
            self.data, self.outputs = bytes(200 << 20), []
    trainer = Trainer()
    print(os.getpid(), flush=True)
    while True:
        trainer.outputs.append(bytearray(b"x" * (1 << 20)))
        time.sleep(0.04)
"""
IDLE = """
    import gc, os, sys, threading, warnings, weakref, torch
    class Touchy(list):
        def __sizeof__(self): print("weighed")
        def __iter__(self): print("iterated")
        def __len__(self): print("counted")
    cache, touchy = {}, Touchy([bytes(1 << 20)])
    print(os.getpid(), flush=True)
    for line in sys.stdin:
        exec(line)
        print("ok", flush=True)
"""


class Job:
    def __init__(self, watch, capsys, source=IDLE):
        self.process, self._capsys = watch.start(source), capsys
        self.pid = int(self.process.stdout.readline())

    def does(self, code):
        print(code, file=self.process.stdin, flush=True)
        return "".join(iter(self.process.stdout.readline, "ok\n")).strip()

    def asked(self, *options, pid=None):
        assert main(["explain", "--pid", str(pid or self.pid), *options]) == 0
        return self._capsys.readouterr().out

    def holders(self, **options):
        found = json.loads(self.asked("--json", **options))["holders"]
        return {holder["chain"][0]: holder for holder in found}


def test_a_warning_names_what_grows_and_a_killed_job_leaves_that(watch, capsys):
    options = "--budget=1", "--html=page.html", "--save-trace=trace"
    process = watch.start(GROWS_BESIDE_A_DATASET, *options)
    pid = int(process.stdout.readline())
    assert "warning: leak" in process.stderr.readline()
    assert "Growing: trainer.outputs -> list -> bytearray (global, " in process.stderr.readline()
    os.kill(pid, signal.SIGKILL)
    process.communicate()
    holders = {holder["chain"][0]: holder for holder in watch.report["holders"]}
    assert holders["trainer"]["bytes"] == pytest.approx(200 * MIB, rel=0.01)
    assert holders["trainer"]["grown_bytes"] == 0 < holders["trainer.outputs"]["grown_bytes"]
    assert "trainer.outputs" in Path("page.html").read_text()
    main(["replay", "trace", "--json"])
    assert json.loads(capsys.readouterr().out)["holders"] == watch.report["holders"]


def test_running_out_on_the_host_leaves_the_holder_and_the_request(watch):
    source = """
        import torch
        def load():
            rows = [bytes(1 << 20) for _ in range(40)]
            raise RuntimeError("DefaultCPUAllocator: can't allocate memory: "
                               "you tried to allocate 4000000000000 bytes.")
        load()
    """
    done = watch.run(source)
    assert "A request for 3,725 GiB failed at job.py:5. Large: rows -> list" in done.stderr
    holder, failed = watch.report["holders"][0], watch.report["out_of_memory"]
    assert (holder["scope"], holder["entries"]) == ("local in load()", 40)
    assert (done.returncode, failed["requested_bytes"], failed["line"]) == (1, 4 * 10**12, 5)


@pytest.mark.parametrize("own_hook", ["pass", "threading.excepthook = lambda a: print(a.exc_type)"])
def test_so_does_running_out_on_another_thread_whose_error_is_shown_as_usual(watch, own_hook):
    source = f"""
        import threading
        {own_hook}
        import torch
        def load():
            rows = [bytes(1 << 20) for _ in range(40)]
            raise MemoryError
        threading.Thread(target=load).start()
    """
    done = watch.run(source)
    holder, failed = watch.report["holders"][0], watch.report["out_of_memory"]
    assert (holder["chain"][0], holder["scope"], failed["line"]) == ("rows", "local in load()", 7)
    plain = subprocess.run([sys.executable, "job.py"], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (plain.returncode, plain.stdout)
    assert done.stderr.partition("torchleak: ")[0] == plain.stderr


def test_an_idle_job_says_what_has_grown_since_it_was_last_asked(watch, capsys):
    job = Job(watch, capsys)
    job.does("cache.update((n, bytes(1 << 20)) for n in range(10))")
    assert job.holders()["cache"]["grown_bytes"] is None
    job.does("cache.update((n, bytes(1 << 20)) for n in range(10, 15))")
    holders = job.holders(pid=job.process.pid)  # by the id of `watch`
    assert holders["cache"]["grown_bytes"] == pytest.approx(5 * MIB, rel=0.01)
    assert (holders["cache"]["entries"], holders["touchy"]["grown_bytes"]) == (15, 0)
    assert "No holder has grown since the last look" in job.asked()


def test_a_look_calls_nothing_frees_nothing_and_keeps_nothing(watch, capsys):
    job = Job(watch, capsys)
    job.does("cache.update((n, {0: [n]}) for n in range(50_000)); gc.freeze(); gc.collect()")
    job.does("gc.set_threshold(20_000); ring = Touchy(); ring.append(ring)")
    job.does("garbage, held = weakref.ref(ring), weakref.ref(touchy); del ring")
    collector = "gc.get_threshold(), gc.get_freeze_count() > 0"
    state = f"print({collector}, threading.enumerate(), warnings.filters)"
    before = job.does(state)
    assert "touchy" in job.holders()
    assert job.does(state) == before
    assert job.does("del touchy; print(held() is None, garbage() is None)") == "True False"


def test_a_forked_worker_answers_and_so_does_its_parent(watch, capsys):
    job = Job(watch, capsys)
    forks = "child = os.fork(); own = child or bytes(9 << 20); child or threading.Event().wait()"
    child = int(job.does(f"{forks}; print(child)"))
    assert "own" in job.holders(pid=child)
    os.kill(child, signal.SIGKILL)
    assert "own" not in job.holders()


def test_secrets_in_keys_are_hidden(watch, capsys, monkeypatch):
    password, token = "correct-horse-77", "9f86d081884c7d659a2feaa0c55ad015"
    with monkeypatch.context() as only_for_the_job:
        only_for_the_job.setenv("DB_PASSWORD", password)
        job = Job(watch, capsys)
    for key in (password, token):
        job.does(f"cache[{key!r}] = [bytes(1 << 20) for _ in range(5)]")
    said = job.asked() + job.asked("--json")
    assert "cache['<masked>']" in said and "cache[<str>]" in said
    assert password not in said and token not in said


def test_a_later_look_does_not_replace_that_at_the_failure(tmp_path):
    (tmp_path / LOOKS_FOLDER).mkdir()
    failure = Look(1, Identity(), "", "cpu", {}, [], (), 5.0, 1.0, 7, DeniedRequest(9, None, None))
    looks = Looks()
    for asker, look, kept in (
        ("failure", failure, True),
        ("watch", replace(failure, failed=None, time=6.0), True),
        ("watch", replace(failure, failed=None, time=7.0, steps=8), False),
    ):
        leave(answer_file(str(tmp_path), 1, asker), look)
        assert looks.take_answers(tmp_path) and bool(looks.seen[1].look.failed) == kept


def test_a_process_that_is_not_watched_gets_what_can_be_had(capsys):
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as other:
        assert main(["explain", "--pid", str(other.pid)]) == 125
        assert f"torchleak watch --pid {other.pid}" in capsys.readouterr().err
        other.kill()
    assert main(["explain", "--pid", str(other.pid)]) == 2
    assert "there is no process" in capsys.readouterr().err
    assert main(["explain", "--pid", "1", "--at", "end"]) == 2
    assert "leave out --at" in capsys.readouterr().err


def test_only_the_owner_can_ask(watch, capsys, monkeypatch):
    job = Job(watch, capsys)
    folder = job.does("print(os.environ['TORCHLEAK_PROBE'])")
    assert os.stat(folder).st_mode & 0o077 == 0
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    assert main(["explain", "--pid", str(job.pid)]) == 125
    assert "only a job's owner can ask" in capsys.readouterr().err
