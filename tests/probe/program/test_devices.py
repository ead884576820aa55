"""A program runs on the machine as it is, and the result names the device that it took."""

import json
import os
import resource
import subprocess
import sys
from pathlib import Path

import pytest
from fake_torch import add_cuda, extend_torch
from released.outside import PYTHON, User

from torchleak.environments import cache, gpu_driver
from torchleak.measuring import process_tree
from torchleak.measuring.measurer import Measurer
from torchleak.measuring.request import Request
from torchleak.support.units import GIB, MIB
from torchleak.targets.load import load_target
from torchleak.trace.model import Limits

SCRIPT = ("train.py", "--python", sys.executable)
USUAL_IDIOM = """
    from parts import *
    on_gpu = torch.cuda.is_available()
    for step in range(9000):
        train()
        if on_gpu: torch.cuda.allocate(4096)
"""


@pytest.fixture
def program(project):
    add_cuda(Path("site-packages/torch"))
    return lambda source, **files: project({"train.py": source, **files})


def about_cuda(answer):
    return [note for note in answer["notes"] if "asked for CUDA" in note]


def test_a_leak_on_the_gpu_is_measured_and_stored_under_its_name(program, check):
    program(USUAL_IDIOM)
    answer = check(*SCRIPT, GPUS="1")
    assert (answer["device"], answer["counter"]) == ("cuda", "device_allocated")
    assert (answer["bytes_per_step"], about_cuda(answer)) == (4096, [])
    (records,) = Path("cache/records").rglob("*.jsonl")
    assert json.loads(records.read_text())["device"] == "cuda"


@pytest.mark.parametrize(
    ("options", "gpus", "why"),
    [((), "0", "there is none"), (("--device=cpu",), "1", "--device cpu hides")],
)
def test_without_a_gpu_the_result_says_what_was_not_measured(program, check, options, gpus, why):
    program(USUAL_IDIOM)
    answer = check(*SCRIPT, *options, GPUS=gpus)
    (note,) = about_cuda(answer)
    assert (answer["verdict"], answer["device"]) == ("clean", "cpu")
    assert all(words in note for words in ("train.py:3", why, "--device nullcuda"))


@pytest.mark.parametrize(
    ("line", "has_asked"),
    [
        ("torch.cuda.device_count()", True),
        ("import framework; framework.choose()", True),
        ("try: torch.cuda.allocate(1)\nexcept RuntimeError: pass", True),
        ("import framework; torch.manual_seed(0)", False),
    ],
    ids=["count", "a framework", "a caught error", "only torch and an import"],
)
def test_whose_question_counts(program, check, line, has_asked):
    framework = "import torch\ndef choose(): return torch.cuda.is_available()\nchoose()"
    source = f"from parts import *\n{line}\nfor step in range(300): train()"
    program(source, **{"site-packages/framework.py": framework})
    assert bool(about_cuda(check(*SCRIPT))) == has_asked


@pytest.mark.parametrize(
    "line",
    [
        "torch.cuda.allocate(1)",
        "raise ValueError('ProcessGroupNCCL is only supported with GPUs, no GPUs found!')",
    ],
)
def test_a_program_that_needs_cuda_is_told_of_nullcuda(program, check, line):
    program(f"import torch\n{line}")
    answer = check(*SCRIPT)
    assert (answer["verdict"], answer["device"]) == ("unsupported", "cpu")
    assert "--device nullcuda" in answer["reason"]


@pytest.mark.parametrize(("size", "verdict"), [(4096, "leak"), (0, "clean")])
def test_a_program_that_comes_to_the_gpu_in_mid_loop(program, check, size, verdict):
    program(f"""
        from parts import *
        for step in range(9000):
            train()
            if step >= 20: torch.cuda.allocate({size} if step > 20 else 512)
    """)
    answer = check(*SCRIPT, GPUS="1")
    assert (answer["device"], answer["verdict"]) == ("cuda", verdict)
    assert answer["bytes_per_step"] == size


def test_a_program_that_only_looks_at_the_gpu_runs_on_cpu(program, check):
    program("from parts import *\ntorch.cuda._lazy_init()\nfor step in range(300): train()")
    answer = check(*SCRIPT, GPUS="1")
    assert (answer["verdict"], answer["device"], about_cuda(answer)) == ("clean", "cpu", [])


def test_ranks_on_different_devices(program, check):
    program("""
        from parts import *
        while True:
            train()
            time.sleep(0.002)
            torch.cuda.allocate(4096) if os.environ["RANK"] == "1" else None
    """)
    command = "RANK=0 python train.py & RANK=1 python train.py; wait"
    answer = check("--", "sh", "-c", command, GPUS="1")
    assert (answer["device"], answer["bytes_per_step"]) == ("cuda", 4096)
    assert [process["device"] for process in answer["processes"]] == ["cpu", "cuda"]


@pytest.mark.parametrize(("gpus", "device"), [("1", "cuda"), ("0", "cpu")])
def test_watch_names_the_device(program, gpus, device):
    program(USUAL_IDIOM)
    command = ["torchleak", "watch", "--device=auto", "--report=job.json", "--", "python"]
    variables = {**os.environ, "GPUS": gpus}
    subprocess.run([sys.executable, "-m", *command, "train.py"], env=variables, check=True)
    assert json.loads(Path("job.json").read_text())["device"] == device


