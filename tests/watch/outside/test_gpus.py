"""Device memory from outside: on a stand-in for NVML, and of a C++ program on nullcuda."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from torchleak import nullcuda
from torchleak.environments.standins import compile_library
from torchleak.probe.nvml import Nvml
from torchleak.support.units import MIB
from torchleak.watch.outside.gpus import Gpus, GpuUse

ON_THE_HOST = 2**22 + 5  # no process can have this id


@pytest.mark.parametrize(
    ("first", "second", "use"),
    [
        ("{OWN, 700}, {1, 9000}", "{OWN, 800}", GpuUse("cuda", 1500, 2000)),
        (f"{{{ON_THE_HOST}, 700}}", "{0}", GpuUse("cuda", 700, 1000)),
        (f"{{{ON_THE_HOST}, 700}}", f"{{{ON_THE_HOST + 1}, 700}}", None),
        ("{1, 9000}", "{0}", None),
    ],
    ids=["beside another", "alone in a container", "not alone in a container", "only another"],
)
def test_the_drivers_figure_for_one_process(tmp_path, monkeypatch, first, second, use):
    source = f"""
        #define OWN {os.getpid()}
        typedef struct {{ unsigned pid; unsigned long long used; unsigned gpu, compute; }} process;
        process gpus[2][3] = {{ {{ {first} }}, {{ {second} }} }};
        int nvmlInit_v2(void) {{ return 0; }}
        int nvmlDeviceGetCount_v2(unsigned *count) {{ *count = 2; return 0; }}
        int nvmlDeviceGetHandleByIndex_v2(unsigned n, void **gpu) {{ *gpu = gpus[n]; return 0; }}
        int nvmlDeviceGetComputeRunningProcesses_v2(process *gpu, unsigned *count, process *out) {{
            for (*count = 0; gpu->pid; ++*count) *out++ = *gpu++;
            return 0;
        }}
        int nvmlDeviceGetMemoryInfo(void *gpu, unsigned long long *total_free_used) {{
            total_free_used[1] = gpu == gpus[0] ? 1000 : 2000;
            return 0;
        }}
    """
    compile_library(library := tmp_path / "libnvml.so", source, {}, [])
    monkeypatch.setattr("torchleak.watch.outside.gpus.Nvml", lambda: Nvml(str(library)))
    monkeypatch.setattr("torchleak.watch.outside.gpus._CUDA_DEVICE", str(library))
    gpus = Gpus()
    gpus.look_for(os.getpid())
    assert gpus.read() == {}  # it has not started CUDA
    with library.open():
        gpus.look_for(os.getpid())
    assert gpus.read().get(os.getpid()) == use


@pytest.fixture(scope="module")
def lost_handle(real_python, tmp_path_factory):
    if nullcuda.why_unavailable(None) or not shutil.which("c++"):
        pytest.skip("needs nullcuda and a C++ compiler")
    (torch,) = real_python.parents[1].glob("lib/python*/site-packages/torch")
    ask = [real_python, "-c", "import torch; print(int(torch.compiled_with_cxx11_abi()))"]
    abi = subprocess.run(ask, check=True, capture_output=True, text=True).stdout.strip()
    program = tmp_path_factory.mktemp("native") / "lost_handle"
    words = ["c++", "-std=c++20", f"-D_GLIBCXX_USE_CXX11_ABI={abi}", f"-I{torch}/include"]
    words += [Path(__file__).with_name("lost_handle.cpp"), "-o", program, f"-L{torch}/lib"]
    words += [f"-Wl,-rpath,{torch}/lib,--no-as-needed,--allow-shlib-undefined"]
    subprocess.run([*words, "-ltorch_cpu", "-ltorch_cuda", "-lc10"], check=True)
    return str(program)


@pytest.fixture
def on_nullcuda(real_release):
    return "--torch", real_release, "--device", "nullcuda", "--capacity", "256MiB"


@pytest.mark.long
@pytest.mark.real_torch
def test_a_binding_that_loses_a_handle_is_foretold_to_fill_the_device(
    watch, lost_handle, on_nullcuda
):
    done = watch.run("", *on_nullcuda, "--budget", "2", command=(lost_handle, "lose", "9999"))
    assert done.returncode == 1
    assert 0 < done.stderr.find("the device is full in about") < done.stderr.find("out of memory")
    report = watch.report
    assert (report["verdict"], report["counter"]) == ("leak", "device_used")
    assert (report["device"], report["step_source"]) == ("nullcuda", "time")
    assert report["curve"][-1][1] == pytest.approx(256 * MIB, rel=0.02)
    (began, _), *_, (ended, _) = (point for point in report["curve"] if point[1])
    assert report["bytes_per_second"] == pytest.approx(256 * MIB / (ended - began), rel=0.5)


@pytest.mark.long
@pytest.mark.real_torch
def test_one_that_disposes_of_it_is_healthy(watch, lost_handle, on_nullcuda):
    done = watch.run("", *on_nullcuda, command=(lost_handle, "dispose", "2500"))
    assert (done.returncode, done.stderr) == (0, "")
    assert watch.report["verdict"] in ("clean", "bounded") and watch.report["device"] == "nullcuda"
