"""The way that is taken on a Mac, with stand-ins for Apple's library and for torch.mps."""

import functools
import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from fake_torch import add_mps

from torchleak.support.units import KIB, MIB

HERE = Path(__file__).parent
HEADER = """
import ctypes, itertools, mmap, os, threading, torch
libc, kept, count = ctypes.CDLL(None), [None] * 3000, itertools.count()
def step():
    n = next(count)
    """

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the stand-in reads /proc")


@pytest.fixture(scope="session")
def libsystem(tmp_path_factory):
    library = tmp_path_factory.mktemp("macos") / "libsystem.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, HERE / "libsystem.c"], check=True)
    return str(library)


@pytest.fixture
def on_mac(check, libsystem, fake_torch):
    add_mps(fake_torch)
    return functools.partial(check, LD_PRELOAD=libsystem)


def test_a_worker_is_a_fresh_python_and_a_leak_is_found_in_the_heap(on_mac):
    found = on_mac(
        "assert b'work' in open('/proc/self/cmdline', 'rb').read().split(b'\\0')"
        + HEADER
        + "kept[n] = bytes(4000); bytearray(b'x') * (n == 2 and 50 << 20)",
        "--steps=300",
    )
    assert (found["verdict"], found["counter"]) == ("leak", "heap"), found["reason"]
    assert found["bytes_per_step"] == pytest.approx(4048, rel=0.05)
    assert found["peak_host_bytes"] == pytest.approx(50 * MIB, rel=0.1)


def test_mappings_descriptors_and_threads_are_counted(on_mac):
    line = (
        "kept[n] = m = mmap.mmap(-1, 1 << 18); m.write(bytes(1 << 18)); os.open('/', os.O_RDONLY)"
        "; n % 10 or threading.Thread(target=threading.Event().wait).start()"
    )
    found = on_mac(HEADER + line, "--steps=200")
    assert (found["verdict"], found["counter"]) == ("leak", "resident")
    for counter, rate in {"resident": 256 * KIB, "descriptors": 1, "threads": 0.1}.items():
        assert found["growth"][counter] == pytest.approx(rate, rel=0.1)


@pytest.mark.parametrize(
    ("line", "counter", "rate"),
    [
        ("torch.mps.hold(metal=65536)", "device_driver", 65536),
        ("kept[n] = torch.ones(8192, device='mps')", "device_allocated", 8192),
        ("torch.ones(n * 4096 + 1, device='mps')", None, 0),
    ],
    ids=["below the allocator", "kept tensor", "only the cache grows"],
)
def test_verdicts_on_mps(on_mac, line, counter, rate):
    found = on_mac(HEADER + line, "--device=mps", "--steps=300")
    assert found["bytes_per_step"] == rate, found["reason"]
    assert (found["counter"] if found["verdict"] == "leak" else None) == counter
    assert "resident" not in found["growth"]


@pytest.mark.parametrize(
    ("besides", "verdict"), [("pass", "clean"), ("torch.mps.hold(metal=65536)", "leak")]
)
def test_a_scripts_log_is_weighed_without_a_fork(on_mac, besides, verdict):
    script = f"""
        import os, random, torch
        os.register_at_fork(before=os.abort)
        losses = []
        while True:
            losses.append(random.random())
            {besides}
    """
    found = on_mac(script, "--device=mps", "--steps=400")
    assert found["verdict"] == verdict, found["reason"]


@pytest.mark.parametrize(
    ("options", "line", "device", "verdict"),
    [
        ((), "kept.append(torch.ones(8192, device='mps'))", "mps", "leak"),
        (("--device=cpu",), "torch.ones(8192, device='mps')", "mps", "clean"),
        ((), "torch.ones(8192)", "cpu", "clean"),
    ],
    ids=["auto", "cpu hides nothing", "unused"],
)
def test_a_program_is_followed_to_mps(on_mac, options, line, device, verdict):
    found = on_mac(f"import torch\nkept = []\nwhile True: {line}", *options, "--steps=300")
    assert (found["device"], found["verdict"]) == (device, verdict), found["reason"]


def test_a_leak_in_metal_that_reaches_the_cap_is_a_leak(on_mac):
    line = "torch.mps.hold(metal=8 << 20); __import__('time').sleep(0.02)"
    found = on_mac(HEADER + line, "--device=mps", "--memory-cap=300MiB")
    assert (found["verdict"], found["counter"]) == ("leak", "device_driver")
    assert "memory cap" in found["reason"]


def test_the_cap_goes_by_the_footprint(on_mac):
    source = "import time, torch\ndef step(): torch.mps.hold(metal=2 << 30); time.sleep(60)"
    found = on_mac(source, "--device=mps", "--memory-cap=1GiB")
    assert found["verdict"] == "error"
    assert "memory cap" in found["reason"]


@pytest.mark.parametrize("granted", ["0", "1"])
def test_a_runner_that_reports_mps_and_refuses_its_use(on_mac, granted):
    found = on_mac(HEADER + "torch.ones(8, device='mps')", "--device=mps", BUFFERS_GRANTED=granted)
    assert found["verdict"] == "unsupported"
    assert "fails on first use" in found["reason"]


def test_a_process_that_left_its_session_and_lost_its_parent_is_ended(on_mac):
    os.mkfifo("orphan")  # a file would be undone
    reader = os.open("orphan", os.O_RDONLY | os.O_NONBLOCK)
    on_mac("""
        import os, subprocess, time
        def setup():
            if not os.fork():
                orphan = subprocess.Popen(["sleep", "600"], start_new_session=True)
                with open("orphan", "w") as file:
                    file.write(str(orphan.pid))
                time.sleep(1.5)
                os._exit(0)
            os.wait()
        def step(): pass
    """)
    with open(reader) as pipe:
        pid = int(pipe.read())
    assert not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