@pytest.mark.parametrize(("value", "verdict"), [("1", "unsupported"), ("0", "leak")])
def test_an_allocator_that_counts_nothing_is_not_read_as_clean(program, check, value, verdict):
    program(USUAL_IDIOM)
    on_gpu = "def empty(n, device=0, on_host=empty, **k): return cuda.allocate(n) if device else "
    extend_torch(Path("site-packages/torch"), on_gpu + "on_host(n, **k)")
    answer = check(*SCRIPT, GPUS="1", PYTORCH_NO_CUDA_MEMORY_CACHING=value)
    assert answer["verdict"] == verdict
    assert ("PYTORCH_NO_CUDA_MEMORY_CACHING" in answer["reason"]) == (value == "1")


def test_a_gpu_that_cannot_be_hidden_is_not_called_cpu(program, check):
    program(USUAL_IDIOM)
    answer = check(*SCRIPT, "--device=cpu", GPUS="1", ROCM="1")
    assert (answer["verdict"], answer["device"]) == ("leak", "cuda")
    assert any("could not hide cuda" in note for note in answer["notes"])


def test_variables_and_limits_are_those_of_a_plain_run(program, check, monkeypatch):
    names = ["CUDA_VISIBLE_DEVICES", "TORCH_FR_BUFFER_SIZE", "MKL_NUM_THREADS"]
    names += ["OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS"]
    for name in names:
        monkeypatch.delenv(name, raising=False)
    program(f"""
        import resource
        from parts import *
        raise KeyError(*map(os.environ.get, {names}), resource.getrlimit(resource.RLIMIT_NOFILE)[0])
    """)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (250, limits[1]))
    try:
        own = check(*SCRIPT, OMP_NUM_THREADS="8", TORCH_NCCL_TRACE_BUFFER_SIZE="50")
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert "(None, None, None, None, '8', 250)" in own["reason"]
    assert "(None, '0', '3', '3', '3'," in check(*SCRIPT, "--threads=3")["reason"]


def test_a_scenario_keeps_one_thread_and_says_so(program, check):
    program("import os\ndef step(): assert os.environ['OMP_NUM_THREADS'] == '1'")
    answer = check(*SCRIPT, "--device=auto", OMP_NUM_THREADS="8")
    assert (answer["verdict"], answer["device"]) == ("clean", "cpu")
    assert "OMP_NUM_THREADS is 1 while measuring, not your 8" in answer["stderr"]


@pytest.mark.parametrize(("driver", "build"), [(True, "full"), (False, "lean")])
def test_a_release_can_use_the_machines_driver(tmp_path, monkeypatch, driver, build):
    monkeypatch.setenv("TORCHLEAK_CACHE", str(tmp_path))
    monkeypatch.delenv("TORCHLEAK_FULL_INSTALL", raising=False)
    monkeypatch.setattr(gpu_driver, "has_nvidia_driver", lambda: driver)
    monkeypatch.setattr(cache, "this_platform", lambda: "linux-x86_64")
    assert cache._choose_build("2.8.0", "auto") == build
    assert cache._choose_build("2.8.0", "cpu") == "lean"


@pytest.mark.skipif(sys.platform != "linux", reason="a Mac goes by the footprint")
@pytest.mark.parametrize(("left", "verdict"), [(GIB, "clean"), (MIB, "error")])
def test_the_default_cap_stops_only_what_fills_the_machine(program, monkeypatch, left, verdict):
    program(f"""
        from parts import *
        ballast = b"x" * (150 << 20)
        open("loaded", "w")
        time.sleep({0.2 if verdict == "clean" else 60})
        for step in range(300): train()
    """)
    monkeypatch.setattr(process_tree, "machine_memory", lambda: 200 * MIB)
    monkeypatch.setattr(
        process_tree,
        "_left_before_the_oom_killer",
        lambda: left if os.path.exists("loaded") else 2 * GIB,
    )
    with Measurer(Path(sys.executable)) as measurer:
        request = Request(load_target("train.py"), limits=Limits(max_steps=100))
        record = measurer.verdict(request).record
    assert record.verdict == verdict
    assert ("machine's memory" in record.reason) == (verdict == "error")


@pytest.fixture
def releases(tmp_path):
    """Three releases with a GPU. The program leaks there from the second on."""
    user = User(tmp_path, tmp_path)
    for release in ("2.6.0", "2.7.0", "2.8.0"):
        site = user.install(release).parents[1] / f"lib/python{PYTHON}/site-packages"
        add_cuda(site / "torch")
    user.environment["GPUS"] = "1"
    source = """
        import os, torch
        if torch.__version__ == os.environ.get("NEEDS_NEWER_DRIVER"): os.environ["GPUS"] = "0"
        on_gpu = torch.cuda.is_available()
        for step in range(9000):
            if on_gpu: torch.cuda.allocate(4096 * (torch.__version__ > "2.6.0" or step == 0))
    """
    user.write(source)
    options = ("case.py", "--torch=2.6.0,2.7.0,2.8.0", "--steps=100", "--every=release")
    return user, lambda: user.json("bisect", *options)


def test_bisect_names_the_gpu_and_reuses_its_verdicts(releases):
    _, bisect = releases
    first, second = bisect(), bisect()
    assert (first["device"], first["introduced"]) == (second["device"], second["introduced"])
    assert (first["device"], first["introduced"]) == ("cuda", "2.7.0")
    assert (len(first["reused"]), len(second["reused"])) == (0, 3)


@pytest.mark.parametrize("release", ["2.6.0", "2.8.0"])
def test_a_release_that_cannot_use_the_gpu_is_no_fix(releases, release):
    user, bisect = releases
    user.environment["NEEDS_NEWER_DRIVER"] = release
    answer = bisect()
    assert (answer["device"], answer["tested"][release]) == ("cuda", "unsupported")


def test_bisect_says_that_cuda_was_missed(releases):
    user, bisect = releases
    user.environment["GPUS"] = "0"
    answer = bisect()
    assert (answer["device"], len(about_cuda(answer))) == ("cpu", 1)
