"""Real leaks of every kind, through a real worker process."""

import pytest
from fake_torch import extend_torch

HEADER = """
import ctypes, itertools, mmap, multiprocessing, os, threading
libc, kept, count = ctypes.CDLL(None), [None] * 3000, itertools.count()
def step():
    n = next(count)
    """


@pytest.mark.parametrize(
    ("line", "counter", "rate"),
    [
        ("libc.malloc(24)", "heap", 32),
        ("n % 50 or libc.malloc(1592)", "heap", 32),
        ("kept[n] = bytes(4000)", "heap", 4048),
        ("kept[n] = mmap.mmap(-1, 65536)", "mapped", 65536),
        ("n % 50 or os.open(os.devnull, os.O_RDONLY)", "descriptors", 0),
    ],
)
def test_leak_is_found_at_its_size(measure, line, counter, rate):
    record = measure(HEADER + line).record
    assert (record.verdict, record.counter, record.steps) == ("leak", counter, 2500)
    # malloc hands out a whole hole where the rest, 16 B, would be too small to split off.
    assert rate * 0.95 <= record.bytes_per_step <= max(rate * 1.05, rate and rate + 16)
    assert 16 <= len(record.curve) <= 32


def test_the_meter_itself_keeps_nothing(measure):
    result = measure(HEADER + "bytes(100_000)")
    assert (result.record.verdict, result.record.detection_limit_bytes) == ("clean", 16)
    heap = result.samples["heap"][5:]
    assert max(heap) - min(heap) < 2048


def test_cache_is_bounded(measure):
    record = measure(HEADER + "kept[n % 2000] = bytes(1000)").record
    assert record.verdict == "bounded"
    assert record.plateau_bytes == pytest.approx(2000 * 1056, rel=0.05)


def test_cycle_is_what_gc_frees(measure):
    record = measure(HEADER + "ring = [bytes(50_000)]; ring.append(ring)").record
    assert record.verdict == "cycle"
    assert record.bytes_per_step == pytest.approx(50_000, rel=0.05)


def test_threads_are_counted(measure):
    line = "n % 50 or threading.Thread(target=threading.Event().wait).start()"
    record = measure(HEADER + line).record
    assert record.verdict == "leak"
    assert record.growth["threads"] == pytest.approx(0.02, rel=0.1)
    assert record.bytes_per_step < 1000


def test_a_childs_leak_is_counted(measure):
    record = measure("""
        import multiprocessing
        kept = []
        def work():
            kept.append(bytearray(50_000))
        def setup():
            return multiprocessing.get_context("fork").Pool(1)
        def step(pool):
            pool.apply(work)
    """).record
    assert (record.verdict, record.counter) == ("leak", "children")
    assert record.bytes_per_step == pytest.approx(50_000, rel=0.05)


def test_each_measurement_has_a_process_of_its_own(measure):
    source = """
        import sys
        assert not hasattr(sys, "was_here")
        sys.was_here = True
        def step(): pass
    """
    assert [measure(source).record.verdict for _ in range(2)] == ["clean", "clean"]


def test_only_torch_is_imported_before_the_fork_on_a_gpu(measure, tmp_path, monkeypatch):
    monkeypatch.setattr("torchleak.measuring.devices.why_absent", lambda *_: None)
    (tmp_path / "site-packages" / "touches_cuda.py").write_text(
        "import os; print(os.getpid() == os.getsid(0))"
    )
    source = "PRELOAD = ['touches_cuda']\ndef step(): pass"
    assert measure(source).output.text() == "True\n"
    assert measure(source, device="cuda").output.text() == "False\n"


def test_setup_gets_what_it_names(measure):
    record = measure(
        """
        VARIANTS = ("first", "second")
        def setup(size, variant):
            assert (size, variant) == ("report", "second")
            return 7
        def step(state):
            assert state == 7
        """,
        variant="second",
        size="report",
    ).record
    assert (record.verdict, record.variant, record.size) == ("clean", "second", "report")


def test_tensors_outside_the_heap_fall_back_to_a_coarser_limit(measure, fake_torch):
    extend_torch(
        fake_torch,
        "import mmap\n"
        "class empty:\n"
        "    def __init__(self, size, dtype=None): self.pages = mmap.mmap(-1, size)\n"
        "    def numel(self): return len(self.pages)\n",
    )
    record = measure(HEADER + "pass").record
    assert (record.verdict, record.detection_limit_bytes) == ("clean", 16 * 1024)
    assert "coarser" in record.notes[0]
    record = measure(HEADER + "kept[n] = m = mmap.mmap(-1, 65536); m.write(bytes(65536))").record
    assert (record.verdict, record.counter) == ("leak", "resident")


@pytest.mark.parametrize("sweep_takes_the_lock", [True, False], ids=["torch 1.8", "torch 2.8"])
def test_dead_entries_of_the_shared_cache_are_no_leak(measure, sweep_takes_the_lock):
    source = f"""
        import contextlib, sys, threading, types

        class SharedCache(dict):
            lock = threading.Lock()

            def free_dead_references(self):
                with self.lock if {sweep_takes_the_lock} else contextlib.nullcontext():
                    for handle in [handle for handle in self if self[handle].expired()]:
                        del self[handle]

        cache = SharedCache(live=types.SimpleNamespace(expired=lambda: False))
        sys.modules["torch.multiprocessing.reductions"] = types.SimpleNamespace(shared_cache=cache)

        def step():
            assert "live" in cache
            cache[object()] = types.SimpleNamespace(expired=lambda: True, ballast=bytes(10_000))
    """
    assert measure(source, timeout=10).record.verdict in ("clean", "bounded")
