"""Verdicts where `malloc` is not glibc's, or Python's objects do not come from it."""

import ctypes.util
import sys

import pytest
from fake_torch import extend_torch

from torchleak.history.observation import observe

HEADER = """
import ctypes, itertools, mmap
libc, kept, count = ctypes.CDLL(None), [None] * 3000, itertools.count()
def step():
    n = next(count)
    """


@pytest.fixture
def preload(monkeypatch):
    def load(name):
        library = ctypes.util.find_library(name)
        if not library or sys.platform != "linux":
            pytest.skip(f"lib{name} is not installed")
        monkeypatch.setenv("LD_PRELOAD", library)

    return load


@pytest.mark.parametrize("allocator", ["jemalloc", "tcmalloc_minimal"])
def test_an_allocators_own_figures_are_as_fine_as_glibcs(measure, preload, allocator):
    preload(allocator)
    for line, verdict, counter, rate in [
        ("libc.malloc(32)", "leak", "heap", 32),
        ("kept[n] = mmap.mmap(-1, 65536, mmap.MAP_PRIVATE)", "leak", "mapped", 65536),
        ("ring = [bytes(65_000)]; ring.append(ring)", "cycle", "heap", 65536),
        ("bytes(100_000)", "clean", None, 0),
    ]:
        record = measure(HEADER + line).record
        assert (record.verdict, record.counter) == (verdict, counter), record.reason
        assert record.bytes_per_step == pytest.approx(rate, rel=0.05)
    assert record.detection_limit_bytes == 16


def test_an_allocator_without_figures_gives_the_coarser_limit(measure, preload):
    preload("mimalloc")
    record = measure(HEADER + "pass").record
    assert (record.verdict, record.detection_limit_bytes) == ("clean", 16 * 1024)
    assert any("coarser" in note for note in record.notes)
    assert observe(record).is_coarse
    record = measure(HEADER + "kept[n] = b'x' * 65_000").record
    assert (record.verdict, record.counter) == ("leak", "resident")


def test_a_python_that_refuses_pythonmalloc_is_measured_without(check, fake_torch, tmp_path):
    python = tmp_path / "python3.14t"
    python.write_text(f'#!/bin/sh\n[ -z "$PYTHONMALLOC" ] && exec "{sys.executable}" "$@"\n')
    python.chmod(0o755)
    extend_torch(
        fake_torch, "import sys, sysconfig; sysconfig.get_config_vars(); sys.abiflags = 't'"
    )
    found = check(HEADER + "kept[n] = object()", python=str(python))
    assert (found["verdict"], found["counter"]) == ("leak", "python_objects")
    assert any("free-threaded" in note for note in found["notes"])


def test_a_sweep_under_a_preloaded_allocator_resumes(project, preload):
    preload("jemalloc")
    arguments = ("--scenario=moody", "--torch=2.8.0", "--verdicts-only")
    assert "1 measurement to take" in project.run(*arguments)["stderr"]
    assert "0 measurements to take" in project.run(*arguments)["stderr"]
    assert not project.entries()
