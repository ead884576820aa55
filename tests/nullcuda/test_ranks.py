"""Distributed jobs on nullcuda, of which only a few ranks run."""

import json
import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from torchleak.probe.nullcuda import launchers, ranks
from torchleak.probe.nullcuda.named_ranks import ranks_named_in
from torchleak.probe.nullcuda.ranks import Ranks
from torchleak.protocol.gpus import GPUS_VARIABLE
from torchleak.support.units import KIB, MIB

real = pytest.mark.real_torch
long = pytest.mark.long
WORKLOADS = Path(__file__).with_name("rank_workloads.py")

# Weights and gradients, DDP's buckets, and Adam's two moments; each over the ranks that share it.
SETS_OF_WEIGHTS = {
    "ddp": 5,
    "ddp_on_gloo": 5,
    "zero": 3 + 2 / 8,
    "fsdp1": 4 / 8,
    "fsdp2": 4 / 8,
    "hybrid": 4 / 4,
    "tensor_parallel": 4 / 8,
    "both": 4 / 8,
}
TRAINING = """
import os, sys, torch, torch.distributed as dist, torch.multiprocessing as mp
kept = []
def train(rank, local, count):
    torch.cuda.set_device(local)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(512, 512).cuda())
    while True:
        output = model(torch.ones(64 if rank < count - 1 else int(sys.argv[2]), 512, device="cuda"))
        output.sum().backward()
        if sys.argv[1] == "leaks" and rank == count - 1:
            kept.append(output.detach())
def spawned(rank, count):
    dist.init_process_group("nccl", "tcp://127.0.0.1:1", rank=rank, world_size=count)
    train(rank, rank, count)
if __name__ == "__main__" and "RANK" in os.environ:
    dist.init_process_group("nccl")
    train(dist.get_rank(), int(os.environ["LOCAL_RANK"]), dist.get_world_size())
elif __name__ == "__main__":
    mp.spawn(spawned, (torch.cuda.device_count(),), torch.cuda.device_count())
"""


@pytest.fixture
def torchleak(real_release):
    def run(command, *words):
        Path("train.py").write_text(TRAINING)
        words = [command, f"--torch={real_release}", "--device=nullcuda", *map(str, words)]
        return subprocess.run(
            [sys.executable, "-m", "torchleak", *words], capture_output=True, text=True, timeout=400
        )

    return run


@pytest.fixture
def results(torchleak):
    """Of each workload, by rank."""

    def run(launch, *names, options=()):
        done = torchleak("watch", *options, "--", "torchrun", *launch.split(), WORKLOADS, *names)
        assert done.returncode == 0, done.stderr
        found = {name: {} for name in names}
        for name, rank, result in map(json.loads, done.stdout.splitlines()):
            found[name][rank] = result
        return found

    return run


@real
def test_the_first_and_the_last_rank_run_and_agree(results):
    found = results("--nproc-per-node 8", "place", "values", "objects", "fsdp2", "ddp_on_the_host")
    assert found["place"] == {0: [8, 8, 0, 0, 8], 7: [8, 8, 7, 0, 8]}
    assert found["values"] == dict.fromkeys((0, 7), [24, 5.0, [41] * 8])  # noqa: RUF024
    assert found["objects"][0] == found["objects"][7] == [True, [{"name": "run"}], "x" * 8, 10]
    assert found["fsdp2"] == {0: 0.5, 7: 0.5}
    assert "use --device cpu" in found["ddp_on_the_host"][0]


@real
@long
def test_each_way_of_sharing_holds_what_arithmetic_says(results):
    found = results("--nproc-per-node 8", *SETS_OF_WEIGHTS, "checkpoint")
    assert found.pop("checkpoint") == {0: "saved", 7: "saved"}
    assert found == {name: {0: sets, 7: sets} for name, sets in SETS_OF_WEIGHTS.items()}


@real
@long
def test_a_rank_is_woken_when_only_it_can_answer(results):
    found = results("--nproc-per-node 8", "from_the_middle")
    assert found["from_the_middle"] == {0: [3], 3: [3], 7: [3]}
    assert results("--nproc-per-node 3", "pipeline")["pipeline"] == dict.fromkeys(range(3), True)


