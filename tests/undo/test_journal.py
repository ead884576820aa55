"""What the journal keeps, at what cost, and what it does when it cannot."""

import os
import shutil
import sqlite3
from pathlib import Path

import pytest
from undo import guarded
from undo.guarded import MIB, Trial, append, skip_unless_allowed, snapshot
from undo.journal_fixtures import trial

from torchleak.undo import folder

__all__ = ["trial"]

REPLACEMENTS = {
    "overwrite": lambda: Path("model.pt").write_bytes(b"new"),
    "replace": lambda: (Path("new").write_bytes(b"new"), os.replace("new", "model.pt")),
    "remove": lambda: os.remove("model.pt"),
    "rotate": lambda: (os.rename("model.pt", "old.pt"), Path("model.pt").write_bytes(b"new")),
    "append": lambda: append("model.pt", b"new"),
}


@pytest.mark.parametrize("how", REPLACEMENTS)
def test_a_large_checkpoint_costs_no_copy(trial, how):
    checkpoint = trial.write("model.pt", b"w" * 8 * MIB)
    before, inode = snapshot(trial.project), checkpoint.stat().st_ino
    trial.run(REPLACEMENTS[how])
    others = (path.stat() for path in trial.top.rglob("*") if path.stat().st_ino != inode)
    assert sum(each.st_blocks * 512 for each in others) < MIB
    assert trial.undo().put_back == [str(checkpoint)]
    assert (snapshot(trial.project), checkpoint.stat().st_ino) == (before, inode)


@pytest.mark.parametrize("has_links", [True, False])
@pytest.mark.parametrize("how", ["overwrite", "replace", "remove"])
def test_a_checkpoint_that_fills_another_disk_is_kept_there(trial, how, has_links):
    def scene():
        guarded.mount(trial.project, "size=6m")
        trial.write("model.pt", b"w" * 5 * MIB)
        if not has_links:
            guarded.lose_hard_links()
        before = snapshot(trial.project)
        trial.run(REPLACEMENTS[how])
        copied = sum(path.stat().st_size for path in trial.root.rglob("*"))
        return (
            trial.refusals,
            copied < MIB,
            trial.undo().failures,
            snapshot(trial.project) == before,
        )

    assert skip_unless_allowed(scene) == ([], True, {}, True)


def test_an_original_that_cannot_be_kept_stops_the_program_untouched(trial):
    def program():
        with open("model.pt", "r+b") as file:
            file.write(b"new")

    def scene():
        guarded.mount(trial.top, "size=6m")
        cramped = Trial(trial.top)
        cramped.write("model.pt", b"w" * 4 * MIB)
        before = snapshot(cramped.project)
        cramped.run(program)
        return cramped.refusals, snapshot(cramped.project) == before

    (refusal,), is_untouched = skip_unless_allowed(scene)
    assert is_untouched
    assert "model.pt, which could not be kept safe (No space left on device)" in refusal


def test_a_rename_on_an_overlay_of_two_file_systems_is_undone(trial):
    def scene():
        lower = trial.write("../lower/model.pt").parent
        trial.write("../lower/best.pt", b"best")
        guarded.mount(layer := trial.top / "layer")
        for name in ("upper", "work"):
            (layer / name).mkdir()
        options = f"lowerdir={lower},upperdir={layer}/upper,workdir={layer}/work,xino=off"
        guarded.mount(trial.project, options, "overlay")
        trial.run(lambda: (os.replace("model.pt", "best.pt"), append("best.pt", b"new")))
        outcome = trial.undo()
        return outcome.left_to_others, {p.name: p.read_bytes() for p in trial.project.iterdir()}

    assert skip_unless_allowed(scene) == ({}, {"model.pt": b"old", "best.pt": b"best"})


def test_overwriting_a_large_file_shows_under_its_other_names(trial):
    os.link(trial.write("last.pt", b"w" * 2 * MIB), trial.project / "best.pt")

    def program():
        Path("last.pt").write_bytes(b"new")
        return Path("best.pt").read_bytes()[:9]

    assert trial.run(program) == b"new"


def test_a_sparse_file_is_neither_kept_nor_put_back_dense(trial):
    path = trial.write("data.bin")
    os.truncate(path, 1 << 33)
    trial.run(lambda: os.truncate("data.bin", 1))
    assert sum(each.stat().st_blocks * 512 for each in trial.root.rglob("*")) < 2 * MIB
    trial.undo()
    assert path.stat().st_size == 1 << 33 and path.stat().st_blocks * 512 < 2 * MIB


def test_the_program_cannot_move_the_journal(trial):
    trial.run(lambda: os.rename(trial.root, trial.top / "elsewhere"))
    assert "where its files' originals are kept" in trial.refusals[0]
    assert trial.root.exists()


def test_two_runs_cannot_change_one_file(trial):
    log = trial.write("log")
    trial.run(lambda: append("log", b" first"))
    second = Trial(trial.top)
    second.run(lambda: (append("other", b"second"), append("log", b" second")))
    assert second.refusals == [
        f"another run of torchleak is changing {log}; wait until that one ends"
    ]
    assert second.undo().taken_away == [str(trial.project / "other")]
    trial.undo()
    assert log.read_bytes() == b"old"


def test_an_abandoned_journal_is_found_and_undone_once(trial):
    path = trial.write("model.pt")
    trial.run(REPLACEMENTS["overwrite"])
    assert folder.abandoned(str(trial.root)) == [trial.journal]
    assert trial.undo(after_crash=True).put_back == [str(path)]
    assert (trial.undo(after_crash=True), folder.abandoned(str(trial.root))) == (None, [])


def test_reads_are_noted_with_what_was_looked_for(trial):
    config = trial.write("configs/base.yaml")
    trial.run(
        lambda: (config.read_bytes(), os.listdir("configs"), os.path.exists("local.yaml")),
        notes_reads=True,
    )
    assert {str(config), f"{config.parent}/", f"{trial.project}/local.yaml"} <= trial.reads


def test_without_the_kernel_a_database_is_undone(trial):
    def add_a_row():
        with sqlite3.connect(trial.project / "runs.db") as database:
            database.execute("create table if not exists runs (loss)")
            database.execute("insert into runs values (1)")
        database.close()

    def scene():
        add_a_row()
        guarded.lose_seccomp()
        before = snapshot(trial.project)
        trial.run(add_a_row)
        return trial.has_kernel, len(trial.undo().put_back), snapshot(trial.project) == before

    assert skip_unless_allowed(scene) == (False, 1, True)


def test_without_the_kernel_os_open_still_acts_as_a_builtin(trial):
    class Holder:
        pass

    def program():
        Holder.open = os.open
        os.close(Holder().open("made", os.O_CREAT))
        Path("touched").touch()
        return os.open in os.supports_dir_fd, shutil.rmtree.avoids_symlink_attacks

    def scene():
        guarded.lose_seccomp()
        return trial.run(program), len(trial.undo().taken_away)

    assert skip_unless_allowed(scene) == ((True, True), 2)
