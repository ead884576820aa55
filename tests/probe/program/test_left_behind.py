"""What `--keep-writes` leaves on disk, a plain run that was ended by Ctrl-C could have left."""

import sys
from pathlib import Path

import pytest

SCRIPT = ("train.py", "--keep-writes", "--python", sys.executable)


@pytest.mark.parametrize("steps", [2_000, 10**9])
def test_a_model_is_saved_only_when_it_is_finished(project, check, steps):
    source = f"""
        from parts import *
        for done in range(1, {steps} + 1): train()
        open("model", "w").write(str(done))
        for _ in range(300): model()
    """
    project({"train.py": source})
    assert check(*SCRIPT)["code"] == 0
    saved = [path.read_text() for path in Path().glob("model")]
    assert saved == ([str(steps)] if steps == 2_000 else [])


@pytest.mark.parametrize("leak", [False, True])
def test_no_epoch_is_added(project, check, leak):
    source = """
        from parts import *
        for epoch in range(3):
            for _ in range(20): train()
            keep(400_000)
            with open("epochs", "a") as file: file.write(str(epoch))
    """
    project({"train.py": source})
    answer = check(*SCRIPT, leak=leak)
    assert (answer["code"], Path("epochs").read_text()) == (int(leak), "012")
    assert answer["bytes_per_step"] == pytest.approx(400_000 * leak, rel=0.05)


def test_it_stops_between_steps_with_whole_lines_and_no_temporary_folder(project, check, tmp_path):
    source = """
        import multiprocessing.util, tempfile
        from parts import *
        scratch = tempfile.TemporaryDirectory()
        multiprocessing.util.get_temp_dir()
        try:
            with open("log", "w") as log:
                while True: log.write("x" * 99 + "\\n"); train(); keep()
        finally:
            open("unwound", "w")
    """
    project({"train.py": source})
    (tmp_path / "temp").mkdir()
    assert check(*SCRIPT, leak=True, TMPDIR=str(tmp_path / "temp"))["verdict"] == "leak"
    assert Path("log").read_text() == ("x" * 99 + "\n") * 200
    assert Path("unwound").exists()
    assert list((tmp_path / "temp").iterdir()) == []


def test_a_checkpoint_that_is_being_written_is_waited_for(project, check):
    source = """
        import threading
        from parts import *
        def save():
            with open("checkpoint", "wb", buffering=0) as file:
                for _ in range(100): file.write(b"x"); time.sleep(0.01)
        for step in range(9000):
            if step == 190: threading.Thread(target=save).start()
            if step >= 190: time.sleep(0.01)
            train()
    """
    project({"train.py": source})
    check(*SCRIPT)
    assert Path("checkpoint").read_bytes() == b"x" * 100


def test_it_says_beforehand_that_a_script_is_repeated(project, check):
    project({"train.py": "from parts import *\nmodel()"})
    answer = check(*SCRIPT)
    assert (answer["verdict"], answer["step_source"]) == ("clean", "run")
    assert "will be run many times" in answer["stderr"]


def test_the_program_sees_what_it_would_see_alone(project, check):
    source = """
        import sitecustomize, sys
        from parts import *
        assert (sitecustomize.MINE, __name__, __spec__) == (True, "__main__", None)
        assert (sys.argv, sys.path[0]) == (["main.py", "-x"], os.getcwd())
        for x in [*range(99)]:
            train()
            if x == 50: break
        else: raise AssertionError
        while (x := x - 1): continue
        else: open("ended", "w")
    """
    project({"site-packages/sitecustomize.py": "MINE = True", "main.py": source})
    assert check("--keep-writes", "--", "python", "main.py", "-x")["code"] == 0
    assert Path("ended").exists()
