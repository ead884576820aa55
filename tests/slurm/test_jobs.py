"""`run --executor slurm` on a real Slurm, with the fake torch."""

import json
import re
import signal
from pathlib import Path

import psutil
import pytest
from slurm.one_node import CORES, slurm
from sweep.tiny_project import BRIEFLY, contents, has_ended, job_folders, wait_until

from torchleak.records.model import Timing
from torchleak.support.paths import cache_dir

SLURM = ("--executor", "slurm")
VERDICTS = ("--device", "cpu", "--verdicts-only", "--scenario", "registry")
# The job takes `registry`'s two verdicts, and then stays in `moody` while the file `wait` is there.
HELD = (*SLURM, "--torch", "2.8.0", *VERDICTS, "--scenario", "moody")


def start(project, *arguments):
    return project.start("torchleak", "run", "--no-publish", "--json", BRIEFLY, *arguments)


def start_held(project, *arguments):
    Path("wait").touch()
    process = start(project, *HELD, *arguments)
    wait_until(lambda: Path("pid").exists() and len(project.entries()) >= 2)
    return process


def finish(process, status=0):
    out, err = process.communicate(timeout=300)
    assert process.returncode == status and "Traceback" not in err, out + err
    return {**json.loads(out or "{}"), "stderr": err}


def assert_each_was_measured_once(project):
    names = sorted((record.scenario, record.verdict) for record in project.entries())
    assert names == [("moody", "clean"), ("registry", "clean"), ("registry", "clean")]
    assert not job_folders()


def test_the_cluster_listens_on_loopback_alone(daemons):
    sockets = [each for daemon in daemons for each in psutil.Process(daemon.pid).net_connections()]
    assert {s.laddr.ip for s in sockets if s.status == psutil.CONN_LISTEN} == {"127.0.0.1"}


def test_a_sweep_takes_a_job_for_each_release_and_none_when_repeated(project, cluster):
    before = contents(project.folder)
    arguments = (*SLURM, "--torch", "2.8.0,2.9.0", "--scenario", "registry", "--device", "cpu")
    answer = project.run(*arguments)
    assert len(cluster.jobs()) == len(cluster.jobs("completed")) == 2
    assert (answer["machine"], answer["measured"], answer["reused"]) == ("here", 8, 0)
    leaks = [(r.torch, r.variant) for r in project.entries() if r.verdict == "leak"]
    assert leaks == [("2.9.0", "registered")] and len(project.entries(Timing)) == 4
    scales = {(t["variant"], t["anchor"], t["anchor_seconds"]) for t in answer["timings"]}
    assert len(scales) == 2 and "[2.9.0 4/4]" in answer["stderr"]
    assert "registry.time_step" in project.exported("2.9.0")
    added = contents(project.folder).keys() - before.keys()
    assert all(name.startswith("results/") or "__pycache__" in name for name in added)
    assert not job_folders()

    again = project.run(*arguments)
    assert (again["measured"], again["reused"], len(cluster.jobs())) == (0, 8, 2)
    assert again["verdicts"] == answer["verdicts"]
    assert project.run(*arguments, "--again", "--shard", "2/2")["measured"] == 4
    assert len(cluster.jobs()) == 3


def test_settings_reach_slurm_whatever_the_profile_exports(project, cluster, monkeypatch):
    monkeypatch.setenv("SBATCH_PARTITION", "closed")
    monkeypatch.setenv("SBATCH_JOB_NAME", "mine")
    monkeypatch.setenv("SBATCH_OUTPUT", str(project.folder / "mine.out"))
    monkeypatch.setenv("SBATCH_EXPORT", "NONE")
    comment = 'it\'s "$(touch x)" #1'
    settings = [
        "partition=spare",
        "time=02:00:00",
        "gpus=1",
        "cpus_per_task=2",
        "mem=1G",
        "account=lab",
    ]
    flags = [f"--slurm={each}" for each in (*settings, f"comment={comment}")]
    project.run(*SLURM, "--torch", "2.8.0", *VERDICTS, *flags)
    [job] = cluster.jobs()
    shown = slurm("squeue", "-h", "--states=all", "-j", job, "-o", "%P %l %C %m %a %k")
    assert shown == f"spare 2:00:00 2 1G lab {comment}"
    assert "TresPerJob=gres:gpu:1" in slurm("scontrol", "show", "job", job).replace("/", ":")
    assert not (project.folder / "mine.out").exists()


def test_a_cache_with_an_awkward_name_serves(project, monkeypatch):
    moved = cache_dir().rename(cache_dir().with_name("Jo's cache #1"))
    monkeypatch.setenv("TORCHLEAK_CACHE", str(moved))
    assert project.run(*SLURM, "--torch", "2.8.0", *VERDICTS)["measured"] == 2


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (["partition=nowhere"], "invalid partition specified: nowhere"),
        (["constraint=quantum"], "Invalid feature"),
        (["gpus=9"], "--gpus=9"),
        # Slurm gives the first reason at submission, and the second from its scheduler's next pass.
        (["partition=short", "time=60"], "PartitionConfig|PartitionTimeLimit"),
    ],
)
def test_what_slurm_will_not_run_gives_one_message(project, cluster, settings, cause):
    flags = [f"--slurm={each}" for each in settings]
    err = finish(start(project, *SLURM, "--torch", "2.8.0,2.9.0", *flags), status=2)["stderr"]
    assert len(re.findall(cause, err)) == err.count("torchleak:") == 1
    assert not cluster.live() and not job_folders() and not project.results.exists()


