"""What `run --executor slurm` does without a cluster. tests/slurm has a real one."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from sweep.tiny_project import BRIEFLY, install, job_folders

from torchleak.cli.main import main
from torchleak.history.entries import comparable
from torchleak.records import hardware
from torchleak.records.hardware import read_description
from torchleak.records.model import Timing
from torchleak.support.progress import log
from torchleak.sweep import parallel, plan
from torchleak.sweep.slurm import queue
from torchleak.sweep.slurm.node import JobReport
from torchleak.sweep.slurm.settings import as_flags, parse_setting
from torchleak.targets.catalogue import catalogued

SLURM = ("run", "--executor", "slurm", "--no-publish", BRIEFLY)
TIMINGS = ("--scenario", "moody", "--timings-only")
VERDICTS = ("--scenario", "moody", "--verdicts-only")
NEWER = '''
"""Needs what 2.9.0 lacks."""
import torch
DEVICES = ["cpu"]
def setup():
    if torch.__version__ == "2.9.0": raise NotImplementedError("needs another torch")
def step(_): pass
'''


@pytest.fixture(autouse=True)
def _keeps_signal_handlers():
    numbers = signal.SIGTERM, signal.SIGUSR2, signal.SIGHUP
    handlers = [(number, signal.getsignal(number)) for number in numbers]
    yield
    for number, handler in handlers:
        signal.signal(number, handler)


class SimulatedCluster:
    """A job runs in this process as it is submitted, on the CPU that `cpus` gives its release."""

    def __init__(self):
        self.cpus, self.submitted, self.on_node = {}, [], lambda patch: None

    def submit(self, name, folder, settings, work):
        self.submitted.append(work.release)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("asv.util.get_cpu_info", lambda: self.cpus.get(work.release, "Node"))
            patch.setattr(hardware, "_arm_cores", str)
            patch.setattr(log, "handlers", log.handlers)
            self.on_node(patch)
            work()


@pytest.fixture
def cluster(project, monkeypatch):
    cluster = SimulatedCluster()
    monkeypatch.setattr(queue, "require_cluster", lambda: None)
    monkeypatch.setattr(queue, "listing", dict)
    monkeypatch.setattr(queue, "submit", cluster.submit)
    monkeypatch.setattr("torchleak.sweep.slurm.controller._FIRST_PAUSE", 0)
    return cluster


def run(capsys, *arguments, status=0):
    assert main([*SLURM, "--json", *arguments]) == status
    out, err = capsys.readouterr()
    assert not job_folders()
    return {**json.loads(out or "{}"), "stderr": err}


@pytest.mark.parametrize(
    ("typed", "flag"),
    [
        ("time=90", "--time=90"),
        ("time=1-02:00:00", "--time=1-02:00:00"),
        ("gpus=a100:2", "--gpus=a100:2"),
        ("gres=gpu:a100:1", "--gres=gpu:a100:1"),
        ("cpus_per_task=4", "--cpus-per-task=4"),
        ("mem=16gb", "--mem=16gb"),
        ("constraint=intel&(ib|opa)", "--constraint=intel&(ib|opa)"),
        ("comment=a=b", "--comment=a=b"),
        ("exclusive", "--exclusive"),
        ("exclusive=user", "--exclusive=user"),
    ],
)
def test_settings_are_written_as_for_sbatch(typed, flag):
    assert as_flags(dict([parse_setting(typed)])) == [flag]


@pytest.mark.parametrize(
    ("typed", "said"),
    [
        ("partiton=gpu", "did you mean partition?"),
        ("array=1-9", "the keys are account"),
        ("partition", "after partition= write"),
        ("partition=a\n#SBATCH --wrap=x", "on one line"),
        ("time=2h", "HOURS:MINUTES:SECONDS"),
        ("gpus=many", "a100:1"),
        ("mem=lots", "16G"),
        ("cpus-per-task=0", "from 1"),
    ],
)
def test_a_bad_setting_gives_one_message(capsys, typed, said):
    assert main([*SLURM, "--slurm", typed]) == 2
    [message] = capsys.readouterr().err.splitlines()
    assert said in message


def test_settings_are_refused_for_a_local_run(project, capsys):
    assert main(["run", "--slurm", "gpus=1"]) == 2
    assert "--executor slurm" in capsys.readouterr().err and not project.results.exists()


@pytest.mark.parametrize(
    ("has_commands", "has_extra", "said"),
    [
        (False, True, "no sbatch on PATH"),
        (True, False, "pip install '.[slurm]'"),
        (True, True, "no Slurm cluster answers (controller is down)"),
    ],
)
def test_what_is_lacking_gives_one_message(
    project, capsys, monkeypatch, tmp_path, has_commands, has_extra, said
):
    for name in ("sbatch", "squeue", "scancel", "srun") if has_commands else ():
        (tmp_path / name).write_text("#!/bin/sh\necho controller is down >&2; exit 1")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setitem(sys.modules, "submitit", json if has_extra else None)
    [message] = run(capsys, status=125)["stderr"].splitlines()
    assert said in message and "--executor local" in message and not project.results.exists()


def test_a_local_run_needs_no_submitit(project):
    code = "import sys; sys.modules['submitit'] = None; import torchleak.cli.main as m; m.main()"
    command = [sys.executable, "-c", code, "run", "--torch=2.8.0", "--no-publish", *VERDICTS]
    subprocess.run(command, check=True, capture_output=True)
    assert len(project.entries()) == 1


def test_unlike_nodes_share_no_series_and_no_scale(project, cluster, capsys):
    cluster.cpus = {"2.8.0": "Old", "2.9.0": "New"}
    answer = run(capsys, "--torch=2.8.0,2.9.0", *TIMINGS)
    first, second = answer["machines"].values()
    assert first == "here" and second.startswith("here-") and "unlike" in answer["stderr"]
    for name, release in ((first, "2.8.0"), (second, "2.9.0")):
        assert [timing.torch for timing in project.entries(Timing, name)] == [release]
        assert read_description(project.results / name)["cpu"] == cluster.cpus[release]

    cluster.cpus["2.8.0"] = "New"
    answer = run(capsys, "--torch=2.8.0", *TIMINGS, "--slurm=constraint=new")
    assert (answer["machine"], answer["measured"]) == (second, 1)
    assert len({timing.anchor_seconds for timing in project.entries(Timing, second)}) == 1
    assert len(project.entries(Timing, first)) == 1


def test_the_default_name_stays_the_login_nodes(project, cluster, capsys, monkeypatch):
    monkeypatch.delenv("TORCHLEAK_MACHINE")
    node = run(capsys, "--torch=2.8.0", *VERDICTS)["machine"]
    local = run(capsys, "--torch=2.8.0", *VERDICTS, "--executor=local")
    assert node.startswith(f"{local['machine']}-") and local["measured"] == 1
    assert read_description(project.results / node)["cpu"] == "Node"
    assert run(capsys, "--torch=2.8.0", *VERDICTS)["reused"] == 1
    assert cluster.submitted == ["2.8.0"]


def test_nodes_differ_by_their_gpus_and_not_by_a_little_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(hardware, "_NVIDIA_GPUS", tmp_path)
    plain = hardware.this_hardware()
    (tmp_path / "0000:01:00.0").mkdir()
    (tmp_path / "0000:01:00.0/information").write_text("Model: \t\t Tesla T4\nIRQ:   \t\t 11\n")
    assert hardware.this_hardware() == {**plain, "gpu": "Tesla T4"}
    assert hardware.kind_of(hardware.this_hardware()) != hardware.kind_of(plain)
    assert hardware.kind_of({**plain, "ram": "1"}) == hardware.kind_of(plain)


def test_arm_nodes_differ_by_their_cores_although_they_name_no_model(tmp_path, monkeypatch):
    monkeypatch.setattr(hardware, "_CPU_INFO", info := tmp_path / "cpuinfo")
    core = "BogoMIPS\t: 50.00\nCPU implementer\t: 0x41\nCPU variant\t: 0x1\nCPU part\t: {}\n\n"
    nodes = []
    for parts in (["0xd0c"] * 2, ["0xd40"] * 2, ["0xd0c", "0xd40"]):
        info.write_text("".join(map(core.format, parts)))
        nodes.append(hardware.this_hardware())
    assert nodes[0]["cpu"] == "Arm implementer 0x41 part 0xd0c"
    assert len(set(map(hardware.kind_of, nodes))) == 3


@pytest.mark.parametrize(("gpus", "devices"), [("0", {"cpu", "cuda"}), ("", {"cpu"})])
def test_the_node_says_which_devices_are_there(cluster, capsys, gpus, devices):
    def give_a_driver(patch):
        patch.setenv("SLURM_JOB_GPUS", gpus)
        patch.setattr(plan, "why_absent", lambda d, _: None if d in ("cpu", "cuda") else "absent")

    Path("repro/anywhere.py").write_text('"""Idle."""\nDEVICES = ["cpu", "cuda"]\ndef step(): pass')
    cluster.on_node = give_a_driver
    answer = run(capsys, "--torch=2.8.0", "--scenario=anywhere", "--verdicts-only")
    assert {record["device"] for record in answer["verdicts"]} == devices


def test_jobs_that_could_not_use_the_anchor_end_on_one_scale(project, cluster, capsys):
    Path("repro/newer.py").write_text(NEWER)
    install("2.10.0")
    run(capsys, "--torch=2.8.0,2.9.0,2.10.0", "--scenario=newer", "--timings-only")
    standing = comparable(project.entries(Timing), {"newer": catalogued("newer")})
    assert {timing.torch for timing in standing if timing.time} == {"2.8.0", "2.10.0"}
    assert len(cluster.submitted) == 4


def test_a_folder_that_the_nodes_lack_is_named(cluster, capsys, monkeypatch):
    monkeypatch.setattr(queue, "submit", lambda *job: cluster.submitted.append(job))
    answer = run(capsys, "--torch=2.8.0", status=125)
    assert "Set TORCHLEAK_CACHE" in answer["stderr"] and len(cluster.submitted) == 3


def test_a_job_that_slurm_holds_for_failing_counts_as_failed(cluster, capsys, monkeypatch):
    held = {}

    def submit(name, *_):
        cluster.submitted.append(name)
        held[name] = queue.QueuedJob("7", "PENDING", "launch failed requeued held")

    monkeypatch.setattr(queue, "submit", submit)
    monkeypatch.setattr(queue, "listing", held.copy)
    monkeypatch.setattr(queue, "cancel", lambda jobs: held.clear())
    assert list(run(capsys, "--torch=2.8.0", status=125)["not_finished"]) == ["2.8.0"]
    assert len(cluster.submitted) == 3


def test_a_job_that_can_never_start_ends_the_sweep(cluster, capsys, monkeypatch):
    queued, waiting = {}, queue.QueuedJob("7", "PENDING", "QOSMinGRES")
    monkeypatch.setattr(queue, "submit", lambda name, *_: queued.update({name: waiting}))
    monkeypatch.setattr(queue, "listing", queued.copy)
    monkeypatch.setattr(queue, "cancel", lambda jobs: queued.clear())
    assert "(QOSMinGRES)" in run(capsys, "--torch=2.8.0", status=2)["stderr"]
    assert not queued


def test_jobs_beyond_a_limit_wait_their_turn(project, cluster, capsys, monkeypatch):
    in_queue = []

    def submit(name, folder, settings, work):
        if in_queue and JobReport.read(in_queue.pop()).outcome:
            raise queue.JobRefused("QOSMaxSubmitJobPerUserLimit", settings)
        in_queue.append(folder)
        cluster.submit(name, folder, settings, work)

    monkeypatch.setattr(queue, "submit", submit)
    answer = run(capsys, "--torch=2.8.0,2.9.0", *VERDICTS)
    assert answer["measured"] == 2 and "The rest wait" in answer["stderr"]


def test_the_default_jobs_keep_to_the_cores_that_slurm_gave(monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: range(64), raising=False)
    monkeypatch.setattr(parallel, "default_memory_cap", lambda: 1 << 40)
    monkeypatch.setenv("SLURM_CPUS_ON_NODE", "3")
    assert parallel.default_jobs() == 3
