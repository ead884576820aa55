"""The counters of a real GPU, on stand-ins for torch.cuda and for NVIDIA's libraries."""

import os
import sys
import threading
from types import SimpleNamespace

import pytest

from torchleak.environments import gpu_driver
from torchleak.environments.standins import compile_library
from torchleak.measuring.devices import why_absent
from torchleak.probe import captures
from torchleak.probe.devices import DeviceAbsent, open_device
from torchleak.probe.nvml import Nvml
from torchleak.probe.segments import allocator_segments
from torchleak.probe.watch.gauge import Gauge
from torchleak.support.allocator_settings import with_expandable_segments
from torchleak.support.units import GIB, MIB


class EightGpus:
    def __init__(self):
        class CUDAGraph:
            def capture_begin(self):
                pass

            def capture_end(self):
                pass

        self.CUDAGraph, self.backend = CUDAGraph, "native"
        self.held, self.touched, self.questions = {}, [], 0
        self.synchronize = self.reset_peak_memory_stats = self.get_device_name = self.touched.append

    def is_initialized(self):
        return bool(self.held)

    def init(self):
        raise RuntimeError("The NVIDIA driver on your system is too old (found 12040). Please ...")

    def device_count(self):
        assert self.held
        return 8

    def get_allocator_backend(self):
        return self.backend

    def memory_stats_as_nested_dict(self, gpu):
        assert self.backend != "pluggable"
        self.questions += 1
        level = {"all": dict.fromkeys(("current", "peak"), self.held.get(gpu, 0))}
        kinds = ("allocated_bytes", "reserved_bytes", "inactive_split_bytes")
        return {"num_ooms": 0, **dict.fromkeys(kinds, level)}

    def mem_get_info(self, gpu):
        self.touched.append(gpu)
        return (gpu + 1) * GIB, 9 * GIB

    def empty_cache(self):
        self.touched.append("all")


@pytest.fixture
def cuda(monkeypatch):
    cuda = EightGpus()
    backends = SimpleNamespace(cuda=SimpleNamespace(is_built=lambda: True))
    torch = SimpleNamespace(cuda=cuda, backends=backends, version=SimpleNamespace(hip=None))
    monkeypatch.setitem(sys.modules, "torch", torch)
    monkeypatch.setitem(sys.modules, "torch.cuda", cuda)
    monkeypatch.setattr(captures, "_is_followed", False)
    return cuda


def test_only_the_gpu_that_a_program_uses_is_touched(cuda):
    device = open_device("cuda", for_program=True)
    for expected in (0, 7):
        device.synchronize()
        device.start_peak()
        device.details()
        device.free_bytes()
        assert device.read() == {"device_allocated": expected}
        cuda.held[2] = 7
    assert cuda.touched == [2] * 4


def test_a_stray_tensor_on_the_first_gpu_does_not_make_it_the_ranks(cuda, tmp_path):
    cuda.held = {0: 512, 3: 100 * MIB}
    device = open_device("cuda", for_program=True)
    assert (device.free_bytes(), device.peak()) == (4 * GIB, 100 * MIB)
    assert Gauge("cuda", str(tmp_path)).read()["device_room"] == 4 * GIB
    assert set(cuda.touched) == {3}


def test_a_step_does_not_ask_for_every_gpus_statistics(cuda):
    cuda.held, device = {5: MIB}, open_device("cuda", for_program=True)
    for _step in range(1000):
        assert device.can_be_read()
        device.synchronize()
    assert cuda.questions < 100


def test_a_gpu_that_has_worked_is_not_tried_again_after_an_assert(cuda):
    cuda.held = {0: MIB}
    open_device("cuda")
    assert cuda.touched == []


def test_torch_says_why_cuda_is_absent(cuda):
    with pytest.raises(DeviceAbsent, match=r"too old \(found 12040\); --device nullcuda"):
        open_device("cuda")


def test_a_capture_on_another_thread_is_left_alone(cuda, tmp_path):
    cuda.held, device = {0: MIB}, open_device("cuda", for_program=True)
    graph = cuda.CUDAGraph()
    capturing = threading.Thread(target=graph.capture_begin)
    with captures.held_off():
        capturing.start()
        capturing.join(0.05)
        assert device.can_be_read()
    capturing.join()
    device.synchronize()
    device.empty_cache()
    assert (device.can_be_read(), Gauge("cuda", str(tmp_path)).read()) == (False, None)
    assert (device.free_bytes(), cuda.touched) == (None, [])
    graph.capture_end()
    assert device.can_be_read()


def test_other_allocators_are_not_asked_what_they_refuse(cuda, tmp_path):
    cuda.held, cuda.backend = {0: MIB}, "cudaMallocAsync"
    assert allocator_segments() == []
    assert open_device("cuda").read_stranded()["held"] == MIB
    cuda.backend = "pluggable"
    with pytest.raises(DeviceAbsent, match="own CUDA allocator"):
        Gauge("cuda", str(tmp_path)).read()


