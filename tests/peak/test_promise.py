"""`fits` is true only where the run has seen what decides it."""

import dataclasses
import json
import os
import textwrap
from pathlib import Path

import pytest

from torchleak import nullcuda
from torchleak.cli.main import main
from torchleak.measuring.measurer import Measurer
from torchleak.measuring.peak_rule import PeakRule
from torchleak.measuring.request import Request
from torchleak.measuring.runner import Runner
from torchleak.peak import measure
from torchleak.peak.largest import find_largest
from torchleak.peak.measure import capacity_on, find_peak, with_need
from torchleak.peak.model import Capacity
from torchleak.protocol.peak import FindPeak
from torchleak.report.peak import search_headline
from torchleak.report.peak_json import peak_json
from torchleak.support.units import GIB, MIB, format_bytes
from torchleak.targets.load import load_target
from torchleak.trace.model import Limits

pytestmark = [
    pytest.mark.real_torch,
    pytest.mark.skipif(bool(nullcuda.why_unavailable(None)), reason="needs nullcuda"),
]

PRELOADS = ("torch", "torch._dynamo")
# A step takes 3 MiB for each row: the scores, and two gradients of their size.
PRELUDE = """\
import itertools, random, time, torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset
model = torch.nn.Linear(4, 1 << 18).cuda()
def step(rows, pause=0.02):
    loss = model(torch.empty(rows, 4, device="cuda")).log_softmax(-1).mean()
    loss.backward()
    time.sleep(pause)
    return loss
"""
LINE = PRELUDE.count("\n") + 1


@pytest.fixture(scope="module")
def measurer(real_release):
    with Measurer(real_release) as measurer:
        yield measurer


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("programs")


@pytest.fixture
def peak(measurer, folder, _outside_the_checkout, monkeypatch):
    """In one folder, so that the tests share a process that has imported torch."""
    monkeypatch.chdir(folder)

    def run(source, *, prelude=PRELUDE, device="nullcuda", capacity=GIB, budget=0.2, gpus=None):
        os.environ.pop("PYTEST_CURRENT_TEST", None)  # a change of environment starts a new process
        Path("train.py").write_text(prelude + textwrap.dedent(source))
        request = Request(load_target("train.py"), device, limits=Limits(budget), gpus=gpus)
        found = find_peak(request, capacity_on(device, capacity, 0), measurer, preloads=PRELOADS)
        return peak_json(with_need(found, measurer, PRELOADS))

    return run


def test_a_loaders_largest_batch_is_brought_forward_and_its_need_is_found(peak):
    found = peak("""\
        lengths = [2] * 9000
        lengths[7000] = 500
        for batch in DataLoader(lengths, 4, collate_fn=lambda rows: torch.ones(max(rows))):
            step(len(batch))
    """)
    failed = found["out_of_memory"]
    assert (found["fits"], failed["batch"], failed["step"]) == (False, 1751, 1751)
    assert found["needed_bytes"] == pytest.approx(1500 * MIB, abs=40 * MIB)
    assert found["shortfall_bytes"] == found["needed_bytes"] - GIB


@pytest.mark.long
@pytest.mark.parametrize(
    "loop",
    [
        "for n in DataLoader(lengths, None, num_workers=1): step(n)",
        "for n in DataLoader(lengths, None, sampler=DistributedSampler(lengths, 4, 1, False)):"
        " step(n)",
        "for n in lengths:\n    step(n)",
        "for i in range(len(lengths)):\n    step(lengths[i])",
    ],
)
def test_one_long_item_far_ahead_is_not_missed(peak, loop):
    found = peak(f"lengths = [2] * 2000\nlengths[1500] = 500\n{loop}", budget=0.5)
    assert found["fits"] is (False if "DataLoader" in loop else None)


def test_varied_steps_with_no_whole_pass_are_no_promise(peak):
    found = peak("for _ in range(100_000):\n    step(random.randint(1, 50))")
    assert (found["fits"], found["needed_bytes"], found["error"]) == (None, None, None)
    assert "of a pass; --budget" in found["unsure"][0]


