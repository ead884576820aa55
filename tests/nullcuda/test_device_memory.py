"""Device memory that live tensors do not show. Each fault has a healthy twin."""

import textwrap

import pytest

from torchleak.measuring.measurer import Measurer
from torchleak.measuring.request import Request
from torchleak.probe.devices import Device
from torchleak.probe.failure import describe
from torchleak.support.units import GIB, MIB
from torchleak.targets.load import load_target
from torchleak.trace.model import Limits

real = pytest.mark.real_torch
long = pytest.mark.long


@pytest.fixture(scope="module")
def measurer(real_python):
    with Measurer(real_python) as measurer:
        yield measurer


@pytest.fixture
def check(measurer, tmp_path, monkeypatch, tmp_path_factory):
    def check(source):
        # With one folder and one environment, the scenarios share an import of torch.
        monkeypatch.chdir(tmp_path_factory.getbasetemp())
        monkeypatch.delenv("PYTEST_CURRENT_TEST")
        path = tmp_path / "workload.py"
        path.write_text("import ctypes, os, torch\n" + textwrap.dedent(source))
        options = {"capacity": 4 * GIB, "limits": Limits(max_steps=300)}
        return measurer.verdict(Request(load_target(str(path)), "nullcuda", **options)).record

    return check


@real
@pytest.mark.parametrize("frees", [False, True])
def test_memory_taken_past_the_allocator(check, frees):
    record = check(f"""
        runtime, block = ctypes.CDLL(None), ctypes.c_void_p()
        def step():
            runtime.cudaMalloc(ctypes.byref(block), ctypes.c_size_t(3 << 20))
            {frees} and runtime.cudaFree(block)
    """)
    expected = ("clean", None, 0) if frees else ("leak", "device_driver", 3 * MIB)
    assert (record.verdict, record.counter, record.bytes_per_step) == expected


@real
@pytest.mark.parametrize(("keep", "verdict"), [("kept.append", "leak"), ("len", "clean")])
def test_errors_that_the_workload_catches(check, keep, verdict):
    record = check(f"""
        kept = []
        def step():
            try:
                {keep}(torch.empty(128 << 20, dtype=torch.uint8, device="cuda"))
            except RuntimeError:
                pass
    """)
    assert record.verdict == verdict
    if verdict == "leak":
        assert record.bytes_per_step == 128 * MIB
        assert f"caught {record.steps - 32} out-of-memory errors" in record.reason


@real
@pytest.mark.parametrize("form", ["def step():", pytest.param("for _ in range(99):", marks=long)])
def test_a_private_pool_is_no_fragmentation(check, form):
    record = check(f"""
        pool, kept = torch.cuda.MemPool(), [None]
        {form}
            with torch.cuda.use_mem_pool(pool):
                kept[0] = None
                torch.empty(600 << 20, dtype=torch.uint8, device="cuda")
                kept[0] = torch.empty(20 << 20, dtype=torch.uint8, device="cuda")
    """)
    assert (record.verdict, record.stranded_bytes) == ("clean", 0)


@real
def test_pinned_tensors_that_are_kept_are_named(check):
    record = check("""
        kept = []
        def step():
            kept.append(torch.empty(1 << 18, dtype=torch.uint8, pin_memory=True))
    """)
    assert (record.verdict, record.growth["pinned"]) == ("leak", 1 << 18)


@real
def test_a_second_gpu_is_more_than_the_stand_in_has(check):
    record = check("def step(): torch.ones(1, device='cuda:1')")
    assert (record.verdict, "--gpus" in record.reason) == ("unsupported", True)


@real
@long
@pytest.mark.parametrize(("size", "verdict"), [("30 + 4 * n", "bounded"), ("30 + n % 9", "clean")])
def test_a_programs_cache_is_left_to_grow(check, size, verdict):
    record = check(f"""
        for n in range(200):
            torch.empty(({size}) << 20, dtype=torch.uint8, device="cuda")
    """)
    assert (record.verdict, record.counter == "device_reserved") == (verdict, verdict == "bounded")
    assert any("can give back" in note for note in record.notes) == (verdict == "bounded")


@real
@long
def test_a_program_may_still_pin_a_large_segment(check):
    record = check("""
        for _ in range(200):
            small = None
            torch.empty(900 << 20, dtype=torch.uint8, device="cuda")
            small = torch.empty(20 << 20, dtype=torch.uint8, device="cuda")
            torch.ones(1)
    """)
    assert (record.verdict, record.stranded_bytes) == ("fragmentation", 880 * MIB)


@real
@long
def test_cuda_is_not_started_before_the_program_chooses_its_gpu(check):
    record = check("""
        for n in range(10):
            torch.ones(n)
        assert not torch.cuda.is_initialized()
        os.environ["CUDA_VISIBLE_DEVICES"] = "0"
        kept = []
        for n in range(200):
            kept.append(torch.ones(4096, device="cuda"))
    """)
    assert (record.verdict, record.counter) == ("leak", "device_allocated")


@real
@long
@pytest.mark.parametrize("keeps", [False, True])
def test_a_compiled_step_gets_triton_and_a_verdict(check, keeps):
    record = check(f"""
        double, kept = torch.compile(lambda x: x.sin() * 2), []
        def step():
            kept.append(double(torch.ones(1 << 18, device="cuda")))
            {keeps} or kept.clear()
    """)
    assert record.verdict == ("leak" if keeps else "clean")


def test_the_asynchronous_allocators_error_is_understood():
    class Full(Device):
        def free_bytes(self):
            return GIB

        def read_stranded(self):
            return {"stranded": 0}

    error = RuntimeError(
        "Allocation on device 1 would exceed allowed memory. (out of memory)\n"
        "Currently allocated     : 9.00 GiB\nRequested               : 3.00 GiB\n"
    )
    exhaustion = describe(error, Full()).exhaustion
    assert (exhaustion.resource, exhaustion.shortfall) == ("device", 2 * GIB)
