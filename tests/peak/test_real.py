import json
import os
import subprocess
import textwrap
from pathlib import Path

import pytest

from torchleak import nullcuda
from torchleak.cli.main import main
from torchleak.measuring.measurer import Measurer
from torchleak.measuring.peak_rule import PeakRule
from torchleak.measuring.request import Request
from torchleak.measuring.runner import Runner
from torchleak.peak.largest import find_largest
from torchleak.peak.measure import capacity_on, find_peak
from torchleak.protocol.peak import FindPeak, Profile
from torchleak.report.peak_json import peak_json
from torchleak.support.units import GIB, MIB
from torchleak.targets.load import load_target
from torchleak.trace.model import Limits

pytestmark = [
    pytest.mark.real_torch,
    pytest.mark.skipif(bool(nullcuda.why_unavailable(None)), reason="needs nullcuda"),
]

PRELOADS = ("torch", "torch._dynamo")
WEIGHTS = 4 * 2 * 512 * 512
TRAINING = """\
import sys, torch
device, batch = sys.argv[1], int(sys.argv[2])
first, second = (torch.nn.Linear(512, 512, bias=False) for _ in range(2))
model = torch.nn.Sequential(first, torch.nn.Tanh(), second).to(device)
optimizer = torch.optim.Adam(model.parameters())
for step in range(4):
    loss = model(torch.ones(batch, 512, device=device)).sum()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad(set_to_none=False)
"""


@pytest.fixture(scope="module")
def measurer(real_release):
    with Measurer(real_release) as measurer:
        yield measurer


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("programs")


@pytest.fixture(autouse=True)
def _in_one_folder(folder, _outside_the_checkout, monkeypatch):
    """So that the tests share a process that has imported torch."""
    monkeypatch.chdir(folder)


def request_for(source, *arguments, device="nullcuda"):
    os.environ.pop("PYTEST_CURRENT_TEST", None)  # a change of environment starts a new process
    Path("train.py").write_text(textwrap.dedent(source))
    target = load_target("train.py", arguments=list(map(str, arguments)))
    return Request(target, device, limits=Limits(budget=30))


@pytest.fixture
def peak(measurer):
    def run(source, *arguments, device="nullcuda", capacity=None):
        request, room = (
            request_for(source, *arguments, device=device),
            capacity_on(device, capacity, 0),
        )
        return peak_json(find_peak(request, room, measurer, preloads=PRELOADS))

    return run


def run_without_probe(measurer, *arguments):
    interpreter = measurer.interpreter(request_for(Path("train.py").read_text()))
    variables = {**os.environ, **interpreter.environment}
    variables |= nullcuda.launch_environment(interpreter, 16 * GIB, variables)
    command = [interpreter.executable, *arguments]
    return subprocess.run(command, env=variables, capture_output=True, text=True, check=True).stdout


def test_the_parts_equal_their_arithmetic_and_the_whole_is_torchs_own_peak(peak, measurer):
    report = "print(torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved())"
    found = peak(TRAINING + report, "cuda", 10_000)
    allocated, reserved = map(int, run_without_probe(measurer, "train.py", "cuda", "10000").split())
    sizes, hidden = found["categories"], 10_000 * 512 * 4
    assert (found["peak_bytes"], found["reserved_bytes"]) == (allocated, reserved)
    assert sum(sizes.values()) == allocated
    assert [sizes["parameters"], sizes["gradients"]] == [WEIGHTS, WEIGHTS]
    assert [sizes["optimizer"], sizes["activations"]] == [2 * WEIGHTS, 2 * hidden]
    assert (found["phase"], found["line"], found["fits"]) == ("backward", 8, True)
    assert found["tensors"][0]["shape"] == (10_000, 512)
    assert {"module": "Sequential.1", "bytes": hidden} in found["modules"]
    assert not found["estimate"]


