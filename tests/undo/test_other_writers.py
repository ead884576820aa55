"""What another process writes during or after a run is never undone."""

import contextlib
import os
import time
from pathlib import Path

import pytest
from undo.guarded import MIB, Other, after_calls, append, die, in_child
from undo.journal_fixtures import trial

from torchleak.undo import keeper, restore
from torchleak.undo.log import Log

__all__ = ["trial"]


@pytest.fixture
def other(trial):
    """Calls a function with its arguments in another process."""
    os.chdir(trial.project)
    with contextlib.closing(Other(lambda function, *arguments: function(*arguments))) as call:
        yield call


def replace(path, data):
    Path("theirs.tmp").write_bytes(data)
    os.replace("theirs.tmp", path)


def test_a_shared_log_keeps_their_line_though_both_close_it_at_once(trial, other, monkeypatch):
    monkeypatch.setattr(keeper, "_SECONDS_BETWEEN_BEATS", 1e9)  # so that the events queue up
    log = trial.write("log")

    def program():
        with open("log", "ab", buffering=0) as file:
            file.write(b" ours")
            other(append, "log", b" theirs")

    trial.run(program)
    assert trial.undo().left_to_others == {str(log): None}
    assert log.read_bytes() == b"old ours theirs"


def test_their_version_comes_back_if_the_program_writes_over_it(trial, other):
    path = trial.write("model.pt")

    def program():
        path.write_bytes(b"ours")
        other(replace, "model.pt", b"theirs")
        path.write_bytes(b"ours again")

    trial.run(program)
    first = trial.undo().left_to_others[str(path)]
    assert (path.read_bytes(), Path(first).read_bytes()) == (b"theirs", b"old")


def test_a_failed_call_does_not_hide_their_write(trial, other):
    path = trial.write("notes")

    def program():
        append("notes", b" ours")
        with contextlib.suppress(OSError):
            os.removexattr("notes", "user.absent")
        other(append, "notes", b" theirs")

    trial.run(program)
    trial.undo()
    assert path.read_bytes() == b"old ours theirs"


def test_their_file_in_a_new_folder_stays(trial, other):
    trial.run(
        lambda: (os.mkdir("out"), append("out/ours", b"."), other(append, "out/theirs", b"."))
    )
    trial.undo()
    assert os.listdir(trial.project / "out") == ["theirs"]


def test_an_original_that_was_moved_and_written_by_both_is_not_lost(trial, other):
    path = trial.write("a")

    def program():
        path.write_bytes(b"ours")
        os.rename("a", "b")
        other(append, "b", b" theirs")

    trial.run(program)
    kept = trial.undo().left_to_others[str(path)]
    assert Path(kept).read_bytes() == b"old"
    assert (trial.project / "b").read_bytes() == b"ours theirs"


def test_a_file_that_they_moved_is_not_cut_to_its_old_size(trial, other):
    trial.write("log")

    def program():
        append("log", b" ours")
        other(os.rename, "log", "log.1")
        other(append, "log.1", b" theirs")
        append("log.1", b" ours")

    trial.run(program)
    trial.undo()
    assert (trial.project / "log.1").read_bytes() == b"old ours theirs"


@pytest.mark.parametrize("change", [os.remove, lambda path: path.write_bytes(b"ours")])
def test_a_large_log_that_they_hold_open_keeps_their_lines(trial, change):
    log = trial.write("log", b"." * 2 * MIB)
    with open(log, "ab", buffering=0) as theirs:
        trial.run(lambda: (os.close(theirs.fileno()), append("log", b"ours"), change(log)))
        theirs.write(b"theirs")
        assert str(log) in trial.undo().left_to_others
    assert log.read_bytes().endswith(b"theirs")


def test_a_write_after_the_run_to_a_file_with_two_names_stays(trial):
    os.link(path := trial.write("a"), trial.project / "b")
    trial.run(lambda: append("a", b" ours"))
    append(trial.project / "b", b" theirs")
    trial.undo()
    assert path.read_bytes() == b"old ours theirs"


def test_edits_after_a_crash_stay_though_the_recovery_is_killed(trial):
    paths = [trial.write(name) for name in "abc"]

    def recover_until_killed(calls):
        after_calls(calls, die)
        return trial.undo(after_crash=True)

    trial.run(lambda: [path.write_bytes(b"ours") for path in paths])
    with contextlib.closing(Log(trial.journal)) as log:  # as if it had died while they were open
        for path in paths:
            log.drop("left", str(path))
    crashed = time.time_ns() - 100 * restore._SLACK_NANOSECONDS
    os.utime(log.path, ns=(crashed, crashed))
    for path in paths:
        path.write_bytes(b"edited")
    calls = 0
    while os.path.exists(log.path):
        in_child(lambda calls=calls: recover_until_killed(calls))
        calls += 1 + calls // 20
    assert [path.read_bytes() for path in paths] == [b"edited"] * 3
