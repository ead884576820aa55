import resource
import signal
import socket
from pathlib import Path

import psutil
import pytest
from sweep.tiny_project import contents, has_ended, wait_until

RUN = ("--torch", "2.8.0", "--device", "cpu", "--verdicts-only", "--jobs", "1")
BOTH = (*RUN, "--scenario", "registry", "--scenario", "moody")


@pytest.mark.parametrize(
    ("how", "jobs"), [(signal.SIGINT, "2"), (signal.SIGTERM, "1"), (signal.SIGKILL, "1")]
)
def test_a_stopped_run_keeps_what_it_finished_leaves_no_process_and_resumes(project, how, jobs):
    Path("wait").touch()
    process = project.start("torchleak", "run", "--no-publish", *BOTH, "--jobs", jobs)
    wait_until(lambda: Path("pid").exists() and len(project.entries()) == 2)
    started = psutil.Process(process.pid).children(recursive=True)
    process.send_signal(how)
    _, err = process.communicate(timeout=60)
    if how != signal.SIGKILL:
        assert process.returncode == 130
        assert "run it again to resume" in err and "Traceback" not in err
    wait_until(lambda: all(map(has_ended, started)))
    assert [record.verdict for record in project.entries()] == ["clean", "clean"]
    Path("wait").unlink()
    answer = project.run(*BOTH)
    assert (answer["reused"], answer["measured"]) == (2, 1)


def test_a_full_disk_gives_one_message_and_the_run_resumes(project):
    project.run(*RUN, "--scenario", "registry")
    before = contents(project.results)
    room = len(before["here/2.8.0.jsonl"]) + 20

    def fill_the_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))

    command = ("torchleak", "run", "--no-publish", *BOTH)
    _, err = project.call(*command, status=125, preexec_fn=fill_the_disk)
    assert err.count("the disk is full") == 1
    assert contents(project.results) == before
    assert project.run(*BOTH)["measured"] == 1


def test_two_runs_at_once_keep_both_sets_of_results(project):
    processes = [
        project.start("torchleak", "run", "--no-publish", *RUN, "--scenario", "registry"),
        project.start("asv", "run", "2.8.0", "--bench", "moody.track"),
    ]
    for process in processes:
        output = process.communicate(timeout=300)
        assert process.returncode == 0, output
    assert len(project.entries()) == 3
    assert {name.partition(".")[0] for name in project.exported("2.8.0")} == {"registry", "moody"}


def test_a_failure_keeps_its_reason_hides_no_value_and_names_no_host(project):
    project.run(*RUN, "--scenario", "moody")
    Path("fail").touch()
    [failed] = project.run(*RUN, "--scenario", "moody", "--again")["verdicts"]
    assert failed["verdict"] == "error"
    project.call("asv", "run", "2.8.0", "--bench", "moody", status=2)
    assert "cannot open" in project.entries()[-1].reason
    exported = project.exported("2.8.0")
    assert exported["moody.track_leaked_bytes_per_step"] == [0]
    assert exported["moody.time_step"] == [None]
    stored = repr(contents(project.results))
    assert str(Path.home()) not in stored and str(project.folder) not in stored
    assert f"on {socket.gethostname()}" not in stored
    assert not list(Path.home().glob(".asv*"))