@real
@long
@pytest.mark.parametrize(
    ("launch", "options"),
    [
        ("--nproc-per-node gpu", ["--gpus=128"]),
        ("--nproc-per-node 128", []),
        ("--nnodes 16 --nproc-per-node 8 --master-addr 127.0.0.2", []),
    ],
)
def test_many_machines_are_played_on_this_one(results, launch, options):
    found = results(launch, "place", options=options)["place"]
    assert found == {0: [128, 8, 0, 0, 8], 127: [128, 8, 7, 15, 8]}


@real
@long
@pytest.mark.parametrize("launcher", ["python", "torchrun --nproc-per-node 4"])
def test_a_leak_in_the_last_rank_alone_is_found(torchleak, launcher):
    command = [*launcher.split(), "train.py", "leaks", 64]
    found = json.loads(
        torchleak("check", "--gpus=4", "--steps=60", "--json", "--", *command).stdout
    )
    assert (found["verdict"], found["bytes_per_step"]) == ("leak", 128 * KIB)
    leaks = {each["rank"]: each["verdict"] == "leak" for each in found["processes"]}
    assert leaks == {0: False, 3: True}
    assert "Of 4 ranks, ranks 0 and 3 were simulated" in " ".join(found["notes"])


@real
@long
def test_the_peak_is_the_fullest_ranks(torchleak):
    command = ["torchrun", "--nproc-per-node=8", "train.py", "healthy", 512 * KIB]
    found = json.loads(torchleak("peak", "--gpus=64", "--json", "--", *command).stdout)
    assert (found["gpus"], found["fits"]) == (64, True) and found["peak_bytes"] > 2048 * MIB


@real
@long
def test_a_rank_that_the_program_singles_out_is_counted(torchleak):
    extra = "    extra = torch.ones(2**30 if rank == 2 else 1, device='cuda')\n    while True:\n"
    store = (
        '    store = dist.TCPStore("127.0.0.1", 0, 6, True)\n    dist.init_process_group("nccl")'
    )
    source = TRAINING.replace("    while True:\n", extra)
    Path("uneven.py").write_text(source.replace('    dist.init_process_group("nccl")', store))
    command = ["torchrun", "--nproc-per-node=6", "uneven.py", "healthy", 64]
    found = json.loads(torchleak("peak", "--json", "--", *command).stdout)
    assert found["peak_bytes"] > 4096 * MIB
    assert "ranks 0, 2 and 5 were simulated" in " ".join(found["notes"])


PIPELINE = """
import sys, torch, torch.distributed as dist
dist.init_process_group("nccl")
stage, stages = dist.get_rank(), dist.get_world_size()
layer = torch.nn.Linear(4096, 4096 * min(1 + stage, stages - stage), False, "cuda")
while True:
    batch = torch.ones(8, 4096, device="cuda")
    if stage:
        dist.recv(batch, stage - 1)
    layer(batch).sum().backward()
    if stage + 1 < stages:
        dist.batch_isend_irecv([dist.P2POp(dist.isend, batch, stage + 1)])[0].wait()
"""


@real
@long
def test_every_stage_of_a_pipeline_counts_or_nothing_is_promised(torchleak):
    Path("stages.py").write_text(PIPELINE)

    def peak(*options):
        command = ["torchrun", "--nproc-per-node=5", "stages.py"]
        return json.loads(torchleak("peak", "--json", *options, "--", *command).stdout)

    whole = peak()
    assert (whole["fits"], whole["categories"]["parameters"]) == (True, 192 * MIB)
    assert "Of 5 ranks, ranks 0, 1, 2, 3 and 4 were simulated." in whole["notes"]
    longer = peak("--gpus=20")
    assert longer["fits"] is None and "no process for rank" in " ".join(longer["unsure"])


FILLING = """
import sys, torch, torch.distributed as dist, torch.multiprocessing as mp
def fill(rank):
    torch.cuda.set_device(rank)
    dist.init_process_group("nccl", "tcp://127.0.0.1:1", rank=rank, world_size=2)
    flag = torch.ones(1, device="cuda")
    dist.all_reduce(flag)
    for keeps in (False, False, True):
        group = dist.new_group()
        dist.all_reduce(flag, group=group)
        keeps or dist.destroy_process_group(group)
    torch.empty(15_600 << 20, dtype=torch.uint8, device="cuda")
    dist.destroy_process_group()
if __name__ == "__main__":
    mp.spawn(fill, (), 2)
"""


