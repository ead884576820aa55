"""Each command leaves a project's files as they were, and says what it undid."""

import json
import zipfile

import pytest

ROTATES = """
    import glob, sqlite3
    from parts import *
    with sqlite3.connect("runs.db") as runs: runs.execute("create table runs(began)")
    for step in range(10**9):
        train(); keep()
        if step % 20 == 0:
            open("ckpt-9.pt", "w").write(str(step))
            for old in sorted(glob.glob("ckpt-*.pt"))[:-3]: os.remove(old)
"""
CHECKPOINTS = {f"ckpt-{n}.pt": f"trained {n}" for n in (1, 2, 3)}
ROTATED = ["ckpt-1.pt", "ckpt-9.pt", "runs.db"]
ON_ONE, ON_TWO = "--torch=2.8.0", "--torch=2.7.1,2.8.0"
BRIEFLY = "--steps=100"
long = pytest.mark.long


@pytest.mark.parametrize(
    "words",
    [
        f"check {ON_ONE}",
        f"bisect {ON_TWO}",
        pytest.param(f"bisect {ON_TWO} --metric=peak", marks=long),
        pytest.param(f"bisect {ON_TWO} --metric=time --budget=1", marks=long),
    ],
)
def test_rotated_checkpoints_come_back(trainer, words):
    trainer.plant({"train.py": ROTATES, **CHECKPOINTS})
    before = trainer.files()
    answer = trainer.json(*words.split(), BRIEFLY, "train.py")
    assert trainer.files() == before
    assert trainer.undone(answer) == ROTATED
    assert "error" not in answer.get("tested", {}).values()


def test_the_text_has_one_line_on_it_and_what_was_created_is_set_aside(trainer):
    trainer.plant({"train.py": ROTATES, **CHECKPOINTS})
    printed = trainer.call("check", ON_ONE, BRIEFLY, "train.py")
    [line] = [line for line in (printed + trainer.said).splitlines() if "Undone" in line]
    assert line in printed and "put back ckpt-1.pt; took away ckpt-9.pt, runs.db" in line
    shelf = line.rpartition(" in ")[2]
    with open(f"{shelf}{trainer.folder}/ckpt-9.pt") as set_aside:
        assert int(set_aside.read()) >= 80


def test_a_program_that_writes_nothing_has_no_such_line(trainer):
    trainer.plant({"train.py": "from parts import *\nwhile True: train()"})
    before = trainer.files()
    assert "Undone" not in trainer.call("check", ON_ONE, BRIEFLY, "train.py") + trainer.said
    assert trainer.files() == before


def test_a_job_that_resumes_leaks_every_time_and_gets_no_pin(trainer):
    source = """
        from parts import *
        start = int(open("state").read()) if os.path.exists("state") else 0
        for step in range(start, 100):
            train(); keep()
            if step % 10 == 9: open("state", "w").write(str(step + 1))
        for _ in range(300): model()
    """
    trainer.plant({"train.py": source})
    trainer.environment["LEAK"] = "1"
    assert trainer.json("check", ON_ONE, "train.py", status=1)["verdict"] == "leak"
    answer = trainer.json("bisect", ON_TWO, "--fresh", "train.py")
    assert (answer["tested"], answer["pin"]) == ({"2.7.1": "leak", "2.8.0": "leak"}, None)


def test_an_archive_that_is_appended_to_stays_readable_and_no_lock_is_left(trainer):
    source = """
        import zipfile
        from parts import *
        open("lock", "x").close()
        with zipfile.ZipFile("features.zip", "a") as archive:
            for n in range(10**9):
                train()
                if n % 50 == 0: archive.writestr(str(n), bytes(20_000))
    """
    trainer.plant({"train.py": source})
    with zipfile.ZipFile(trainer.folder / "features.zip", "w") as archive:
        archive.writestr("earlier", "kept")
    before = trainer.files()
    answer = json.loads(trainer.start("check", "--json", ON_ONE, BRIEFLY, "train.py").stdout.read())
    assert (trainer.files(), trainer.undone(answer)) == (before, ["features.zip", "lock"])


def test_a_save_that_a_thread_is_in_the_middle_of_is_undone(trainer):
    source = """
        import threading
        from parts import *
        file = open("last.pt", "wb", buffering=0)
        def save():
            while True: file.write(b"half"); time.sleep(0.001)
        threading.Thread(target=save).start()
        while True: train()
    """
    trainer.plant({"train.py": source, "last.pt": "trained"})
    before = trainer.files()
    assert trainer.undone(trainer.json("check", ON_ONE, BRIEFLY, "train.py")) == ["last.pt"]
    assert trainer.files() == before