def test_rocm_is_not_given_nvidias_figures(cuda):
    sys.modules["torch"].version.hip, cuda.held = "7.0", {0: MIB}
    device = open_device("cuda")
    assert device.read_beyond_tensors()["device_driver"] == 0
    assert "ROCm" in device.notes()[0]


@pytest.mark.parametrize(
    ("settings", "advice"),
    [
        ("", "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True"),
        ("PYTORCH_ALLOC_CONF=a:1", "PYTORCH_CUDA_ALLOC_CONF=a:1,expandable_segments:True"),
        (
            "PYTORCH_HIP_ALLOC_CONF=expandable_segments:False, a:1",
            "PYTORCH_HIP_ALLOC_CONF=a:1,expandable_segments:True",
        ),
        ("PYTORCH_ALLOC_CONF=expandable_segments: True", None),
        ("PYTORCH_CUDA_ALLOC_CONF=backend:cudaMallocAsync", None),
    ],
)
def test_advice_keeps_the_users_settings(settings, advice):
    assert with_expandable_segments(settings) == advice


@pytest.mark.parametrize(
    ("first", "second", "has_instance", "own"),
    [
        ("{OWN, 700}, {1, 9000}", "{OWN, 700}", False, 1400),
        ("{1, 9000}", "{1, 9000}", False, 18_000),  # in a container
        ("{1, 9000}", "{2, 700}", False, None),
        ("{1, 100}", "{1, 100}", False, None),  # less than it is known to hold
        ("{OWN, -1}", "{1, 9000}", False, None),
        ("{1, 9000}", "{REFUSED}", False, None),
        ("{1, 9000}", "{REFUSED}", True, 800),
    ],
)
def test_other_processes_on_the_gpu_are_left_out(tmp_path, first, second, has_instance, own):
    source = f"""
        #define OWN {os.getpid()}
        #define REFUSED 0x7fffffff
        typedef struct {{ unsigned pid; unsigned long long used; unsigned gpu, compute; }} process;
        process gpus[3][3] = {{ {{ {first} }}, {{ {second} }}, {{ {{OWN, 800}} }} }};
        int nvmlInit_v2(void) {{ return 0; }}
        int nvmlDeviceGetCount_v2(unsigned *count) {{ *count = 2; return 0; }}
        int nvmlDeviceGetHandleByIndex_v2(unsigned n, void **gpu) {{ *gpu = gpus[n]; return 0; }}
        int nvmlDeviceGetMaxMigDeviceCount(void *gpu, unsigned *count) {{
            *count = gpu == gpus[1] ? 7 * {int(has_instance)} : 0;
            return 0;
        }}
        int nvmlDeviceGetMigDeviceHandleByIndex(void *gpu, unsigned n, void **instance) {{
            *instance = gpus[2];
            return n == 3 ? 0 : 6;
        }}
        int nvmlDeviceGetComputeRunningProcesses_v2(process *gpu, unsigned *count, process *out) {{
            if (gpu->pid == REFUSED) return 4;
            for (*count = 0; gpu->pid; ++*count) *out++ = *gpu++;
            return 0;
        }}
    """
    compile_library(tmp_path / "libnvml.so", source, {}, [])
    assert Nvml(str(tmp_path / "libnvml.so")).own_bytes(at_least=600) == own


@pytest.fixture
def machine(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu_driver, "_NVIDIA_DEVICE_FILES", (tmp_path / "nvidiactl",))
    monkeypatch.setattr(gpu_driver, "_NVIDIA_MODULE", tmp_path / "module")
    monkeypatch.setattr(gpu_driver, "_ROCM_DRIVER_FILE", tmp_path / "kfd")
    monkeypatch.setattr(gpu_driver, "_NVIDIA_LIBRARY", str(tmp_path / "libdriver.so"))

    def machine(*files, cuda=None):
        for name in files:
            (tmp_path / name).touch()
        if cuda:
            source = f"int cuDriverGetVersion(int *version) {{ *version = {cuda}; return 0; }}"
            compile_library(tmp_path / "libdriver.so", source, {}, [])
        gpu_driver._drivers_cuda.cache_clear()

    yield machine
    gpu_driver._drivers_cuda.cache_clear()


def test_a_container_without_gpus_has_no_driver(machine):
    machine("module")
    assert "no NVIDIA or ROCm driver" in why_absent("cuda", "2.8.0")


def test_a_driver_that_is_too_old_is_named_before_any_install(machine):
    machine("module", cuda=12040)
    assert why_absent("cuda", "2.10.0") is why_absent("cuda") is None
    assert "driver 580 or later, or use a torch before 2.11" in why_absent("cuda", "2.11.0")
    assert gpu_driver.why_driver_is_too_old("2.9.0+cu130")
    assert not gpu_driver.why_driver_is_too_old("2.16.0+cu126")


def test_rocm_answers_to_cuda_with_the_users_own_build(machine):
    machine("kfd")
    assert why_absent("cuda") is None
    assert "--python" in why_absent("cuda", "2.8.0")