@pytest.mark.long
def test_an_endless_stream_is_a_promise_only_if_its_batches_are_alike(peak):
    source = """\
        class Stream(IterableDataset):
            def __iter__(self):
                return (torch.ones(random.randint(2, MOST), 2) for _ in itertools.count())
        for batch in DataLoader(Stream(), None):
            step(len(batch))
    """
    assert peak(source.replace("MOST", "2"))["fits"] is True
    found = peak(source.replace("MOST", "50"))
    assert found["fits"] is None
    assert "of an unknown number were looked through" in found["unsure"][0]


@pytest.mark.long
def test_varied_epochs_and_a_steady_rise(peak):
    epochs = "for _ in range(9999):\n    for n in range(1, 21):\n        step(n * 7 % 23, 0.001)"
    assert peak(epochs)["fits"] is True
    rising = "kept = []\nwhile True:\n    step(2, 0)\n    kept.append(torch.ones(9999).cuda())"
    found = peak(rising, budget=1)
    assert (found["fits"], "would fill it" in found["unsure"][0]) == (None, True)


def test_constant_steps_and_a_logged_loss_get_a_plain_answer(peak):
    found = peak("for _ in range(100_000):\n    loss = step(8)\n    print(loss, loss.item())")
    assert (found["fits"], found["estimate"]) == (True, False)
    assert found["steps"] < 30
    assert found["needed_bytes"] == found["peak_bytes"]
    made = {(each["operator"], each["line"]) for each in found["tensors"] if each["operator"]}
    assert ("LogSoftmaxBackward0", 5) in made
    assert (found["phase"], found["line"]) == ("backward", 6)
    assert "cuBLAS's workspace" in [each["name"] for each in found["tensors"]]


def test_shapes_that_depend_on_values_take_their_largest_size(peak):
    found = peak("""\
        x = torch.ones(6, 5, device="cuda", requires_grad=True)
        assert x[x[:, 0] > 0].shape == (6, 5) and x.masked_select(x > 0).shape == (30,)
        assert [len(part) for part in x.detach().unique(return_counts=True)] == [30, 30]
        x[x > 0].sum().backward()
        assert x.data.unique(dim=0).shape == (6, 5) == x.data.unique_consecutive(dim=1).shape
        assert x[torch.tensor([True, False] * 3).cuda()].shape == (3, 5)
        assert len(x.repeat_interleave(torch.tensor([2] * 6).cuda(), 0)) == 12
        if x.sum() > 0: pass
    """)
    assert (found["error"], found["fits"]) == (None, True)
    assert [(each["kind"], each["line"] - LINE) for each in found["made_up"]] == [
        *(("largest", line) for line in (1, 2, 3, 4)),
        ("branch", 7),
    ]


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("step(len(torch.arange(99).cuda().neg().bincount()))", "`minlength`"),
        ("step(len(torch.ones(9)[(torch.ones(9).cuda() > 0).cpu()]))", "a size at train.py:5"),
        ("if model(torch.ones(1, 4).cuda()).sum() > 0: step(1)", "no step of training"),
        ("for n in range(10**6):\n    step(2 if n < 9999 else 500)", "changes a size later on"),
    ],
)
def test_what_was_not_seen_is_named(peak, source, reason):
    found = peak(source)
    assert (found["fits"], reason in found["unsure"][0]) == (None, True)


def test_a_loss_is_finite_and_a_count_of_classes_has_their_number(peak):
    found = peak("""\
        if torch.isfinite(model(torch.ones(1, 4).cuda()).sum()): step(100)
        assert len(torch.arange(99).cuda().neg().bincount(minlength=8)) == 8
    """)
    assert (found["fits"], found["estimate"], found["phase"]) == (True, False, "backward")


