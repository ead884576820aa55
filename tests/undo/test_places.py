"""Caches, bytecode, scratch files, and the shelf on which the rest is set aside."""

import importlib
import os
import shutil
import sys
import tempfile
import time
from pathlib import Path

import pytest
from undo import guarded
from undo.guarded import Trial, append, skip_unless_allowed, snapshot
from undo.journal_fixtures import trial

from torchleak.protocol.jobs import CHANGED_FILE, READ_BACK_FILE, TRAINED_FILE
from torchleak.undo.restore import Outcome
from torchleak.undo.shelf import DAYS_SET_ASIDE, clear_old_shelves

__all__ = ["trial"]


def save(path, data=b"new"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)


def test_a_download_stays_and_what_was_in_the_cache_comes_back(trial):
    hub = trial.home / ".cache/huggingface/hub"
    save(hub / "refs/main", b"old")

    def program():
        save(hub / "blobs/1.incomplete")
        os.rename(hub / "blobs/1.incomplete", hub / "blobs/1")
        save(hub / "refs/main")

    trial.run(program)
    outcome = trial.undo()
    assert (outcome.put_back, outcome.taken_away) == ([str(hub / "refs/main")], [])
    assert [(hub / name).read_bytes() for name in ("blobs/1", "refs/main")] == [b"new", b"old"]


def test_a_project_inside_the_cache_home_is_no_cache(trial):
    inside = Trial(trial.top, trial.home / ".cache/project")
    inside.run(lambda: save(Path("model.pt")))
    inside.undo()
    assert os.listdir(inside.project) == []


@pytest.mark.parametrize(
    ("mark", "cache", "stays"),
    [
        (READ_BACK_FILE, "torch", ["early"]),
        (TRAINED_FILE, "torch", ["early", "late", "rewritten"]),
        (TRAINED_FILE, "some-trainer", ["early"]),
    ],
)
def test_what_may_be_a_checkpoint_does_not_stay_in_a_cache(trial, mark, cache, stays):
    folder = trial.home / ".cache" / cache

    def program():
        save(folder / "early"), save(folder / "rewritten")
        trial.reach(mark)
        save(folder / "late"), save(folder / "rewritten")

    trial.run(program)
    trial.undo()
    assert sorted(os.listdir(folder)) == stays


def test_an_import_leaves_no_bytecode_and_counts_as_no_change(trial):
    trial.write("helper_of_the_trial.py", b"VALUE = 7")

    def program():
        sys.dont_write_bytecode, sys.pycache_prefix = False, None
        sys.path.insert(0, os.getcwd())
        return importlib.import_module("helper_of_the_trial").VALUE

    assert trial.run(program) == 7
    assert not Path(trial.journal, CHANGED_FILE).exists()
    assert trial.undo() == Outcome()
    assert os.listdir(trial.project) == ["helper_of_the_trial.py"]


def test_a_program_can_copy_its_source_with_the_bytecode_in_it(trial):
    trial.write("src/__pycache__/train.cpython-38.pyc")
    before = snapshot(trial.project)
    assert trial.run(lambda: shutil.copytree("src", "out/src")) == "out/src"
    trial.undo()
    assert snapshot(trial.project) == before


def test_scratch_files_go_without_a_word(trial):
    def program():
        save(Path(tempfile.mkdtemp(dir=trial.temporary), "part"))
        return tempfile.mkstemp(dir="/dev/shm")[1]

    segment = trial.run(program)
    assert os.path.exists(segment) and not Path(trial.journal, CHANGED_FILE).exists()
    assert trial.undo() == Outcome()
    assert not os.path.exists(segment) and os.listdir(trial.temporary) == []


def test_a_file_that_was_in_shared_memory_comes_back(trial):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        save(data := Path(folder, "data"), b"old")
        trial.run(lambda: data.write_bytes(b"new"))
        trial.undo()
        assert data.read_bytes() == b"old"


def test_what_the_program_wrote_is_set_aside(trial):
    new, old = trial.project / "out/new", trial.write("log")
    trial.run(lambda: (save(new), append(old, b" more")))
    assert trial.undo().set_aside_in == [f"{trial.root}/set-aside/command"]
    assert (trial.set_aside(new), trial.set_aside(old)) == (b"new", b"old more")


def test_a_file_with_no_room_to_be_set_aside_is_named(trial):
    def scene():
        guarded.mount(trial.top, "size=4m")
        cramped = Trial(trial.top)
        cramped.run(lambda: save(Path("model.pt"), bytes(guarded.MIB)))
        return cramped.undo().dropped, os.listdir(cramped.project)

    assert skip_unless_allowed(scene) == ([str(trial.project / "model.pt")], [])


def test_only_old_shelves_are_cleared_and_never_originals(tmp_path):
    long_ago = time.time() - (DAYS_SET_ASIDE + 1) * 24 * 3600
    folders = ("set-aside/old", "set-aside/new", "originals/old", ".torchleak-set-aside-x", "data")
    for name in folders:
        save(tmp_path / name / "file")
    for name in folders[3:]:
        os.symlink(tmp_path / name, tmp_path / "set-aside" / f"old-{len(name)}")
    for path in tmp_path.glob("*/old*"):
        os.utime(path, (long_ago, long_ago), follow_symlinks=False)
    clear_old_shelves(str(tmp_path))
    left = [name for name in folders if (tmp_path / name / "file").exists()]
    assert left == ["set-aside/new", "originals/old", "data"]
    assert os.listdir(tmp_path / "set-aside") == ["new"]