def test_cpu_has_the_same_categories_and_no_capacity(peak):
    found = peak(TRAINING, "cpu", 2000, device="cpu")
    sizes = found["categories"]
    assert [sizes["parameters"], sizes["gradients"]] == [WEIGHTS, WEIGHTS]
    assert sizes["optimizer"] == 2 * WEIGHTS + 8  # and two counts of steps
    assert sizes["activations"] == 2 * 2000 * 512 * 4
    assert sum(sizes.values()) == found["peak_bytes"]
    assert (found["fits"], found["reserved_bytes"]) == (None, None)
    assert peak(TRAINING, "cpu", 2000, device="cpu", capacity=8 * MIB)["fits"] is False


def test_running_out_before_any_step_has_ended_shows_that_moment(peak):
    found = peak(TRAINING, "cuda", 3 << 20)
    failed = found["out_of_memory"]
    assert (found["fits"], found["error"]) == (False, None)
    assert (failed["phase"], failed["line"], failed["step"]) == ("forward", 7, 1)
    assert failed["requested_bytes"] == failed["categories"]["activations"] == 6 * GIB
    assert sum(failed["categories"].values()) == failed["allocated_bytes"]


@pytest.mark.long
@pytest.mark.parametrize("command", ["check", "explain"])
def test_running_out_with_no_growth_points_to_peak(command, real_release, capsys):
    request_for("import torch; torch.empty(1 << 40, device='cuda')")
    assert main([command, "train.py", "--device", "nullcuda", "--torch", real_release]) == 125
    assert "`torchleak peak`" in capsys.readouterr().out


def test_a_validation_pass_without_no_grad_is_found(peak):
    validation = """\
    if step == 2:
        model.eval()
        outputs = [model(torch.ones(9000, 512, device=device)) for _ in range(4)]
        del outputs
        model.train()
"""
    found = peak(TRAINING + validation, "cuda", 8)
    assert (found["phase"], found["line"]) == ("evaluation", 13)
    assert (found["advice"][0]["kind"], found["advice"][0]["bytes"]) == ("no_grad", 8 * 9000 * 2048)


def test_a_script_with_no_step_that_resets_the_counters_and_reads_back(peak):
    source = """\
        import torch
        keys = torch.ones(4096, 64, device="cuda")
        total = (keys @ keys.T).softmax(-1).sum()
        torch.cuda.reset_peak_memory_stats()
        torch.cuda.reset_accumulated_memory_stats()
        total.item()
    """
    found = peak(source)
    assert found["categories"]["temporaries"] == 2 * 64 * MIB
    assert (found["tensors"][0]["shape"], found["sites"][0]["line"]) == ((4096, 4096), 3)
    assert not found["estimate"]


def test_a_caught_error_does_not_fit_and_another_error_is_no_answer(peak):
    caught = """\
        import contextlib, torch
        with contextlib.suppress(RuntimeError):
            torch.empty(1 << 40, device="cuda")
    """
    assert peak(caught)["fits"] is False
    found = peak("import torch; kept = torch.ones(9, device='cuda'); 1 / 0")
    assert found["fits"] is None
    assert "ZeroDivisionError" in found["error"]
    assert "no tensor on nullcuda" in peak("import torch; torch.ones(9)")["error"]


def test_a_real_gpu_is_held_to_the_capacity(measurer):
    """On nullcuda, with the task that a real device is given."""
    job = Runner(request_for("import torch; torch.empty(1 << 29, device='cuda')"), PeakRule("cuda"))
    measurer.run(FindPeak("cuda", GIB), job, preloads=PRELOADS)
    refusal = job.last(Profile).refusal
    assert (refusal.requested, refusal.free) == (2 * GIB, GIB)


