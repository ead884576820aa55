"""Time in turns and the exact peak, on a fake torch. Planted costs are far beyond any noise."""

import dataclasses
import sys
from pathlib import Path

import psutil
import pytest

from torchleak.measuring.measurer import Measurer
from torchleak.measuring.peaks import measure_peak
from torchleak.measuring.request import Request
from torchleak.measuring.turns import time_in_turns
from torchleak.measuring.undoing import Undoing
from torchleak.support.units import KIB, MIB
from torchleak.targets.load import load_target
from torchleak.trace.model import Limits

BRIEF = Limits(budget=0.2)
FORMS = {
    "scenario": "import time\ndef step():\n    {work}\n",
    "loop": "import time, torch\nfor _ in range(10**9):\n    {work}\n",
    "short loop": "import time, torch\nfor _ in range(6):\n    {work}\n",
    "no loop": "import time, torch\n{work}\n",
}
KINDS = [(form, False) for form in FORMS] + [("loop", True), ("no loop", True)]


@pytest.fixture
def measurer(fake_torch):
    with Measurer(Path(sys.executable)) as measurer:
        yield measurer


def request_for(source, name="work.py", *, as_command=False, keeps_writes=False):
    Path(name).write_text(source)
    target = (
        load_target(None, arguments=[sys.executable, name]) if as_command else load_target(name)
    )
    return Request(target, limits=BRIEF, undoing=Undoing(keeps_writes=keeps_writes))


@pytest.mark.parametrize(("form", "as_command"), KINDS)
def test_the_peak_is_what_the_work_holds_at_once(measurer, form, as_command):
    work = "bytearray(3 << 20), bytearray(5 << 20); bytearray(7 << 20)"
    peak = measure_peak(measurer, request_for(FORMS[form].format(work=work), as_command=as_command))
    assert peak.low <= 8 * MIB <= peak.value <= 8 * MIB + 100 * KIB


def test_late_imports_and_free_lists_do_not_move_the_peak(measurer, tmp_path, monkeypatch):
    (library := tmp_path / "site-packages").mkdir(exist_ok=True)
    (library / "bulky.py").write_text("bytearray(90 << 20)\ntable = bytearray(40 << 20)\n")
    plain = "def step():\n    bytearray(8 << 20)\n"
    disturbed = f"""
import sys
sys.path.append({str(library)!r})
pins = []
def step():
    import bulky
    holes = [(bytearray(60_000), pins.append(bytearray(1))) for _ in range(100)]
    del holes
    bytearray(8 << 20)
"""
    peaks = [measure_peak(measurer, request_for(source)) for source in (plain, disturbed, plain)]
    assert abs(peaks[2].value - peaks[0].value) < 4 * KIB
    assert abs(peaks[1].value - peaks[0].value) < 100 * KIB


def test_what_the_users_own_module_allocates_is_work(measurer):
    Path("weights.py").write_text("table = bytearray(20 << 20)\n")
    peak = measure_peak(measurer, request_for("def step():\n    import weights\n"))
    assert peak.low <= 20 * MIB <= peak.high


def test_the_peak_is_of_the_process_with_the_most(measurer):
    source = """
import os, time, torch
size = 30 << 20 if os.fork() == 0 else 10 << 20
while True:
    bytearray(size)
"""
    peak = measure_peak(measurer, request_for(source, as_command=True))
    assert peak.low <= 30 * MIB <= peak.high


def test_without_a_compiler_the_peak_is_coarser(measurer, monkeypatch):
    monkeypatch.setattr("torchleak.environments.standins.find_compiler", lambda: None)
    peak = measure_peak(measurer, request_for("def step():\n    b'x' * (1 << 26)\n"))
    assert peak.low <= 64 * MIB <= peak.high and peak.high - peak.low > MIB


@pytest.mark.parametrize(
    ("form", "as_command"),
    [*KINDS[:2], *(pytest.param(*kind, marks=pytest.mark.long) for kind in KINDS[2:])],
)
def test_a_slower_side_is_worse(measurer, form, as_command):
    requests = [
        request_for(FORMS[form].format(work=work), name, as_command=as_command)
        for name, work in (("fast.py", "time.sleep(0.001)"), ("slow.py", "time.sleep(0.03)"))
    ]
    fast, slow = time_in_turns([(measurer, request) for request in requests])
    assert slow.is_worse_than(fast) and not fast.is_worse_than(slow)
    assert fast.value >= 0.001


def test_sides_never_run_at_once_and_none_is_left(measurer):
    source = """
import os, time
def step():
    os.mkdir("busy")
    time.sleep(0.002)
    os.rmdir("busy")
"""
    sides = time_in_turns([(measurer, request_for(source, keeps_writes=True))] * 3)
    assert [len(side.samples) >= 6 for side in sides] == [True] * 3
    servers = psutil.Process().children()
    assert len(servers) >= 3 and not any(server.children() for server in servers)


def test_a_side_that_fails_says_why_and_the_rest_are_timed(measurer):
    broken = request_for("def step():\n    raise ValueError('planted')\n", "broken.py")
    lacking = request_for("import torch\ndef step():\n    torch.absent\n", "lacking.py")
    sound = request_for("def step():\n    pass\n")
    results = time_in_turns([(measurer, request) for request in (broken, sound, lacking)])
    assert results[0].verdict == "error" and "planted" in results[0].reason
    assert results[1].value > 0
    assert (results[2].verdict, results[2].lack) == ("unsupported", "api")
    assert measure_peak(measurer, broken) == results[0]


@pytest.mark.skipif(sys.platform != "linux", reason="glibc's settings")
def test_a_scenario_is_timed_without_faulting_its_large_blocks_in_again(measurer):
    source = """
import resource
def step():
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    bytearray(40 << 20)
    with open("faults", "a") as file:
        print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before, file=file)
"""
    time_in_turns([(measurer, request_for(source, keeps_writes=True))])
    first, *later = map(int, Path("faults").read_text().split())
    assert sorted(later)[len(later) // 2] < first / 10


def test_one_unlucky_interpreter_is_outvoted(measurer):
    source = """
import os, time
def setup():
    if not os.path.exists("unlucky"):
        open("unlucky", "w").write(str(os.getppid()))
    return 0.03 if open("unlucky").read() == str(os.getppid()) else 0.001
def step(seconds):
    time.sleep(seconds)
"""
    request = dataclasses.replace(request_for(source, keeps_writes=True), limits=Limits(budget=4))
    [time] = time_in_turns([(measurer, request)])
    assert time.value < 0.03 <= max(time.samples)


@pytest.mark.skipif(sys.platform != "linux", reason="glibc's settings")
def test_a_leak_is_timed_without_the_first_touch_of_the_memory_that_it_keeps(measurer):
    source = """
import resource, time
kept = []
def step():
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    kept.append(bytearray(8 << 20))
    time.sleep(0.02)
    with open("faults", "a") as file:
        print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before, file=file)
"""
    time_in_turns([(measurer, request_for(source, keeps_writes=True))])
    first, *later = map(int, Path("faults").read_text().split())
    assert sorted(later)[len(later) // 2] < first / 10
