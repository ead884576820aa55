"""Host memory that the heap does not show, in real processes. Each fault has a healthy twin."""

import platform
import sys

import pytest
from fake_torch import extend_torch

from torchleak.history.observation import observe
from torchleak.measuring.measurer import Measurer
from torchleak.measuring.request import Request
from torchleak.support.units import KIB, MIB
from torchleak.targets.load import load_target
from torchleak.trace.model import Limits

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or platform.libc_ver()[0] != "glibc", reason="reads /proc and glibc"
)
SHORT = Limits(max_steps=400)


@pytest.mark.real_torch
@pytest.mark.long
def test_holes_are_found_and_both_remedies_work(real_python, scenario, monkeypatch):
    def check(keep, **options):
        source = f"""
            import torch
            kept, table = [], torch.empty(400)
            for n in range(400):
                frame = torch.ones(512, 512)
                {keep}
        """
        with Measurer(real_python) as measurer:
            return measurer.verdict(Request(load_target(scenario(source)), **options)).record

    holes = check("kept.append(frame.sum())")
    assert (holes.verdict, holes.counter) == ("fragmentation", "resident")
    assert holes.bytes_per_step == holes.resident_bytes_per_step == pytest.approx(MIB, rel=0.4)
    assert any("Start the program with MALLOC_MMAP_THRESHOLD_=131072" in n for n in holes.notes)
    assert observe(holes).fault.counter == "resident"
    assert check("table[n] = frame.sum()").verdict in ("clean", "bounded")
    monkeypatch.setenv("MALLOC_MMAP_THRESHOLD_", "131072")
    left = check("kept.append(frame.sum())")
    assert (left.verdict, left.counter) == ("leak", "heap")
    assert left.resident_bytes_per_step < 8 * KIB
    assert not observe(holes).has_same_fault_as(observe(left))


ALIGNED = """
    import ctypes
    libc = ctypes.CDLL(None)
    def aligned(size):
        block = ctypes.c_void_p()
        libc.posix_memalign(ctypes.byref(block), 64, size)
        ctypes.memset(block, 1, size)
        return block
    frames = [aligned(1 << 19)]
    def step():
        frames.append(aligned(1 << 19))
        libc.free(frames.pop(0))
        {then}
"""


def test_small_blocks_kept_among_large_ones_leave_holes(measure):
    keeps = ALIGNED.format(then="[libc.malloc(n) for n in (24, 40, 56, 72, 88, 104) * 2]")
    record = measure(keeps, limits=SHORT).record
    assert (record.verdict, record.counter) == ("fragmentation", "resident")
    assert 100 * KIB < record.bytes_per_step <= 520 * KIB
    assert record.growth["heap"] == pytest.approx(864, rel=0.1)
    assert record.curve[-1][1] > 40 * MIB
    assert any("Start the program with MALLOC_MMAP_THRESHOLD_=131072" in n for n in record.notes)
    assert measure(ALIGNED.format(then=""), limits=SHORT).record.verdict == "clean"


def test_a_buffer_that_is_slowly_filled_is_said_to_grow_and_is_no_fault(measure):
    source = """
        import ctypes, itertools
        libc, count = ctypes.CDLL(None), itertools.count()
        libc.malloc.restype = ctypes.c_void_p
        buffer = libc.malloc(1 << 28)
        def step():
            ctypes.memset(buffer + (next(count) << 19), 1, 1 << 19)
    """
    record = measure(source, limits=SHORT).record
    assert record.verdict == "clean"
    assert record.resident_bytes_per_step == pytest.approx(512 * KIB, rel=0.05)
    assert any("live memory does not account for" in note for note in record.notes)


@pytest.mark.parametrize(("rows", "verdict"), [("objects", "leak"), ("packed", "clean")])
def test_a_forked_worker_copies_the_objects_that_it_reads(measure, rows, verdict):
    source = f"""
        import itertools, multiprocessing
        objects = [bytes([n % 251]) * 4000 for n in range(20_000)]
        packed, count = b"".join(objects), itertools.count()
        def work():
            start = 32 * next(count)
            if {rows} is objects:
                return sum(map(len, objects[start : start + 32]))
            return len(packed[4000 * start : 4000 * start + 4000])
        def setup():
            return multiprocessing.get_context("fork").Pool(1)
        def step(pool):
            pool.apply(work)
    """
    record = measure(source, limits=SHORT).record
    assert record.verdict in (verdict, verdict == "clean" and "bounded")
    assert ("copy-on-write" in record.reason) == (verdict == "leak")
    if verdict == "leak":
        assert record.bytes_per_step == pytest.approx(32 * 4048, rel=0.2)


@pytest.mark.parametrize(
    ("first", "each", "verdicts"),
    [
        ("gc.disable()", "", ["cycle"]),
        ("gc.set_threshold(0)", "", ["cycle"]),
        ("gc.disable()", "n % 50 or gc.collect()", ["clean", "bounded"]),
        ("gc.disable()", "ring.clear()", ["clean", "bounded"]),
        ("", "", ["clean", "bounded"]),
    ],
)
def test_small_cycles_matter_where_nothing_collects_them(measure, first, each, verdicts):
    source = f"""
        import gc
        {first}
        for n in range(400):
            ring = [bytes(3000)]
            ring.append(ring)
            {each}
    """
    record = measure(source).record
    assert record.verdict in verdicts
    if record.verdict == "cycle":
        assert record.bytes_per_step == pytest.approx(3150, rel=0.1)
        assert "gc.disable()" in record.reason
        assert record.curve[-1][1] > MIB


def test_a_plain_leak_is_not_blamed_on_the_collector(measure):
    source = "import gc\ngc.disable()\nkept = []\ndef step(): kept.append(bytes(3000))"
    assert measure(source, limits=SHORT).record.verdict == "leak"


@pytest.mark.parametrize(("kept", "verdict"), [(MIB, "leak"), (100, "error")])
def test_a_process_that_is_killed(measure, kept, verdict):
    source = f"""
        import os, signal
        kept = []
        def step():
            kept.append(bytes({kept}))
            if len(kept) == 100:
                os.kill(os.getpid(), signal.SIGKILL)
    """
    record = measure(source).record
    assert (record.verdict, "SIGKILL" in record.reason) == (verdict, True)
    if verdict == "leak":
        assert record.bytes_per_step == pytest.approx(MIB, rel=0.01)


@pytest.mark.parametrize(
    ("source", "verdict"),
    [
        ("def step(): raise NotImplementedError('subclasses decode')", "error"),
        ("def decode(): raise NotImplementedError('todo')\ndef setup(): decode()", "error"),
        ("def setup(): raise NotImplementedError('needs torch 9')", "unsupported"),
        ("def new(): raise NotImplementedError('needs 9.0')\ndef setup(): new()", "unsupported"),
        ("def step(): raise NotImplementedError('needs a subclass')", "error"),
        ("import torch\ndef step(): torch.sharded()", "unsupported"),
        ("import torch\ndef step(): torch._forward_unimplemented()", "error"),
    ],
)
def test_whose_not_implemented_error_it_is(measure, fake_torch, source, verdict):
    for name in ("sharded", "_forward_unimplemented"):
        extend_torch(fake_torch, f"def {name}(): raise NotImplementedError('not here')")
    assert measure(f"def step(): pass\n{source}").record.verdict == verdict
