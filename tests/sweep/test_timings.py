"""Sweeps and asv against an anchor. Steps sleep, for times that are far beyond any noise."""

import json
import signal
import sys
import time
from pathlib import Path

import psutil
import pytest
from sweep.tiny_project import install

from torchleak.records.model import TIMING_METHOD, Timing
from torchleak.support.units import MIB
from torchleak.sweep.plan import default_releases

NAP = '''
"""Takes twice as long from 2.9.0 on, and as much longer again as the machine is slow."""
import pathlib, time, torch
SIZES = {"quick": {"bytes": 1}}
TIMING_SIZE = {"bytes": 8_388_608}
DEVICES = ["cpu"]
TIMED = True
def setup(size):
    seconds = float(pathlib.Path("slowness").read_text()) / 100
    return SIZES[size]["bytes"], seconds * (1 if torch.__version__ == "2.8.0" else 2)
def step(state):
    bytearray(state[0])
    time.sleep(state[1])
'''
MAPPER = """
import mmap
DEVICES = ["cpu"]
def setup():
    with open("data", "rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
def step(mapped):
    mapped[::4096]
    b"x" * (16 << 20 if mapped else 0)
"""
ONLY_NAP = ("--scenario", "nap", "--timings-only")


@pytest.fixture
def napping(project):
    Path("repro/nap.py").write_text(NAP)
    Path("slowness").write_text("1")
    return project


def test_a_sweep_resumed_on_a_slower_day_stays_on_its_scale(napping):
    [first] = napping.run("--torch", "2.8.0", *ONLY_NAP)["timings"]
    Path("slowness").write_text("4")
    answer = napping.run("--torch", "2.8.0,2.9.0", *ONLY_NAP)
    assert (answer["reused"], answer["measured"]) == (1, 1)
    resumed = napping.entries(Timing)[-1]
    assert (resumed.anchor, resumed.anchor_seconds) == ("2.8.0", first["anchor_seconds"])
    assert 1.4 < resumed.time.value / resumed.anchor_seconds < 2.6
    assert resumed.work_peak.low <= 8 * MIB <= resumed.work_peak.high

    exported = json.loads((napping.results / "here/v2.9.0-wheels.json").read_text())
    row = dict(zip(exported["result_columns"], exported["results"]["nap.time_step"], strict=True))
    assert (*row["stats_ci_99_a"], *row["stats_ci_99_b"]) == resumed.interval


def test_an_anchor_that_has_had_its_turns_is_the_unit(napping):
    other, anchor = napping.run("--torch", "2.8.0,2.9.0", *ONLY_NAP)["timings"]
    assert other["anchor"] == anchor["anchor"] == anchor["torch"] == "2.9.0"
    assert set(anchor["seconds"]) == {other["anchor_seconds"]} and anchor["peak_work_bytes"]


def test_a_timing_with_the_earlier_resident_figure_keeps_its_time_and_gets_new_peaks(project):
    time = {"seconds": [7.0], "interval": (6.0, 8.0), "anchor": "2.9.0", "anchor_seconds": 5.0}
    for variant in ("registered", "idle"):
        old = {"method": TIMING_METHOD, "variant": variant, "peak_resident_bytes": 1}
        project.store("2.8.0", kind=Timing, **old, **time)
    options = ("--torch", "2.8.0", "--scenario", "registry", "--timings-only")
    assert project.run(*options)["measured"] == 2
    new = project.entries(Timing)[-1]
    assert {name: getattr(new, name) for name in time} == time
    assert new.peak_resident_bytes >= new.resident_at_import_bytes > MIB
    assert project.run(*options)["measured"] == 0


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells mapped files apart")
def test_resident_peaks_leave_out_mapped_files_and_asv_leaves_out_the_imports(project):
    Path("repro/mapper.py").write_text(MAPPER)
    Path("data").write_bytes(bytes(64 * MIB))
    scenarios = ("--scenario", "mapper", "--scenario", "import_torch")
    project.run("--torch", "2.8.0", *scenarios, "--timings-only")
    imported, mapper = (timing.peak_resident_bytes for timing in project.entries(Timing))
    assert 15 * MIB < mapper - imported < 24 * MIB
    assert project.exported("2.8.0")["mapper.peakmem_steps"][0] == pytest.approx(16 * MIB, rel=0.1)


def test_an_interrupt_between_turns_leaves_no_process(napping):
    Path("repro/nap.py").write_text(NAP + "    pathlib.Path(torch.__version__).touch()\n")
    with napping.start("torchleak", "run", "--torch", "2.8.0,2.9.0", *ONLY_NAP) as process:
        while not Path("2.9.0").exists():  # the anchor has had a turn
            assert process.poll() is None
            time.sleep(0.01)
        started = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(signal.SIGINT)
        assert "Traceback" not in process.communicate(timeout=60)[1]
    assert process.returncode == 130 and not psutil.wait_procs(started, timeout=30)[1]


@pytest.mark.long
def test_a_release_is_its_own_anchor_where_the_machines_cannot_be_had(napping):
    answer = napping.run("--torch", "2.8.0,2.10.0", *ONLY_NAP)
    assert [timing["anchor"] for timing in answer["timings"]] == ["2.8.0"]


@pytest.mark.long
def test_asv_continuous_and_compare_see_what_is_slower_and_nothing_else(napping):
    out, _ = napping.call("asv", "continuous", "2.8.0", "2.9.0", "-b", "nap.(time|peak)", status=1)
    for table in (out, napping.call("asv", "compare", "2.8.0", "2.9.0")[0]):
        [changed] = [line for line in table.splitlines() if line.startswith(("| +", "| -"))]
        assert changed.startswith("| +") and "nap.time_step" in changed
    assert len({timing.anchor for timing in napping.entries(Timing)}) == 1


def test_asv_compare_calls_no_change_between_timings_of_the_first_method(project):
    project.store("2.8.0", kind=Timing, seconds=[0.1] * 20)
    project.store("2.9.0", kind=Timing, seconds=[0.3] * 20)
    assert "~3.00" in project.call("asv", "compare", "2.8.0", "2.9.0")[0]


@pytest.mark.long
def test_a_first_look_times_each_first_case_against_one_anchor(project):
    for release in default_releases():
        install(release)
    timed = {(t["variant"], t["anchor"]) for t in project.run("--timings-only")["timings"]}
    assert timed == {("registered", "2.8.0"), (None, "2.8.0")}
