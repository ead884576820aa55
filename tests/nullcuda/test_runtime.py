"""The C runtime, called through ctypes in a process that has it preloaded."""

import textwrap

import pytest

from torchleak.nullcuda import launch_environment
from torchleak.support.units import GIB

PRELUDE = """
import ctypes, sys
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p
import psutil
from torchleak.probe import nullcuda

GIB = 1 << 30
cuda, torch = ctypes.CDLL("libcudart.so.12"), ctypes.CDLL(sys.argv[1])

def malloc(size, function=cuda.cudaMalloc):
    pointer = c_void_p()
    return pointer if function(byref(pointer), c_size_t(size)) == 0 else None

def free_bytes():
    free, total = c_size_t(), c_size_t()
    cuda.cudaMemGetInfo(byref(free), byref(total))
    return free.value

def memory_type(address):
    attributes = (c_int * 6)()
    cuda.cudaPointerGetAttributes(attributes, c_void_p(address))
    return attributes[0]
"""


@pytest.fixture
def run(interpreter, wheel, run_python):
    variables = launch_environment(interpreter, 14 * GIB, {})
    library = wheel / "torch" / "lib" / "libc10_cuda.so"
    return lambda code: run_python(PRELUDE + textwrap.dedent(code), library, variables=variables)


def test_what_is_in_use_can_be_read_from_outside_and_a_fork_does_not_change_it(run):
    printed = run("""
        import os
        from torchleak.watch.outside.gpus import Gpus
        kept, freed = malloc(3 * GIB), malloc(GIB)
        cuda.cudaFree(freed), malloc(12 * GIB)
        if (child := os.fork()) == 0:
            cuda.cudaFree(kept), os._exit(0)
        os.wait()
        (gpus := Gpus()).look_for(os.getpid())
        use = gpus.read()[os.getpid()]
        print(use.device, use.used / GIB, use.room / GIB)
    """)
    assert printed.split() == ["nullcuda", "3.0", "11.0"]


def test_memory_runs_out_at_the_capacity_and_comes_back(run):
    printed = run("""
        first, second = malloc(10 * GIB), malloc(4 * GIB)
        print(free_bytes(), malloc(1), malloc(2**64 - 1))
        print(cuda.cudaFree(first), cuda.cudaFree(first), free_bytes() // GIB)
    """)
    assert printed.split() == ["0", "None", "None", "0", "1", "10"]


def test_device_memory_is_addresses_only_and_counted_exactly(run):
    printed = run("""
        process, host = psutil.Process(), bytes(1 << 26)
        nullcuda.mapped_bytes()
        before = process.memory_info()
        device = malloc(4 * GIB + 1)
        cuda.cudaMemset(device, 1, c_size_t(4 * GIB))
        cuda.cudaMemcpy(device, host, c_size_t(len(host)), 1)
        after = process.memory_info()
        print(nullcuda.mapped_bytes() - 4 * GIB, (after.vms - before.vms) // GIB,
              after.rss - before.rss < len(host) // 8)
    """)
    assert printed == "4096 4 True"


def test_expandable_segments_share_the_capacity(run):
    printed = run("""
        malloc(16 * GIB, cuda.cuMemAddressReserve)
        allocation, other = c_uint64(), c_uint64()
        cuda.cuMemCreate(byref(allocation), c_size_t(9 * GIB), None)
        print(free_bytes() // GIB, cuda.cuMemCreate(byref(other), c_size_t(6 * GIB), None))
        cuda.cuMemRelease(allocation)
        print(free_bytes() // GIB, nullcuda.mapped_bytes() // GIB)
    """)
    assert printed.split() == ["5", "2", "14", "16"]


def test_pointers_keep_their_type_while_others_come_and_go(run):
    printed = run("""
        import random
        choose, live = random.Random(0), []
        kinds = [(1, cuda.cudaHostAlloc, cuda.cudaFreeHost), (2, cuda.cudaMalloc, cuda.cudaFree)]
        for _ in range(3000):
            kind, allocate, release = choose.choice(kinds)
            size = choose.randrange(1, 20000)
            live.append((malloc(size, allocate), size, kind, release))
            if choose.random() < 0.6:
                pointer, _, _, release = live.pop(choose.randrange(len(live)))
                assert release(pointer) == 0 and memory_type(pointer.value) == 0
        print(all(memory_type(p.value + size - 1) == kind for p, size, kind, _ in live))
    """)
    assert printed == "True"