def test_mps_gives_totals(measurer):
    """On the cpu, with counters that follow a script."""
    source = """\
        import torch
        level = [100]
        torch.mps.current_allocated_memory = lambda: level[0]
        torch.mps.driver_allocated_memory = lambda: 2 * level[0]
        model = torch.nn.Identity()
        for level[0] in (300, 900, 200):
            model(0)
    """
    job = Runner(request_for(source, device="cpu"), PeakRule("mps"))
    measurer.run(FindPeak("mps"), job, preloads=PRELOADS)
    profile = job.last(Profile)
    assert (profile.peak.allocated, profile.reserved, profile.doubts) == (900, 1800, ("sampled",))


def test_cpu_follows_a_thread(peak):
    source = """\
        import threading, torch
        threading.Thread(target=lambda: torch.ones(1024, 1024).exp()).start()
    """
    assert peak(source, device="cpu")["peak_bytes"] == 8 * MIB


def test_the_largest_is_decided_by_the_validation_pass(measurer):
    source = TRAINING.replace("range(4)", "range(9)") + (
        "    if step == 6:\n"
        "        with torch.no_grad():\n"
        "            torch.empty(batch, 1 << 30, dtype=torch.uint8, device=device)\n"
    )
    request, room = request_for(source, "cuda", "{n}"), capacity_on("nullcuda", None, 0)
    search = find_largest(request, room, measurer, 1, 20, snapshot=False)
    assert search.largest == 15
    assert (search.tries[15].fits, search.tries[16].fits) == (True, False)


@pytest.mark.long
def test_the_workspace_follows_the_generation(real_release, capsys):
    request_for("import torch; square = torch.ones(8, 8, device='cuda'); square @ square")
    words = f"peak train.py --device nullcuda --torch {real_release} --json --gpu hopper"
    assert main(words.split()) == 0
    assert json.loads(capsys.readouterr().out)["tensors"][0]["bytes"] == 32 * MIB


@pytest.mark.long
def test_conv_softmax_shows_its_pinned_segment_in_a_page_and_a_snapshot(
    real_release, measurer, capsys
):
    words = f"peak conv_softmax --device nullcuda --torch {real_release} --json"
    assert main([*words.split(), "--html", "--snapshot"]) == 0
    found = json.loads(capsys.readouterr().out)
    (segment,) = found["pinned_segments"]
    assert (segment["bytes"], segment["stranded_bytes"]) == (4096 * MIB, 3968 * MIB)
    assert segment["pinned_by"]["shape"] == [128, 1, 512, 512]
    assert found["advice"][0]["kind"] == "expandable_segments"
    assert list(found["estimate_reasons"]) == ["cudnn"]
    assert "3,968 MiB" in Path("torchleak-peak.html").read_text()

    Path("train.py").write_text("import torch")
    viewer = (
        "import pickle, torch.cuda._memory_viz as viz\n"
        "snapshot = pickle.load(open('torchleak-peak.pickle', 'rb'))\n"
        "print(viz.segsum(snapshot), viz.trace(snapshot), len(viz.trace_plot(snapshot)))"
    )
    assert "4.0GiB" in run_without_probe(measurer, "-c", viewer)


@pytest.mark.parametrize(
    ("keep", "shape"), [("bucket = flat", (1 << 20,)), ("bucket = None", None)]
)
def test_a_view_does_not_give_a_larger_block_its_shape(peak, keep, shape):
    found = peak(f"""\
        import torch
        torch.compile(print, disable=True)  # from here on, single operators are not seen
        model = torch.nn.Sequential(*(torch.nn.Linear(8, 8, bias=False) for _ in range(2))).cuda()
        flat = torch.empty(1 << 20, device="cuda")
        for layer, part in zip(model, flat[:128].split(64)):
            layer.weight.grad = part.view(8, 8).data
        {keep}
        del flat, part
        model(torch.ones(1, 8, device="cuda")).sum().backward()
    """)
    (flat,) = (each for each in found["tensors"] if each["bytes"] == 4 * MIB)
    assert (flat["shape"], flat["category"], flat["module"]) == (shape, "gradients", None)