@pytest.mark.long
@pytest.mark.parametrize(("rows", "fits"), [(4, True), (2000, None)])
def test_a_later_loader_counts_if_its_batches_may_not_fit(peak, rows, fits):
    found = peak(f"""\
        data = torch.ones(10**6)
        loaders = DataLoader(data, 2), DataLoader(data, {rows})
        for batch in itertools.chain(*loaders):
            step(len(batch))
    """)
    assert found["fits"] is fits


@pytest.mark.parametrize(
    "source", ["step(1 + int(torch.ones(4).cuda().sum()))", "torch.zeros(step(1).long())"]
)
def test_a_size_from_a_made_up_value_is_no_promise(peak, source):
    found = peak(source)
    assert found["fits"] is None
    assert f"train.py:{LINE}" in found["unsure"][0]


@pytest.mark.parametrize("optimizer", ["", "optimizer = torch.optim.SGD(model.parameters(), 1)\n"])
def test_a_failure_in_the_first_backward_pass_is_in_step_1(peak, optimizer):
    failed = peak(f"{optimizer}for _ in range(20):\n    step(400)")["out_of_memory"]
    assert (failed["phase"], failed["step"]) == ("backward", 1)


def test_varying_batches_close_to_the_capacity_get_no_promise(peak):
    source = """\
        lengths = [2] * 9000
        lengths[7000] = 100
        for batch in DataLoader(lengths, 4, collate_fn=lambda rows: torch.ones(max(rows))):
            step(len(batch))
    """
    roomy = peak(source)
    tight = peak(source, capacity=int(1.05 * roomy["reserved_bytes"]))
    assert (roomy["fits"], tight["fits"]) == (True, None)
    assert "--min-steps 2250" in json.dumps(tight["unsure"])


@pytest.mark.long
def test_the_largest_of_varying_batches_is_one_that_can_be_promised(measurer):
    source = """\
        import sys
        lengths = [2] * 9000
        lengths[7000] = 10 * int(sys.argv[1])
        for batch in DataLoader(lengths, 4, collate_fn=lambda rows: torch.ones(max(rows))):
            step(len(batch))
    """
    Path("train.py").write_text(PRELUDE + textwrap.dedent(source))
    target = dataclasses.replace(load_target("train.py"), arguments=("{n}",))
    request = Request(target, "nullcuda", limits=Limits(0.2))
    room = capacity_on("nullcuda", GIB, 0)
    search = find_largest(request, room, measurer, 1, 40, snapshot=False)
    assert (search.peak.fits, search.tries[search.largest + 1].fits) == (True, None)
    assert f"{search.largest + 1} comes too close" in search_headline(search)


def test_nothing_is_promised_before_the_optimizer_has_taken_a_step(peak):
    found = peak("adam = torch.optim.Adam(model.parameters())\nwhile True: step(1)", budget=0.05)
    assert found["fits"] is None
    assert "optimizer had not taken a step" in json.dumps(found)


def test_a_convolutions_workspace_is_given_as_a_range(peak):
    found = peak("torch.nn.Conv2d(64, 64, 3).cuda()(torch.ones(8, 64, 99, 99).cuda())")
    least, most = found["convolution_workspace_bytes"]
    assert least < most
    assert f"to {format_bytes(most)}" in found["estimate_reasons"]["cudnn"]


@pytest.mark.long
def test_mps_does_not_fit_when_the_host_runs_out_first(measurer):
    Path("grows.py").write_text("import time, torch\nkept = b'x' * (600 << 20)\ntime.sleep(9)")
    request = Request(load_target("grows.py"), "cpu", memory_cap=500 * MIB)
    job = Runner(request, PeakRule("mps"))
    measurer.run(FindPeak("cpu"), job)
    assert measure._read(job, Capacity(), None, "").fits is False


