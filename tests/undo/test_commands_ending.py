"""`--keep-writes` ends a program no worse than Ctrl-C does, and nothing outlives any run."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from undo.conftest import wait_until

TIDY = """
import atexit, signal, subprocess, threading
from parts import *
def mark(name): open(name + os.environ.get("RANK", ""), "w").write("whole")
is_leaving = threading.Event()
def save():
    is_leaving.wait(); time.sleep(0.2); mark("thread")
threading.Thread(target=save).start()
atexit.register(mark, "atexit")
asked = []
if "handles" in sys.argv: signal.signal(signal.SIGINT, lambda *_: asked.append(mark("handler")))
try:
    with open("with" + os.environ.get("RANK", ""), "w") as log:
        log.write("whole")
        for step in range(10**9):
            train()
            if step == 30:
                mark("started")
                if "fills" in sys.argv: ballast = b"x" * (300 << 20)
            if step > 30 and ("fills" in sys.argv or "slow" in sys.argv): time.sleep(0.01)
            if asked: break
finally:
    time.sleep(0.2); mark("finally"); is_leaving.set()
"""
MARKS = ["with", "finally", "thread", "atexit"]
KEEP = ("check", "--torch=2.8.0", "--keep-writes")
FOR_EVER = ("--min-steps=1000000", "--timeout=600")
long = pytest.mark.long
needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/shm and seccomp")


def assert_finished(trainer, marks):
    assert {name: trainer.read(name) for name in marks} == dict.fromkeys(marks, "whole")
    assert trainer.processes() == []


@pytest.mark.parametrize("handler", ["", pytest.param("handles", marks=long)])
@pytest.mark.parametrize("moment", ["verdict", "cap", "Ctrl-C"])
def test_a_program_gets_to_finish(trainer, moment, handler):
    trainer.plant({"train.py": TIDY})
    if moment == "verdict":
        answer = trainer.json(*KEEP, "--steps=100", "train.py", "--", handler)
        assert (answer["verdict"], answer["undone"]) == ("clean", [])
    elif moment == "cap":
        words = *KEEP, *FOR_EVER, "--memory-cap=200MiB", "train.py", "--", "fills", handler
        assert "memory cap" in trainer.json(*words, status=125)["reason"]
    else:
        process = trainer.start(*KEEP, *FOR_EVER, "train.py", "--", "slow", handler)
        trainer.wait_for("started", process)
        os.killpg(process.pid, signal.SIGINT)
        trainer.finish(process, 130)
    assert_finished(trainer, MARKS + ["handler"] * bool(handler))


def test_a_scenario_gets_to_finish(trainer):
    source = """
        import atexit, threading, time
        def mark(name): open(name, "w").write("whole")
        def save(): threading.main_thread().join(); mark("thread")
        def setup(): atexit.register(mark, "atexit"); threading.Thread(target=save).start()
        def step(): pass
    """
    trainer.plant({"case.py": source})
    assert trainer.json(*KEEP, "--steps=100", "case.py")["verdict"] == "clean"
    assert_finished(trainer, ["atexit", "thread"])


def test_a_helper_in_a_session_of_its_own_is_interrupted_and_not_waited_out(trainer):
    helper = """
        import time
        try:
            print(flush=True); time.sleep(600)
        finally: open("helper", "w").write("whole")
    """
    source = """
        from subprocess import PIPE, Popen
        from parts import *
        Popen([sys.executable, "helper.py"], stdout=PIPE, start_new_session=True).stdout.readline()
        while True: train()
    """
    trainer.plant({"helper.py": helper, "train.py": source})
    trainer.call(*KEEP, "--steps=100", "train.py")
    assert_finished(trainer, ["helper"])


@long
def test_a_save_in_many_small_files_is_waited_for(trainer):
    source = """
        from parts import *
        try:
            while True: train()
        finally:
            for shard in range(70):
                with open(f"shard-{shard}", "wb") as file: file.write(bytes(200_000))
                time.sleep(0.5)
            open("index", "w").write("whole")
    """
    trainer.plant({"train.py": source})
    trainer.call(*KEEP, "--steps=100", "train.py")
    assert_finished(trainer, ["index"])


SHARES = """
import multiprocessing, signal
from multiprocessing.shared_memory import SharedMemory
from parts import *
segment, lock = SharedMemory(create=True, size=4096), multiprocessing.get_context("spawn").Lock()
names = segment.name, "sem." + lock._semlock.name[1:]
assert set(names) <= set(os.listdir("/dev/shm"))
if "deaf" in sys.argv: signal.signal(signal.SIGINT, signal.SIG_IGN)
with open("../names", "w") as pipe: print(*names, file=pipe)
while True: train()
"""


def in_shared_memory(names):
    return [name for name in names if Path("/dev/shm", name).exists()]


@needs_linux
@pytest.mark.parametrize(
    "way",
    [
        "undone",
        "kept",
        "kept and deaf, Ctrl-C twice",
        pytest.param("kept and deaf", marks=long),
        pytest.param("undone without the kernel", marks=long),
    ],
)
def test_multiprocessing_leaves_no_shared_memory(trainer, way):
    trainer.plant({"train.py": SHARES})
    if "without" in way:
        trainer.lose_the_kernels_help()
    os.mkfifo(pipe := trainer.folder.with_name("names"))
    options = FOR_EVER if "twice" in way else ["--steps=100", "--tolerate=1MiB"]
    words = *KEEP[: 3 if "kept" in way else 2], *options, "train.py", "--", *way.split()
    process = trainer.start(*(word.rstrip(",") for word in words))
    names = subprocess.check_output(["cat", pipe], timeout=60, text=True).split()
    if "twice" in way:
        process.send_signal(signal.SIGINT)
        assert any("Ctrl-C again" in line for line in process.stderr)
        process.send_signal(signal.SIGINT)
    trainer.finish(process, 130 if "twice" in way else 0)
    assert (in_shared_memory(names), trainer.processes()) == ([], [])


LOADS = """
import atexit, os, sys, time, torch
torch.multiprocessing.set_sharing_strategy("file_system")
rank = os.environ["RANK"]
def mark(name): open(name + rank, "w").write("whole")
atexit.register(mark, "atexit")
torch.distributed.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), 0.01)
try:
    for step, batch in enumerate(torch.utils.data.DataLoader(torch.ones(10**6, 8), num_workers=1)):
        optimizer.zero_grad(); model(batch).sum().backward(); optimizer.step()
        if step == 5: mark("started")
