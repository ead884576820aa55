"""On a real release: a device that fills up, and a DataLoader's workers."""

import json
from pathlib import Path

import pytest

from torchleak import nullcuda
from torchleak.cli.main import main
from torchleak.support.units import MIB

pytestmark = pytest.mark.real_torch


@pytest.mark.skipif(bool(nullcuda.why_unavailable(None)), reason="needs nullcuda")
def test_a_device_that_fills_up_is_foretold_and_its_cache_is_left_alone(watch, real_release):
    source = """
        import time, torch
        for _ in range(30):
            torch.nn.Identity()(0)
        print(torch.cuda.is_initialized())
        torch.cuda.empty_cache = torch.cuda.synchronize = lambda *_: print("disturbed")
        model, kept = torch.nn.Identity(), []
        while True:
            kept.append(model(torch.empty(4 << 20, dtype=torch.uint8, device="cuda")))
            time.sleep(0.06)
    """
    options = "--torch", real_release, "--device", "nullcuda", "--capacity", "240MiB"
    done = watch.run(source, *options, command=("python", "job.py"))
    assert (done.returncode, done.stdout) == (1, "False\n")
    assert 0 < done.stderr.find("the device is full in about") < done.stderr.find("out of memory")
    report = watch.report
    assert (report["verdict"], report["counter"]) == ("leak", "device_allocated")
    assert (report["step_source"], report["bytes_per_step"]) == ("model", 4 * MIB)


@pytest.mark.long
@pytest.mark.parametrize("size", [0, MIB])
def test_workers_count_for_their_parent(watch, real_release, size):
    source = f"""
        import torch
        class Data(torch.utils.data.Dataset):
            kept = []
            def __len__(self):
                return 400
            def __getitem__(self, index):
                self.kept.append(bytearray({size}))
                return torch.randn(8)
        torch.set_num_threads(1)
        model, losses = torch.nn.Linear(8, 1), []
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for batch in torch.utils.data.DataLoader(Data(), num_workers=2):
            optimizer.zero_grad()
            (loss := model(batch).square().mean()).backward()
            optimizer.step()
            losses.append(loss.item())
    """
    done = watch.run(source, "--torch", real_release, command=("python", "job.py"))
    (process,) = watch.report["processes"]
    assert (done.returncode, process["step_source"]) == (0, "optimizer")
    assert process["bytes_per_step"] == pytest.approx(size, rel=0.1)
    assert ("children grew" in done.stderr, "torchleak" in done.stderr) == (bool(size), bool(size))


@pytest.mark.long
def test_modules_are_unhooked_in_training_and_hooked_again_after_it(watch, real_release):
    source = """
        import time, torch
        model, hook, kept = torch.nn.Linear(8, 1), torch.nn.Module.__call__, []
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for _ in range(30):
            model(torch.ones(8)).backward()
            optimizer.step()
        print(torch.nn.Module.__call__ is hook)
        for _ in range(120):
            model(torch.ones(8))
            kept.append(bytearray(1 << 20))
            time.sleep(0.05)
        print(torch.nn.Module.__call__ is hook)
    """
    done = watch.run(source, "--torch", real_release, command=("python", "job.py"))
    assert done.stdout.split() == ["False", "True"]
    assert watch.report["step_source"] == "model"
    assert watch.report["bytes_per_step"] == pytest.approx(MIB, rel=0.1)


@pytest.mark.skipif(bool(nullcuda.why_unavailable(None)), reason="needs nullcuda")
def test_a_refusal_is_looked_at_before_the_program_tidies_up(watch, real_release):
    source = """
        import torch
        weight, losses = torch.ones(1 << 20, device="cuda", requires_grad=True), []
        from torch.autograd.graph import saved_tensors_hooks
        with saved_tensors_hooks(lambda tensor: 0, lambda packed: print("unpacked")):
            hooked = weight.exp().sum()
        try:
            while True:
                losses.append(weight.exp().sum())
        except torch.cuda.OutOfMemoryError:
            losses.clear()
            print(torch.cuda.memory_allocated() >> 20)
            raise
    """
    options = "--torch", real_release, "--device", "nullcuda", "--capacity", "200MiB"
    done = watch.run(source, *options, command=("python", "job.py"))
    assert (done.stdout, "Warning" in done.stderr) == ("4\n", False)
    assert "A request for 20 MiB failed at job.py:9." in done.stderr
    largest = watch.report["holders"][0]
    assert largest["chain"][0] == "losses" and largest["has_graph"]
    assert largest["counter"] == "device_allocated" and largest["bytes"] > 160 * MIB


@pytest.mark.skipif(bool(nullcuda.why_unavailable(None)), reason="needs nullcuda")
def test_no_other_look_holds_what_is_freed_for_a_second_try(watch, real_release):
    source = """
        import os, time, torch
        from torchleak.protocol import looks
        def gibibytes(count):
            return torch.empty(count << 28, device="cuda")
        folder = os.environ["TORCHLEAK_PROBE"]
        kept = [gibibytes(2)]
        question = looks.question_file(folder, os.getpid(), "watch")
        looks.leave(question, looks.LookWanted(100_000))
        try:
            gibibytes(3)
        except torch.cuda.OutOfMemoryError:
            time.sleep(0.03)
            kept.clear()
        print(gibibytes(3).nbytes >> 30)
    """
    options = "--torch", real_release, "--device", "nullcuda", "--capacity", "4GiB"
    done = watch.run(source, *options, command=("python", "job.py"))
    assert (done.returncode, done.stdout) == (0, "3\n")
    assert watch.report["holders"][0]["chain"][0] == "kept"


@pytest.mark.long
def test_one_ranks_look_makes_no_other_time_out(watch, real_release, capsys):
    source = """
        import datetime, os, time, torch
        if os.environ["RANK"] == "0":
            records = [{"name": str(n), "scores": [n + 0.5]} for n in range(1_500_000)]
            print(os.getpid(), flush=True)
        torch.distributed.init_process_group("gloo")
        group = torch.distributed.new_group(timeout=datetime.timedelta(seconds=6))
        model, is_over = torch.nn.Identity(), torch.zeros(1)
        while not is_over:
            model(is_over.fill_(os.path.exists("end")))
            torch.distributed.all_reduce(is_over, group=group)
            time.sleep(0.02)
    """
    launcher = "python -m torch.distributed.run --standalone --nproc-per-node=2 job.py"
    process = watch.start(source, "--torch", real_release, command=launcher.split())
    pid = process.stdout.readline().strip()
    try:
        watch.wait_for(lambda report: report["step_source"] == "model")
        assert main(["explain", "--pid", pid, "--json"]) == 0
    finally:
        Path("end").touch()  # the ranks have sessions of their own, which the fixture cannot end
    assert json.loads(capsys.readouterr().out)["holders"][0]["chain"][0] == "records"
    said = process.communicate()[1]
    assert process.returncode == 0, said