def test_pinned_memory_is_given_as_it_is_rounded(peak):
    source = "import torch\nkept = torch.empty(33 << 20, dtype=torch.uint8, pin_memory=True)"
    found = peak(source, prelude="")
    assert (found["fits"], found["pinned_bytes"]) == (True, 64 * MIB)
    assert found["host_peak_bytes"] > 64 * MIB


@pytest.mark.long
def test_cpu_counts_what_is_no_tensor(peak):
    source = "import torch\ndata = b'x' * (400 << 20)\ntorch.ones(9)\ndel data"
    found = peak(source, prelude="", device="cpu", capacity=300 * MIB)
    assert found["fits"] is False
    assert 350 * MIB < found["peak_bytes"] < found["host_peak_bytes"] == found["needed_bytes"]


@pytest.mark.long
def test_the_fullest_gpu_of_a_process_is_followed(peak):
    source = """\
        head = torch.nn.Linear(1 << 18, 64, bias=False).to("cuda:2")
        for _ in range(5):
            head(model(torch.ones(1, 4).cuda()).to("cuda:2")).sum().backward()
    """
    found = peak(source, gpus=4)
    assert (found["gpus"], found["gpu"], found["categories"]["parameters"]) == (4, 2, 64 * MIB)
    assert (found["phase"], found["estimate"]) == ("backward", False)


@pytest.mark.long
@pytest.mark.parametrize(
    ("source", "said"),
    [
        ("if torch.cuda.device_count() < 2: print('It takes two.')", '"It takes two."; if it'),
        ("assert torch.cuda.device_count() > 1, 'needs 2 GPUs'", "pass --gpus N"),
        ("x = torch.ones(9).cuda(); x[: x.long().sum()]", "cannot tell whether it fits"),
    ],
)
def test_no_answer_exits_125_with_the_way_out(real_release, capsys, source, said):
    Path("train.py").write_text(f"import torch\n{source}")
    assert main(["peak", "train.py", "--device", "nullcuda", "--torch", real_release]) == 125
    assert said in " ".join(capsys.readouterr().out.split())


@pytest.mark.long
@pytest.mark.parametrize("wrap", ["DistributedDataParallel", "fully_shard"])
def test_every_rank_is_awaited_and_its_parts_are_named(real_release, capsys, wrap):
    source = f"""\
        import os, time, torch
        from torch.distributed.fsdp import fully_shard
        from torch.nn.parallel import DistributedDataParallel
        rank = int(os.environ["RANK"])
        torch.ones(1, device="cuda")
        torch.cuda.set_device(rank)
        torch.distributed.init_process_group("nccl")
        model = {wrap}(torch.nn.Linear(4096, 4096, bias=False).cuda())
        time.sleep(4 * bool(rank))
        while True:
            model(torch.ones(1 + rank * 2000, 4096, device="cuda")).sum().backward()
    """
    Path("ranks.py").write_text(textwrap.dedent(source))
    words = f"peak --json --device nullcuda --torch {real_release} --budget 0.5 -- torchrun"
    assert main([*words.split(), "--nproc-per-node", "4", "ranks.py"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert (found["gpus"], found["gpu"], len(found["processes"])) == (4, 3, 2)
    assert found["categories"]["other"] < 20 * MIB
    names = {each["name"] for each in found["tensors"]}
    assert ("DDP's buckets" if "Data" in wrap else "gradients that FSDP reduces") in names


def test_optimizers_that_step_inside_backward_make_one_step_of_the_pass(peak):
    answer = peak(
        """
        start = torch.empty(1, device="cuda", requires_grad=True)
        layers = torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(20))).cuda()
        for each in layers.parameters():
            optimizer = torch.optim.SGD([each], lr=1)
            each.register_post_accumulate_grad_hook(lambda _, own=optimizer: own.step())
        for _ in range(4):
            layers(start.expand(1 << 24).sin()[:4]).sum().backward()
        """
    )
    assert (answer["step_source"], answer["steps"], answer["fits"]) == ("optimizer", 4, True)
    assert answer["phase"] == "backward"
