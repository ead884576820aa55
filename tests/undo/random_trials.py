"""The properties of the journal, each for one seed. By hand, from `tests`:

python -m undo.random_trials PROPERTY FIRST_SEED COUNT [SETTING ...]
"""

import contextlib
import os
import random
import re
import shutil
import signal
import sys
import tempfile
import time
from pathlib import Path

from undo import guarded
from undo.guarded import Other, Trial, after_calls, die, in_child, remove_tree, snapshot
from undo.random_files import NAMES, Program, grow_tree, paths_in, run_at_once

from torchleak.undo import keeper, log, restore, seccomp, writers

NOT_ALLOWED = 77
_OPERATIONS = 40


class Case:
    def __init__(self, top, seed, settings):
        self.seed, self.dice, self.settings = seed, random.Random(f"case {seed}"), settings
        self.only_python = "hooks" in settings
        self.has_hard_links = not {"no-links", "strict"} & {*settings}
        self.trial = Trial(top / "ours", top / "disk" / "project")
        self.grow()
        # Paths settle between operations, as they would in a program that takes its time.
        writers._QUIET_SECONDS = self.dice.choice([0, 0, 0.002, 1])
        keeper._SECONDS_BETWEEN_BEATS = (
            0.0002 if "strict" in settings else self.dice.choice([0.0002, 0.05])
        )

    def grow(self):
        remove_tree(self.trial.project)
        self.trial.project.mkdir()
        grow_tree(self.trial.project, self.seed, has_hard_links=self.has_hard_links)
        os.chdir(self.trial.project)
        self.before = snapshot(self.trial.project)

    def alone(self, *extra):
        program = Program(self.seed, only_python=self.only_python, extra=extra)
        if "strict" in self.settings:
            program.acts = [
                act for act in program.acts if act.__name__ not in ("link", "temporary")
            ]
        return program.run(_OPERATIONS)

    def at_once(self):
        return run_at_once(self.seed, _OPERATIONS // 2, only_python=self.only_python)

    def check(self, outcome):
        assert not outcome or (outcome.failures, outcome.left_to_others) == ({}, {}), _gist(outcome)
        assert_equal(snapshot(self.trial.project), self.before)
        assert not os.path.exists(os.path.join(self.trial.journal, "log"))
        assert not outcome or os.listdir(self.trial.project.parent) == ["project"]


def _gist(outcome):
    return outcome.failures, outcome.left_to_others


def assert_equal(found, wanted):
    keys = sorted(key for key in {*found, *wanted} if found.get(key) != wanted.get(key))
    assert not keys, [(key, found.get(key), wanted.get(key)) for key in keys[:4]]


def plain(case):
    """The program sees what it would see unguarded, and all is undone."""
    wanted = in_child(case.alone), snapshot(case.trial.project, times=False)
    case.grow()
    seen = case.trial.run(case.alone, notes_reads=case.dice.random() < 0.1)
    assert case.trial.has_kernel != case.only_python
    if not was_refused(case):
        assert_equal(dict(enumerate(seen)), dict(enumerate(wanted[0])))
        assert_equal(snapshot(case.trial.project, times=False), wanted[1])
    case.check(case.trial.undo())


def was_refused(case):
    """An ordinary user can make a file unreadable, and then it cannot be copied."""
    assert all(os.getuid() and "Permission denied" in each for each in case.trial.refusals)
    return bool(case.trial.refusals)


def threads(case):
    case.trial.run(case.at_once)
    was_refused(case)
    case.check(case.trial.undo())


def kills(case):
    """Of the program or the keeper, and then of the restore, any number of times."""
    dice = case.dice
    kills_keeper, moment = dice.random() < 0.5, dice.randrange(900)

    def interfere(pid):
        def kill():
            os.killpg(pid, signal.SIGKILL)
            if kills_keeper:
                die()

        after_calls(moment, kill)

    def undo_until_killed():
        after_calls(dice.randrange(1500), die)
        return case.trial.undo(after_crash=True)

    at_once = dice.random() < 0.2 and not case.only_python  # hooks cannot order racing calls
    case.trial.run(case.at_once if at_once else case.alone, interfere=interfere)
    outcome = None
    for _ in range(dice.randrange(6)):
        outcome = outcome or in_child(undo_until_killed)
    case.check(outcome or case.trial.undo(after_crash=True))


def others(case):
    """What another process has written, and the program has not destroyed, is still there.

    It may have been set aside, unless `strict` rules out hard links and writes at the same moment.
    """

    def write(path, how, number):
        mark = b"<other %d>" % number
        with contextlib.suppress(OSError):
            if how == "replace" and not os.path.isdir(path):
                Path(case.trial.project.parent, "new").write_bytes(mark)
                os.replace(case.trial.project.parent / "new", path)
            elif os.path.isdir(path):
                with open(os.path.join(path, NAMES[number % len(NAMES)]), "xb") as file:
                    file.write(mark)
            elif os.path.isfile(path):
                with open(path, "ab" if how == "append" else "r+b") as file:
                    file.write(mark)

    def let_other_write(path, _):
        how = case.dice.choice(["append", "in place", "replace"])
        time.sleep(0.005 * is_strict)
        other(path, how, case.dice.getrandbits(30))

    is_strict = "strict" in case.settings
    with contextlib.closing(Other(write)) as other:
        case.trial.run(lambda: case.alone(*[let_other_write] * 4))
        was_refused(case)
        time.sleep(0.01)  # a file's time moves only with the kernel's tick
        for path in case.dice.sample(paths_in(), min(2, len(paths_in()))):
            let_other_write(path, None)
    written = _marks(case.trial.project)
    outcome = case.trial.undo()
    kept = _marks(case.trial.project) | _marks(case.trial.root / "originals")
    if not is_strict:
        kept |= _marks(case.trial.root / "set-aside")
    assert written <= kept or outcome.failures, written - kept


def _marks(top):
    files = (path for path in paths_in(top) if os.path.isfile(path) and os.access(path, os.R_OK))
    return {mark for each in files for mark in re.findall(rb"<other \d+>", Path(each).read_bytes())}


def full_disk(case):
    """The project and the journal share a disk that fills up. The program may be stopped."""
    room = log.RESERVED_BYTES + case.dice.choice([8, 12, 20, 40, 100, 1100]) * 1024
    with open(case.trial.top / "filler", "wb") as filler:
        os.posix_fallocate(filler.fileno(), 0, shutil.disk_usage(".").free - room)
    case.trial.run(case.alone)
    assert all("No space" in each for each in case.trial.refusals), case.trial.refusals
    outcome = case.trial.undo()
    if outcome.failures:  # blocks that it freed and used again, or holes that it filled
        assert all("No space" in each for each in outcome.failures.values()), outcome
        os.unlink(filler.name)
        outcome = case.trial.undo(after_crash=True)
    case.check(outcome)


def sweep(top, name, seeds, settings):
    """The failures."""
    if name == "full_disk":
        guarded.mount(top, "size=24m")
    if "memory" in settings:
        guarded.mount(top, "size=256m")
    if "mount" in settings:
        guarded.mount(top / "disk", "size=256m,mode=777")
    if "user" in settings:
        guarded.become_an_ordinary_user(top)
    if "no-links" in settings:
        guarded.lose_hard_links()
    if "hooks" in settings:
        guarded.lose_seccomp()
    elif not seccomp.is_available():
        raise guarded.NotAllowed("listening to system calls")
    seccomp.is_available()
    restore._SLACK_NANOSECONDS *= 40  # a busy machine must not fail the test
    (top / "disk").mkdir(exist_ok=True)
    failures = []
    for seed in seeds:
        try:
            globals()[name](Case(top, seed, settings))
        except Exception as error:
            failures.append(f"seed {seed}: {error!r}".replace(NAMES[-1], "n*")[:900])
        os.chdir(top)
        for each in (top / "ours", *(top / "disk").iterdir()):
            remove_tree(each) if each.is_dir() else each.unlink()
    return failures


def main(name, first, count, *settings):
    top = Path(tempfile.mkdtemp(dir="/tmp")).resolve()  # where any user can reach it
    try:
        seeds = range(int(first), int(first) + int(count))
        failures = in_child(lambda: sweep(top, name, seeds, settings))
    except guarded.NotAllowed as error:
        print(error)
        return NOT_ALLOWED
    finally:
        remove_tree(top)
    print(*failures[:8], f"{len(failures)} of {count} failed", sep="\n")
    return int(bool(failures))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
