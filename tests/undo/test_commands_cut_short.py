"""The files come back however the run ends, and where the kernel does not help."""

import os
import signal
import subprocess
import sys

import pytest
from probe.test_macos import libsystem
from undo.conftest import snapshot, wait_until

__all__ = ["libsystem"]

DAMAGES = """
import ctypes, shutil, signal, subprocess
from parts import *
for _ in range(30): train()
shutil.rmtree("runs"); os.rename("notes", "moved")
file = open("last.pt", "wb", buffering=0)
file.write(b"half")
open("damaged", "w").close()
"""
GOES_ON = "\nwhile True: file.write(b'.'); time.sleep(0.01)"
FILES = {"last.pt": "trained", "notes": "mine", "runs/1/best.pt": "best"}
CHECK = ("check", "--torch=2.8.0", "--timeout=600", "--min-steps=100000", "train.py")
long = pytest.mark.long
with_and_without_the_kernel = pytest.mark.parametrize(
    "has_kernel", [True, pytest.param(False, marks=long)]
)


def prepare(trainer, ending, has_kernel=True):
    trainer.plant({"train.py": DAMAGES + ending, **FILES})
    if not has_kernel:
        trainer.lose_the_kernels_help()
    return trainer.files()


@with_and_without_the_kernel
@pytest.mark.parametrize(
    ("ending", "cause"),
    [("ctypes.string_at(0)", "SIGSEGV"), ("x = b'x' * (400 << 20); time.sleep(600)", "memory cap")],
)
def test_after_a_crash_and_at_the_cap(trainer, ending, cause, has_kernel):
    before = prepare(trainer, ending, has_kernel)
    answer = trainer.json(*CHECK, "--memory-cap=200MiB", status=125)
    assert cause in answer["reason"] and trainer.files() == before
    assert ("only what Python" in trainer.said) == (not has_kernel or sys.platform != "linux")


@with_and_without_the_kernel
@pytest.mark.parametrize(("sent", "times"), [("SIGINT", 1), ("SIGINT", 2), ("SIGTERM", 1)])
def test_after_ctrl_c_and_sigterm(trainer, sent, times, has_kernel):
    deaf = "signal.signal(signal.SIGINT, signal.SIG_IGN)" * (times - 1)
    before = prepare(trainer, f"{deaf}\nopen('ready', 'w').close(){GOES_ON}", has_kernel)
    process = trainer.start(*CHECK)
    trainer.wait_for("ready", process)
    os.killpg(process.pid, signal.Signals[sent])
    if times == 2:
        assert any(line.startswith(("Letting", "Undone")) for line in process.stderr)
        os.killpg(process.pid, signal.SIGINT)
    process.communicate(timeout=120)
    assert process.returncode in (130, -signal.SIGINT)
    assert (trainer.files(), trainer.processes()) == (before, [])


@long
def test_under_a_hail_of_ctrl_c(trainer):
    before = prepare(trainer, GOES_ON)
    process = trainer.start(*CHECK)
    trainer.wait_for("damaged", process)
    wait_until(lambda: process.send_signal(signal.SIGINT) or process.poll() is not None)
    wait_until(lambda: not trainer.processes())
    assert trainer.files() == before


@with_and_without_the_kernel
@pytest.mark.parametrize("victims", ["torchleak", pytest.param("group", marks=long), "everything"])
def test_after_kill_9(trainer, victims, has_kernel):
    before = prepare(trainer, GOES_ON, has_kernel)
    process = trainer.start(*CHECK)
    trainer.wait_for("damaged", process)
    if victims == "everything":
        trainer.kill_everything()
    else:
        (os.killpg if victims == "group" else os.kill)(process.pid, signal.SIGKILL)
    process.communicate()
    wait_until(lambda: not trainer.processes())
    assert (trainer.files() == before) == (victims != "everything")
    trainer.call("envs")
    assert trainer.files() == before and "cut short is now undone" in trainer.said


@long
@pytest.mark.real_torch
@pytest.mark.parametrize("sent", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_watch_on_nullcuda_that_is_cut_short(real_trainer, real_release, sent):
    trainer = real_trainer
    prepare(trainer, GOES_ON)
    trainer.plant({"parts.py": "import os, time, torch\ndef train(): torch.ones(1).cuda()"})
    before = trainer.files()
    options = "--device=nullcuda", f"--torch={real_release}"
    process = trainer.start("watch", *options, "--", "python", "train.py")
    trainer.wait_for("damaged", process)
    process.send_signal(sent)
    process.communicate(timeout=120)
    if sent == signal.SIGKILL:
        trainer.call("envs")
    assert (process.returncode, trainer.files()) == (-sent, before)


@long
@pytest.mark.parametrize("holds", ["the project", "the cache too", "the temporary folder too"])
def test_on_a_disk_that_the_program_fills(trainer, namespace, holds):
    holder, disk = namespace("--mount"), trainer.folder.with_name("disk")
    inside = ["nsenter", "--target", holder, "--mount"]
    disk.mkdir()
    subprocess.run([*inside, "mount", "-t", "tmpfs", "-o", "size=8m", "none", disk], check=True)
    prepare(trainer, "while True: file.write(bytes(1 << 16))")
    subprocess.run([*inside, "cp", "-a", trainer.folder, disk], check=True)
    if holds != "the project":
        trainer.environment["TORCHLEAK_CACHE"] = str(disk / "cache")
    if holds == "the temporary folder too":
        trainer.environment["TMPDIR"] = str(disk)
    trainer.command = [*inside, "env", "-C", disk / "project", *trainer.command]
    before = snapshot(project := f"/proc/{holder}/root{disk}/project")
    answer = trainer.json("check", "--python", trainer.python, "train.py", status=125)
    assert "No space left" in answer["reason"] and snapshot(project) == before


@long
@pytest.mark.real_torch
@pytest.mark.parametrize("system", ["old Linux", "macOS"])
def test_the_probe_reports_the_usual_writers(real_trainer, real_release, request, system):
    source = """
        import os, shutil, sqlite3, torch, safetensors.torch
        model = torch.nn.Linear(4, 1)
        for step in range(10**9):
            model(torch.ones(4)).backward()
            if step == 5:
                torch.save(model.state_dict(), "last.pt")
                torch.jit.save(torch.jit.script(model), "scripted.pt")
                safetensors.torch.save_file(model.state_dict(), "model.safetensors")
                shutil.rmtree("runs"); open("notes", "a").write("more")
                with sqlite3.connect("runs.db") as runs: runs.execute("create table runs(began)")
    """
    trainer, names = real_trainer, ["scripted.pt", "model.safetensors"]
    trainer.plant({"train.py": source, "runs.db": "", **FILES, **dict.fromkeys(names, "trained")})
    if system == "macOS":
        trainer.environment["LD_PRELOAD"] = request.getfixturevalue("libsystem")
    trainer.lose_the_kernels_help()
    before = trainer.files()
    options = f"--torch={real_release}", "--with=safetensors", "--with=packaging", "--steps=200"
    answer = trainer.json("check", *options, "--tolerate=1MiB", "train.py")
    assert trainer.files() == before and "only what Python" in trainer.said
    assert {*names, *FILES, "runs.db"} <= set(trainer.undone(answer))
