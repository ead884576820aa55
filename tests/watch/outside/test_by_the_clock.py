"""Scripted readings from outside: when a warning comes, when none may, and in what words."""

import random
import re

import pytest

from torchleak.measuring.request import Request
from torchleak.protocol.jobs import Step
from torchleak.report.finding import record_lines
from torchleak.report.watching import Announcer
from torchleak.report.watching_html import render_page
from torchleak.support.masking import Mask
from torchleak.support.units import GIB, KIB, MIB
from torchleak.targets.command import read_command
from torchleak.trace.model import Ending, Limits, Room
from torchleak.watch.job import WatchedJob
from torchleak.watch.outside.sampler import pause_at
from torchleak.watch.outside.track import Track

ROOM = Room(16 * GIB)


class Script(WatchedJob):
    def __init__(self, budget=30, tolerate=None):
        command = read_command(["server"], Step())
        super().__init__(
            Request(command, limits=Limits(budget), tolerate=tolerate, is_watched=True)
        )
        self.said, self.from_files = [], lambda time: 0

    def _ending(self, status):
        return Ending("well")

    def run(self, seconds, resident=lambda time: 0, device=None, capacity=16 * GIB, looks=30):
        track, announcer, time, due = Track(0), Announcer(), 0, 0
        while time < seconds:
            values = {"resident": 100 * MIB + round(resident(time))}
            values["from_files"] = round(self.from_files(time))
            if device:
                used = min(capacity, round(device(time)))
                values |= {"device_used": used, "device_room": capacity - used}
            track.add(values, time)
            for reading in track.take():
                self.hear(1, reading)
            if time >= due:
                self.state, due = self.appraise(ROOM), time + seconds / looks
                self.said += [(time, text) for text in announcer.news(self.state, 0)]
            time += pause_at(time)
        return self

    @property
    def at_its_end(self):
        return self.appraise(ROOM, 0).record


def test_a_leak_is_told_by_the_second_and_never_by_the_step():
    script = Script().run(60, lambda time: time * 2 * MIB)
    ((time, warning),) = script.said
    assert 30 <= time <= 36
    assert "resident memory grew by 2,048 KiB a second" in warning
    assert "host is full in about 2.3 hours" in warning
    record = script.state.record
    assert record.details["bytes_per_second"] == pytest.approx(2 * MIB, rel=0.01)
    assert record.bytes_per_step == record.details["faults"][0]["bytes_per_step"]
    assert record.bytes_per_step == pytest.approx(record.resident_bytes_per_step, rel=0.02)
    assert record.details["seconds_left"] == pytest.approx(8 * 1024, rel=0.01)
    assert record.curve[-1] == pytest.approx((record.steps, record.steps * 2 * MIB), rel=0.03)
    lines = "\n".join(line.plain for line in record_lines(record))
    assert "7,200 MiB an hour" in lines
    page = re.sub(r"<style>.*?</style>", "", render_page(record, script.state, Mask()), flags=re.S)
    assert "/second" in page and "step" not in warning + lines + page


HEALTHY = {
    "flat": lambda time: 0,
    "start-up ramp": lambda time: min(time, 20) * 50 * MIB,
    "weights that take a third of the room": lambda time: min(time, 5) * GIB,
    "fading ramp": lambda time: 500 * MIB * (1 - 0.9**time),
    "short teeth": lambda time: time % 1.7 * 100 * MIB,
    "long teeth": lambda time: time % 23 * 20 * MIB,
    "teeth that fall slowly": lambda time: abs((time + 7) % 14 - 7) * 30 * MIB,
    "late, brief cache": lambda time: min(max(0, time - 60), 15) * 20 * MIB,
    "one late jump": lambda time: (time > 80) * GIB,
    "requests of any size": lambda time: random.Random(time).randrange(GIB),
    "creeping pages": lambda time: time * 3 * KIB,
}


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_process_gets_no_warning(name):
    script = Script().run(150, HEALTHY[name])
    assert script.said == []
    assert script.at_its_end.verdict in ("clean", "bounded")
    assert "step" not in " ".join([script.at_its_end.reason, *script.at_its_end.notes])


def test_a_leak_under_a_sawtooth():
    script = Script().run(300, lambda time: time % 9 * 10 * MIB + time * 3 * MIB)
    assert len(script.said) == 1
    assert script.state.record.bytes_per_step == pytest.approx(3 * MIB, rel=0.25)


def test_a_slow_leak_in_the_allocators_segments():
    script = Script().run(1800, device=lambda time: GIB + time // 40 * 20 * MIB, looks=15)
    record = script.state.record
    assert len(script.said) == 1 and (record.counter, record.details["fills"]) == (
        "device_used",
        "device",
    )
    assert record.bytes_per_step == pytest.approx(MIB / 2, rel=0.15)


def test_a_device_that_fills_is_foretold_sooner_than_the_budget():
    script = Script().run(8, device=lambda time: time * 128 * MIB, capacity=GIB)
    time, warning = script.said[0]
    assert time < 5 and "device is full in about 4 seconds" in warning


@pytest.mark.parametrize(
    "curves",
    [
        {"resident": lambda time: (time if time < 3 else 3 - 9 * (time - 3)) * 50 * MIB},
        {"device": lambda time: max(0, time - 2.5) * GIB, "capacity": 400 * MIB},
    ],
    ids=["it frees all", "it reports a full device"],
)
def test_the_way_out_of_a_process_does_not_hide_its_leak(curves):
    assert Script().run(3.3, **curves, looks=1).at_its_end.verdict == "leak"


@pytest.mark.parametrize(("seconds", "verdict"), [(3, "inconclusive"), (45, "leak")])
def test_a_process_that_ends_while_it_loads_its_libraries_has_shown_no_leak(seconds, verdict):
    script = Script()
    script.from_files = lambda time: time * 30 * MIB
    assert script.run(seconds, lambda time: time * 20 * MIB, looks=1).at_its_end.verdict == verdict


def test_growth_that_was_let_go_well_before_the_end_is_no_leak():
    record = Script().run(5, lambda time: min(time, 3) * 50 * MIB - (time > 3) * MIB).at_its_end
    assert record.verdict == "bounded"


@pytest.mark.parametrize(("tolerate", "warnings"), [(MIB, 1), (3 * MIB, 0)])
def test_what_is_tolerated_is_bytes_a_second(tolerate, warnings):
    script = Script(tolerate=tolerate).run(60, lambda time: time * 2 * MIB, looks=6)
    assert len(script.said) == warnings
    assert script.state.record.details["bytes_per_second"] == pytest.approx(2 * MIB, rel=0.01)