def test_a_release_that_cannot_be_installed_is_as_in_a_local_run(project, cluster):
    answer = project.run(*SLURM, "--torch", "2.7.1,2.8.0", *VERDICTS)
    assert list(answer["not_installed"]) == ["2.7.1"] and len(cluster.jobs()) == 2
    assert project.run(*SLURM, "--torch", "2.7.1", *VERDICTS, status=125)["measured"] == 0


@pytest.mark.parametrize("how", [["--full", "--signal=KILL"], []], ids=["killed", "cancelled"])
def test_a_job_that_dies_is_submitted_again_for_what_is_left(project, cluster, how):
    process = start_held(project, "--again")
    slurm("scancel", *how, *cluster.jobs())
    wait_until(lambda: len(cluster.jobs()) == 2)
    Path("wait").unlink()
    answer = finish(process)
    assert (answer["measured"], answer["reused"]) == (3, 0)
    assert "Submitting it again" in answer["stderr"] and "[2.8.0 3/3]" in answer["stderr"]
    assert_each_was_measured_once(project)


@pytest.mark.parametrize(("partition", "jobs"), [("main", 1), ("spare", 2)], ids=["requeue", "end"])
def test_a_preempted_job_goes_on(project, cluster, partition, jobs):
    process = start_held(project, f"--slurm=partition={partition}")
    whole_node = "--partition=urgent", f"--cpus-per-task={CORES}", "--output=/dev/null"
    slurm("sbatch", "--wait", *whole_node, "--wrap=rm wait")
    assert finish(process)["measured"] == 3
    ours = [job for job in cluster.jobs() if "urgent" not in slurm("scontrol", "show", "job", job)]
    assert len(ours) == jobs
    first = slurm("scontrol", "show", "job", ours[0])
    assert ("Restarts=1" if jobs == 1 else "JobState=PREEMPTED") in first
    assert_each_was_measured_once(project)


def test_a_job_that_keeps_failing_is_given_up_with_its_log(project, cluster, monkeypatch):
    # bash reads BASH_ENV before a job's script.
    Path("fault.sh").write_text("[[ $SLURM_JOB_NAME != *-2.9.0-* ]] || { echo no luck; exit 3; }")
    monkeypatch.setenv("BASH_ENV", str(Path("fault.sh").absolute()))
    answer = project.run(*SLURM, "--torch", "2.8.0,2.9.0", *VERDICTS, status=125)
    assert len(cluster.jobs("failed")) == 3 and list(answer["not_finished"]) == ["2.9.0"]
    [log] = (cache_dir() / "logs").glob("slurm-*")
    assert answer["stderr"].count("torchleak:") == 1
    assert f"{log}, and ends:\n  no luck" in answer["stderr"]
    assert {record.torch for record in project.entries()} == {"2.8.0"} and not job_folders()


def test_ctrl_c_cancels_our_jobs_alone_and_the_command_resumes(project, cluster, monkeypatch):
    monkeypatch.setenv("SCANCEL_STATE", "PENDING")
    process = start_held(project)
    monkeypatch.delenv("SCANCEL_STATE")
    probe = psutil.Process(int(Path("pid").read_text()))
    elsewhere = start(project, *HELD, "--slurm=partition=closed", "--results=other")
    wait_until(lambda: cluster.jobs("pending"))
    waiting = cluster.jobs("pending")
    process.send_signal(signal.SIGINT)
    assert "run it again to resume" in finish(process, status=130)["stderr"]
    assert cluster.live() == waiting
    wait_until(lambda: has_ended(probe))
    elsewhere.terminate()
    finish(elsewhere, status=130)
    assert not cluster.live() and not job_folders()
    Path("wait").unlink()
    answer = project.run(*HELD)
    assert (answer["reused"], answer["measured"]) == (2, 1)
    assert_each_was_measured_once(project)


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGHUP])
def test_the_jobs_of_a_lost_command_are_taken_up_again(project, cluster, how):
    arguments = "--torch=2.8.0,2.9.0", "--slurm=exclusive"
    lost = start_held(project, *arguments)
    wait_until(lambda: cluster.jobs("pending"))
    lost.send_signal(how)
    finish(lost, status=-how)
    process = start(project, *HELD, *arguments, "--slurm=time=30")
    wait_until(lambda: ": running" in process.stderr.readline())
    Path("wait").unlink()
    assert finish(process)["measured"] == 6
    assert len(cluster.jobs()) == 2 and len(project.entries()) == 6 and not job_folders()


@pytest.mark.parametrize("more", [(), ("--device", "mps")], ids=["same", "another"])
def test_what_jobs_measured_with_nobody_watching_is_not_lost(project, cluster, more):
    lost = start_held(project)
    lost.kill()
    finish(lost, status=-signal.SIGKILL)
    Path("wait").unlink()
    wait_until(lambda: not cluster.live())
    project.run(*HELD, *more)
    assert len(cluster.jobs()) == (2 if more else 1)
    assert_each_was_measured_once(project)


def test_the_same_command_twice_at_once_submits_one_job(project, cluster):
    first = start_held(project)
    second = start(project, *HELD)
    assert "running elsewhere" in second.stderr.readline()
    Path("wait").unlink()
    assert (finish(first)["measured"], finish(second)["reused"]) == (3, 3)
    assert len(cluster.jobs()) == 1


def test_a_job_keeps_to_its_cores_and_learns_of_its_gpu(project):
    Path("wait").touch()
    process = start(project, *HELD, "--slurm=gres=gpu:1")
    wait_until(Path("pid").exists)
    ancestors = psutil.Process(int(Path("pid").read_text())).parents()
    [job] = [each for each in ancestors if "submitit.core._submit" in each.cmdline()]
    assert len(job.children()) == 1 and job.environ()["SLURM_CPUS_ON_NODE"] == "1"
    assert job.environ()["SLURM_JOB_GPUS"] == "0"
    Path("wait").unlink()
    finish(process)
