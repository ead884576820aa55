"""The magics, in a real kernel. What they tell the user to type is typed."""

import json
import os
import re
import subprocess
import textwrap
from pathlib import Path

import pytest

from torchleak import nullcuda
from torchleak.environments.cache import use_environment
from torchleak.support.paths import PACKAGE_DIR
from torchleak.support.units import GIB

pytestmark = [pytest.mark.real_torch, pytest.mark.long]
needs_nullcuda = pytest.mark.skipif(bool(nullcuda.why_unavailable(None)), reason="no nullcuda")


@pytest.fixture(scope="module")
def kernel(real_release, tmp_path_factory):
    folder = tmp_path_factory.mktemp("notebook")
    (folder / "torchleak").symlink_to(PACKAGE_DIR)
    with use_environment(real_release, requirements=["ipykernel"]) as interpreter:
        (paths := folder / "site-packages").symlink_to(*interpreter.package_dirs)
        variables = {**os.environ, **interpreter.environment, "PYTHONPATH": str(paths)}
        variables |= {"IPYTHONDIR": str(folder), "JUPYTER_DATA_DIR": str(folder)}
        if not nullcuda.why_unavailable(None):
            variables |= nullcuda.launch_environment(interpreter, GIB, variables, None)
        command = [interpreter.executable, Path(__file__).with_name("run_cells.py")]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen(command, cwd=folder, env=variables, **pipes) as process:

            def run(cell):
                print(json.dumps(textwrap.dedent(cell).strip()), file=process.stdin, flush=True)
                return json.loads(process.stdout.readline())

            assert run("%load_ext torchleak") == ""
            assert "Nothing holds" in run("%torchleak")  # before torch is imported
            yield run


@pytest.fixture
def cell(kernel):
    kernel("1/0")
    kernel("%reset -f")
    kernel("import gc, sys, weakref, torch; gc.enable(); torch.set_num_threads(1); seen = []")
    return kernel


def free_the_largest(cell):
    said = cell("%torchleak")
    holder, advice = said.partition("Holders\n")[2].splitlines()[:2]
    for command in advice.removeprefix("        To free it: ").split(", then "):
        cell(command.partition("  (")[0])
    return holder


MAKE = "def make(): seen.append(weakref.ref(t := torch.ones(8 << 20))); return t"


@pytest.mark.parametrize(
    ("cells", "named"),
    [
        (["x = make()"], r"x -> Tensor \(variable\)$"),
        (["x = y = make()", "x"], r"x -> Tensor .*also held by y, .*Out\[\d+\]"),
        (["make()", "1", "2", "3"], r"Out\[\d+\] -> Tensor \(a cell's output"),
        (["make()"], r"Out\[\d+\] -> Tensor .*also held by _"),
        (["def f():\n  batch = make()\n  batch.nope\nf()"], r"batch .* in f\(\), kept by the last"),
        (["x = make()", "(lambda t: t + 'a')(x)"], r"x -> .*also held by the last traceback"),
        (["m = torch.nn.Identity(); m.kept = [make() for _ in range(3)]"], r"m.kept -> list"),
        (["a = {0: [make(), make(), make()]}; b = [tuple(a[0])]"], r"also held by b"),
        (["node = torch.nn.Identity(); node.me, node.t = [node], make()"], "node -> "),
    ],
)
def test_what_it_says_to_type_frees_the_memory(cell, cells, named):
    for each in (MAKE, "gc.disable()", *cells):
        cell(each)
    assert re.search(named, free_the_largest(cell))
    assert cell("print(seen[0]() is None)") == "True\n"


def test_it_promises_nothing_where_a_module_keeps_it_too(cell):
    cell("import json; x = torch.ones(8 << 20); json.registry = [x]")
    said = cell("%torchleak")
    cell("del json.registry")
    assert "To free it: del x; json.registry must let go of it too" in said


def test_it_says_what_has_grown(cell):
    cell("rows = [torch.ones(1 << 18) for _ in range(4)]")
    cell("%torchleak")
    cell("rows += [torch.ones(1 << 18) for _ in range(12)]")
    assert re.search(r"Grown since.*\n +12 MiB host +rows -> list", cell("%torchleak"))


LOOP = """
    %%torchleak
    runs = globals().get("runs", 0) + 1
    model, outputs = torch.nn.Linear(256, 256), []
    for _ in range(400):
        out = model(torch.randn(32, 256))
        out.sum().backward()
        {}
    runs
"""


def test_a_cells_loop_is_checked_in_one_run(cell):
    state = "sys.settrace, sys.gettrace(), gc.get_threshold(), torch.nn.Module.__call__"
    before = cell(state)
    said = cell(LOOP.format("outputs.append(out.detach())"))
    assert re.match(r"leak on cpu: .* 32(\.\d)? KiB a step", said) and said.endswith("\n1")
    assert re.search(r"held by outputs -> list -> Tensor .* kept at line 7", said)
    assert cell("len(outputs)") == "400"
    assert re.match("(clean|bounded) on cpu", cell(LOOP.format("pass")))
    assert cell(state) == before


def test_a_plain_loop_is_a_step_too_and_its_error_passes_on(cell):
    said = cell("""
        %%torchleak
        kept = []
        while True:
            kept.append(torch.ones(1 << 14))
            assert len(kept) < 300
    """)
    assert said.startswith("leak on cpu") and "held by kept" in said and "AssertionError" in said
    assert cell("%%torchleak\nx = 1").startswith("inconclusive")


@needs_nullcuda
def test_a_gpu_that_is_first_used_inside_the_loop_is_measured(cell):
    assert cell("torch.cuda.is_initialized()") == "False"
    said = cell("%%torchleak\nfor _ in range(200):\n  seen.append(torch.empty(1 << 18).cuda());")
    assert said.startswith("leak on cuda") and "held by seen" in said


@needs_nullcuda
def test_the_device_is_shown(cell):
    cell("weights = torch.empty(256 << 20, dtype=torch.uint8, device='cuda')")
    assert "OutOfMemoryError" in cell("def f(): big = weights.clone(); big.repeat(9)\nf()")
    said = cell("%torchleak")
    assert "Device: 512 MiB allocated" in said
    assert re.search(r"256 MiB device +big -> Tensor .* the last traceback", said)
