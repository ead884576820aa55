"""`explain --at`, as a user runs it."""

import json
import textwrap
from pathlib import Path

import pytest

from torchleak import nullcuda
from torchleak.cli.main import main
from torchleak.support.units import MIB

needs_nullcuda = pytest.mark.skipif(bool(nullcuda.why_unavailable(None)), reason="no nullcuda")


def write(name, source):
    Path(name).write_text(textwrap.dedent(source).lstrip())


@pytest.fixture
def alive(real_release, capsys):
    def run(at, *arguments):
        assert main(["explain", "--torch", real_release, "--json", "--at", at, *arguments]) == 0
        return json.loads(capsys.readouterr().out)

    return run


def sizes(found, key="kind"):
    return {
        holder[key][0] if key == "chain" else holder[key]: holder["bytes"]
        for holder in reversed(found["holders"])
    }


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run.py", "--at", "start"], "write end, LINE or FILE:LINE"),
        (["run.py", "--at", "2"], "take line 1 or 3"),
        (["run.py", "--at", "99"], "no statement is on that line of run.py"),
        (["run.py", "--at", "absent.py:1"], "is not a file"),
        (["run.py", "--at", "end", "--html"], "leave one out"),
        (["--at", "3", "--", "python", "-m", "run"], "write FILE:3"),
    ],
)
def test_a_bad_point_is_refused_before_anything_runs(arguments, message, capsys):
    write("run.py", "import torch\n# nothing\nprint(torch)\n")
    assert main(["explain", *arguments]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.real_torch
def test_a_deleted_model_a_graph_and_garbage_are_each_named(alive):
    write("events.py", "LISTENERS = []\n")
    write(
        "run.py",
        """
        import gc, torch, events
        gc.disable()
        model = torch.nn.Linear(2048, 4096, bias=False)
        events.LISTENERS.append(model.eval)
        loss = torch.ones(2048, 2048, requires_grad=True).exp().sum()
        class Stage:
            def __init__(self):
                self.table, self.again = torch.ones(1 << 21), self.__init__
        Stage()
        del model
        open("later", "w")
        """,
    )
    found = alive("11", "run.py")
    expected = {"events.LISTENERS": 32 * MIB, "loss": 32 * MIB, "Stage.again.__self__": 8 * MIB}
    assert sizes(found, "chain") == pytest.approx(expected, rel=0.1)
    assert sizes(found)["cycle"] == pytest.approx(8 * MIB, rel=0.1)
    by_line = {site["line"]: site["bytes"] for site in found["sites"][:3]}
    assert by_line == pytest.approx({3: 32 * MIB, 5: 32 * MIB, 8: 8 * MIB}, rel=0.1)
    assert (found["undone"], Path("later").exists()) == ([], False)


@pytest.mark.real_torch
@needs_nullcuda
def test_torchs_own_caches_are_named_though_the_script_raises(alive):
    write(
        "run.py",
        """
        import torch
        def work():
            square = torch.ones(1024, 1024, device="cuda")
            square @ square
            torch.empty(100 << 20, dtype=torch.int8, device="cuda")
            torch.empty(64 << 20, dtype=torch.int8, pin_memory=True)
            in_use = torch.empty(3 << 20, dtype=torch.int8, pin_memory=True)
            with torch.no_grad():
                raise ValueError("planted")
        work()
        """,
    )
    found = alive("end", "run.py", "--device", "nullcuda")
    held, allocated = sizes(found), found["device_allocated_bytes"]
    assert found["raised"] == "ValueError: planted"
    assert sizes(found, "chain")["square"] == 4 * MIB
    assert held["cublas"] == allocated - 4 * MIB >= 8 * MIB
    assert held["pinned_cache"] == 64 * MIB
    assert held["allocator_cache"] == found["device_reserved_bytes"] - allocated >= 100 * MIB
    assert "native" not in held


@pytest.mark.long
@pytest.mark.real_torch
@pytest.mark.parametrize(("size", "points"), [(100 << 20, True), (1 << 20, False)])
def test_a_clean_script_that_ends_holding_much_points_here(size, points, real_release, capsys):
    write("run.py", f"import torch\nkept = torch.empty({size}, dtype=torch.int8)\n")
    assert main(["check", "run.py", "--torch", real_release, "--steps", "20"]) == 0
    assert ("holding 100 MiB; `torchleak explain --at end`" in capsys.readouterr().out) == points


@pytest.mark.long
@pytest.mark.real_torch
def test_of_a_commands_processes_the_one_that_ends_holding_most_is_shown(alive):
    write("small.py", "import torch\nlittle = torch.ones(1 << 18)\n")
    write(
        "large.py",
        """
        import torch
        def fail():
            passing = torch.ones(1 << 23)
            raise ValueError
        much = torch.ones(1 << 22)
        try:
            fail()
        except ValueError:
            pass
        """,
    )
    found = alive("end", "--", "sh", "-c", "python small.py && python -m large && python small.py")
    assert sizes(found, "chain") == pytest.approx({"much": 16 * MIB}, rel=0.01)
    assert found["raised"] is None


@pytest.mark.long
@pytest.mark.real_torch
def test_a_line_of_an_imported_file_and_the_end_of_a_scenario(alive):
    write("engine.py", "def work(batch):\n    return (\n        batch.sum()\n    )\n")
    write(
        "case.py",
        """
        import engine, torch
        def setup():
            return [torch.ones(1 << 21)]
        def step(state):
            engine.work(torch.ones(1 << 20))
        """,
    )
    inside = sizes(alive("engine.py:2", "case.py"), "chain")
    assert inside == pytest.approx({"state": 8 * MIB, "batch": 4 * MIB}, rel=0.01)
    assert sizes(alive("end", "case.py"), "chain") == pytest.approx({"state": 8 * MIB}, rel=0.01)


@pytest.mark.long
@pytest.mark.real_torch
@pytest.mark.parametrize(
    ("before", "message"),
    [("1 / 0", "was not reached: ZeroDivisionError"), ("exit()", "did not run after torch")],
)
def test_a_line_that_never_runs(before, message, real_release, capsys):
    write("run.py", f"import torch\n{before}\nprint()\n")
    assert main(["explain", "run.py", "--torch", real_release, "--at", "3"]) == 125
    assert f"line 3 of run.py {message}" in capsys.readouterr().err