finally:
    time.sleep(0.5); mark("finally")
"""


@long
@needs_linux
@pytest.mark.real_torch
@pytest.mark.parametrize("way", ["undone", "kept", "kept, Ctrl-C"])
def test_ranks_with_loaders_finish_and_leave_no_shared_memory(real_trainer, real_release, way):
    trainer = real_trainer
    trainer.plant({"train.py": LOADS})
    before = trainer.files()
    options = [f"--torch={real_release}", "--timeout=120", "--tolerate=1MiB"]
    options += ["--keep-writes"] * ("kept" in way)
    options += FOR_EVER if "Ctrl-C" in way else ["--steps=100", "--budget=2"]
    launcher = "python -m torch.distributed.run --standalone --nproc-per-node=2 train.py"
    process = trainer.start("check", *options, "--", *launcher.split())
    trainer.wait_for("started0", process)
    trainer.wait_for("started1", process)
    prefixes = tuple(f"torch_{each.pid}_" for each in trainer.processes())

    def segments():
        return [name for name in os.listdir("/dev/shm") if name.startswith(prefixes)]

    wait_until(segments)
    if "Ctrl-C" in way:
        process.send_signal(signal.SIGINT)
    trainer.finish(process, 130 if "Ctrl-C" in way else 0)
    assert (segments(), trainer.processes()) == ([], [])
    if way == "undone":
        assert trainer.files() == before
    else:
        assert_finished(trainer, ["finally0", "finally1", "atexit0", "atexit1"])


# As with Slurm, a daemon starts the tasks, and `srun` only waits for them.
DAEMON = """
import json, socket, subprocess, sys
listener = socket.socket(socket.AF_UNIX); listener.bind("slurmd"); listener.listen()
print(flush=True)
while True:
    line = listener.accept()[0]
    command, folder, variables = json.loads(line.makefile().readline())
    tasks = [subprocess.Popen(command, cwd=folder, env={**variables, "RANK": n}) for n in "01"]
    status = max(abs(task.wait()) for task in tasks)
    try: line.send(bytes([status]))
    except OSError: pass
"""
SRUN = """
import json, os, socket, sys
os.chdir(".."); line = socket.socket(socket.AF_UNIX); line.connect("slurmd"); os.chdir("project")
line.sendall(json.dumps([sys.argv[1:], os.getcwd(), dict(os.environ)]).encode() + b"\\n")
sys.exit(line.recv(1)[0])
"""


@pytest.fixture
def srun(trainer):
    trainer.plant({"../srun.py": SRUN, "train.py": TIDY, "with0": "earlier"})
    command = [sys.executable, "-c", DAEMON]
    with subprocess.Popen(command, cwd=trainer.folder.parent, stdout=subprocess.PIPE) as daemon:
        daemon.stdout.readline()
        yield "--", "python", "-I", "../srun.py", "python", "train.py"
        daemon.kill()


@needs_linux
def test_the_tasks_of_srun_are_ended_and_undone(trainer, srun):
    before = trainer.files()
    answer = trainer.json(*KEEP[:2], "--steps=100", *srun)
    assert [process["rank"] for process in answer["processes"]] == [0, 1]
    assert (trainer.files(), trainer.processes()) == (before, [])
    assert "under this launcher, only what Python" in trainer.said


@long
@needs_linux
def test_the_tasks_of_srun_get_to_finish(trainer, srun):
    trainer.call(*KEEP, "--steps=100", *srun)
    assert_finished(trainer, [name + rank for name in MARKS for rank in "01"])


@long
@needs_linux
def test_the_tasks_of_srun_are_held_to_the_cap(trainer, srun):
    answer = trainer.json(*KEEP[:2], *FOR_EVER, "--memory-cap=200MiB", *srun, "fills", status=125)
    assert "memory cap" in answer["reason"] and trainer.processes() == []


@long
@needs_linux
@pytest.mark.parametrize("sent", [signal.SIGINT, signal.SIGKILL])
def test_the_tasks_of_srun_do_not_outlive_torchleak(trainer, srun, sent):
    before = trainer.files()
    process = trainer.start(*KEEP[:2], *FOR_EVER, *srun, "slow")
    trainer.wait_for("started0", process)
    trainer.wait_for("started1", process)
    process.send_signal(sent)
    process.communicate()
    wait_until(lambda: not trainer.processes())
    assert trainer.files() == before


@long
@needs_linux
def test_what_the_tasks_of_srun_read_is_unknown_so_nothing_is_reused(trainer, srun):
    for _ in range(2):
        answer = trainer.json("bisect", "--torch=2.8.0", "--steps=100", *srun)
        assert (answer["tested"], answer["reused"]) == ({"2.8.0": "clean"}, [])