@pytest.mark.parametrize("kind", [2, 4], ids=["device to host", "inferred"])
def test_reading_back_gives_zeros_and_a_warning(run, kind):
    printed = run(f"""
        device, host = malloc(4), ctypes.create_string_buffer(b"abcd", 4)
        print(len(nullcuda.notes()))
        cuda.cudaMemcpyAsync(host, device, c_size_t(4), {kind}, None)
        print(host.raw.hex(), nullcuda.notes()[1])
    """)
    assert printed.startswith("1\n00000000 The workload read values back")


def test_calls_outside_the_no_op_list_fail_and_are_named_once(run):
    printed = run("""
        torch.call_cudaGetErrorString.restype = ctypes.c_char_p
        assert torch.call_cublasSgemm_v2(None) == 0 and nullcuda.unimplemented_calls() == []
        assert torch.call_cublasSgelsBatched(None) and torch.call_cublasSgelsBatched(None)
        assert ctypes.CDLL("libcuda.so.1").cuMulticastCreate()
        assert cuda.cudaGetDriverEntryPoint(b"cuNew", byref(c_void_p()), c_uint64(0), None)
        print(torch.call_cudaGetErrorString(torch.call_cudaIpcGetMemHandle(None) & 0xFFFF).decode())
        print(nullcuda.notes()[-1])
    """)
    error, note = printed.splitlines()
    assert error == "nullcuda does not implement cudaIpcGetMemHandle"
    assert note.endswith(": cublasSgelsBatched, cuMulticastCreate, cuNew, cudaIpcGetMemHandle.")


def test_handles_and_segments_take_no_host_heap(run):
    printed = run("""
        libc = ctypes.CDLL(None)
        class Heap(ctypes.Structure):
            _fields_ = [("fields", c_int * 10)]
        libc.mallinfo.restype = Heap
        def heap_after(calls):
            for _ in range(calls):
                for create in (cuda.cudaEventCreate, cuda.cudaStreamCreate, cuda.cudaMalloc):
                    malloc(512, create)
                cuda.cudaIpcGetMemHandle()
            return libc.mallinfo().fields[7]
        warm = heap_after(100)
        print(heap_after(5000) - warm)
    """)
    assert int(printed) < 5000


def test_the_driver_answers_to_each_name_that_releases_open(run):
    printed = run("""
        for name in ("libcuda.so", "libcuda.so.1", "libnvidia-ml.so.1"):
            print(ctypes.CDLL(name).nvmlInit_v2())
    """)
    assert printed.split() == ["0", "0", "0"]


def test_each_device_has_its_own_capacity(interpreter, wheel, run_python):
    code = """
cuda.cudaSetDevice(2)
kept = malloc(10 * GIB)
print(free_bytes() // GIB, malloc(10 * GIB), cuda.cudaSetDevice(3), cuda.cudaSetDevice(0))
print(free_bytes() // GIB, cuda.cudaFree(kept), cuda.cudaSetDevice(2), free_bytes() // GIB)
"""
    variables = launch_environment(interpreter, 14 * GIB, {}, gpus=3)
    printed = run_python(PRELUDE + code, wheel / "torch/lib/libc10_cuda.so", variables=variables)
    assert printed.split() == ["4", "None", "101", "0", "14", "0", "0", "14"]


def test_small_values_read_back_as_a_plain_array_would(run):
    printed = run("""
        import random
        choose, size = random.Random(0), 60_000
        device, plain = malloc(size).value, bytearray(size)
        copy = lambda to, source, n, kind: cuda.cudaMemcpy(to, source, c_size_t(n), kind)
        for _ in range(4000):
            n = choose.choice([1, 8, 300, 20_000])
            at, other, action = *choose.sample(range(size - n), 2), choose.randrange(4)
            if action == 0:
                plain[at : at + n] = written = choose.randbytes(n)
                copy(c_void_p(device + at), written, n, 1)
            elif action == 1:
                plain[at : at + n] = plain[other : other + n]
                copy(c_void_p(device + at), c_void_p(device + other), n, 3)
            elif action == 2:
                plain[at : at + n] = bytes(n)
                cuda.cudaMemset(c_void_p(device + at), 0, c_size_t(n))
            copy(host := ctypes.create_string_buffer(n), c_void_p(device + other), n, 2)
            assert host.raw == plain[other : other + n]
        print("equal")
    """)
    assert printed == "equal"


def test_a_value_is_in_doubt_once_a_kernel_may_have_changed_it(run):
    printed = run("""
        device, host = malloc(4), ctypes.create_string_buffer(4)
        cuda.cudaMemcpy(device, b"abcd", c_size_t(4), 1)
        for _ in range(2):
            cuda.cudaMemcpy(host, device, c_size_t(4), 2)
            print(host.raw.decode(), nullcuda.has_read_back())
            cuda.cudaLaunchKernel()
    """)
    assert printed.split() == ["abcd", "False", "abcd", "True"]