def test_a_script_that_is_repeated_rotates_nothing_away(trainer):
    source = """
        import glob
        from parts import *
        open(f"ckpt-9{time.time_ns()}.pt", "w").close()
        with open("ledger", "a") as ledger: ledger.write("exported")
        [os.remove(old) for old in sorted(glob.glob("ckpt-*.pt"))[:-3]]
    """
    trainer.plant({"export.py": source, "ledger": "earlier", **CHECKPOINTS})
    before = trainer.files()
    answer = trainer.json("check", ON_ONE, "--steps=30", "--tolerate=1MiB", "export.py")
    assert (answer["step_source"], trainer.files()) == ("run", before)
    assert {*CHECKPOINTS, "ledger"} < set(trainer.undone(answer))


def test_a_users_own_scenario_is_undone(trainer):
    trainer.plant({"case.py": "def step():\n    open('last.pt', 'w').close()", "last.pt": "good"})
    before = trainer.files()
    assert trainer.undone(trainer.json("check", ON_ONE, BRIEFLY, "case.py")) == ["last.pt"]
    assert trainer.files() == before


def test_a_catalogued_scenario_has_no_journal(project, capsys):
    from torchleak.cli.main import main

    source = "import os\ndef step():\n    assert 'TORCHLEAK_JOURNAL' not in os.environ\n"
    (project.folder / "repro" / "unguarded.py").write_text(source)
    assert main(["check", "unguarded", ON_ONE, BRIEFLY, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["undone"] == []


@long
@pytest.mark.parametrize("target", ["train.py", "case.py"])
def test_sides_that_are_timed_in_turns_start_from_the_same_files(trainer, target):
    source = """
        import os, time, torch
        assert open("last.pt").read() == "trained"
        done = 0
        def step():
            global done
            assert open("last.pt").read() == (f"{os.getpid()}" if done > 25 else "trained")
            time.sleep(0.002)
            if done >= 25: open("last.pt", "w").write(f"{os.getpid()}")
            done += 1
    """
    loop = "from case import *\nfor _ in range(10**9): step()"
    trainer.plant({"case.py": source, "train.py": loop, "last.pt": "trained"})
    answer = trainer.json("bisect", ON_TWO, "--metric=time", "--budget=2", target)
    assert "error" not in answer["tested"].values() and len(answer["tested"]) == 2
    assert (trainer.undone(answer), trainer.read("last.pt")) == (["last.pt"], "trained")


def test_watch_is_the_real_job_and_keeps_its_writes(trainer):
    trainer.plant({"train.py": ROTATES.replace("10**9", "50"), **CHECKPOINTS})
    trainer.call("watch", "--report=report.json", "--", trainer.python, "train.py")
    assert (trainer.read("ckpt-9.pt"), "ckpt-1.pt" in trainer.files()) == ("40", False)
    assert json.loads(trainer.read("report.json"))["undone"] == []


RESUMES = """
    import os, sys, torch
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model, best, kept = torch.nn.Linear(8, 1).to(device), float("inf"), []
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    if os.path.exists("best.pt"):
        best = torch.load("best.pt", map_location="cpu")["loss"]
    for step in range(120):
        loss = (model(torch.randn(int(sys.argv[1]), 8, device=device)) - 1).square().mean()
        optimizer.zero_grad(); loss.backward(); optimizer.step()
        kept.append(torch.ones(4096, device=device))
        torch.save({"model": model.state_dict(), "loss": min(best, loss.item())}, "best.pt")
    print("done")
"""


@long
@pytest.mark.real_torch
@pytest.mark.parametrize(
    ("words", "status"),
    [
        ("peak --device=nullcuda train.py -- 4", 0),
        ("peak --device=nullcuda --largest=1..4 train.py -- {n}", 0),
        ("explain train.py -- 4", 1),
        ("explain --at=13 train.py -- 4", 0),
        ("watch --device=nullcuda --report=../report.json -- python train.py 4", 0),
    ],
)
def test_trained_weights_survive(real_trainer, real_release, words, status):
    trainer, (command, *rest) = real_trainer, words.split()
    trainer.plant({"train.py": RESUMES})
    trainer.run_plainly(trainer.python, "train.py", 4)
    before = trainer.files()
    if command == "watch":
        trainer.call(command, f"--torch={real_release}", *rest)
        answer = json.loads(trainer.read("../report.json"))
    else:
        answer = trainer.json(command, f"--torch={real_release}", *rest, status=status)
    assert (trainer.files(), trainer.undone(answer)) == (before, ["best.pt"])
    assert trainer.said.count("Undone") == 1