@real
@long
def test_the_buffers_of_each_live_communicator_are_set_aside(torchleak):
    Path("fill.py").write_text(FILLING)

    def peak(*options):
        done = torchleak("peak", "--json", "--gpus=2", *options, "--", "python", "fill.py")
        return json.loads(done.stdout)

    usual, chosen = peak(), peak("--context=512MiB")
    assert (usual["fits"], usual["nccl_bytes"]) == (False, 2 * 256 * MIB)
    assert usual["shortfall_bytes"] == pytest.approx((15_600 + 1024 - 16_384) * MIB, abs=MIB)
    assert (chosen["fits"], chosen["nccl_bytes"]) == (True, 0)
    assert sorted(each["rank"] for each in chosen["processes"]) == [0, 1]


@pytest.mark.parametrize(
    ("test", "named"),
    [
        ("rank == 3", [3]),
        ("2 != dist.get_rank()", [2]),
        ("args.local_rank in (0, 1, 4, 7, 9)", [1, 4]),
        ("os.environ['RANK'] == '5'", [5]),
        ("rank % 4 == 1", [1]),
        ("accelerator.process_index == 1", [1]),
        ("0 < rank < world_size - 1", [1]),
        ("rank >= 2 and rank < 5", [2, 3]),
        ("rank > 0 and step > 3", []),
        ("[64, 512, 512, 64, 1024, 64, 8, 8][rank]", [1, 4]),
        ("{0: 'a', 3: 'b', 5: 'a'}[dist.get_rank()]", [3]),
        ("config.widths[args.rank] or shards[rank] or widths[0]", [2]),
        ("rank == 0 and step == 3", []),
        ("frank == 3 or rank == True or rank > 1.5", []),
    ],
)
def test_which_ranks_a_source_singles_out(tmp_path, test, named):
    (tmp_path / "train.py").write_text(f"widths = (1, 1, 9)\nif {test}: pass\n")
    assert ranks_named_in([str(tmp_path / "train.py"), sys.executable], 8) == named


@real
@long
def test_more_ranks_than_gpus_is_named(torchleak):
    command = ["torchrun", "--nproc-per-node=4", "train.py", "healthy", 64]
    done = torchleak("check", "--gpus=2", "--", *command)
    assert done.returncode == 125 and "raise --gpus" in done.stdout


@pytest.mark.parametrize(
    ("asked", "workers", "machines", "meant"),
    [("", 8, 1, 8), ("", 4, 3, 12), ("8", 2, 1, 2), ("64", 8, 1, 64), ("64", 8, 2, 16)],
)
def test_how_many_ranks_torchrun_stands_for(monkeypatch, asked, workers, machines, meant):
    monkeypatch.setenv(GPUS_VARIABLE, asked)
    assert launchers._ranks_meant(workers, machines) == meant


def test_a_rank_that_wakes_late_hears_all_that_was_sent(tmp_path):
    first, middle = (Ranks.take_seat(str(tmp_path), 4, seat) for seat in (0, 1))
    first.play(0)
    first.send("news", b"one")
    first.send("news", b"")

    def wake():
        middle.sleep_until_needed(range(1, 3))
        middle.send("echo", repr([middle.receive(0, "news") for _ in range(2)]).encode())

    threading.Thread(target=wake, daemon=True).start()
    assert (first.receive(2, "echo"), middle.rank) == (b"[b'one', b'']", 2)


def test_a_rank_that_was_never_started_is_given_up_on(tmp_path, monkeypatch):
    monkeypatch.setattr(ranks, "_SECONDS_TO_TURN_UP", 0.01)
    alone = Ranks.take_seat(str(tmp_path), 8, 5)
    alone.sleep_until_needed({5})
    assert (alone.rank, alone.receive(0, "news")) == (5, None)


def test_a_second_launch_hears_nothing_of_the_first(tmp_path):
    folders = [Ranks.take_seat(str(tmp_path), 2, seat).folder for seat in (0, 1, 0, 1)]
    assert [os.path.basename(folder)[-1] for folder in folders] == ["0", "0", "1", "1"]
