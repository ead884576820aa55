"""Hours of scripted readings: when a warning comes, and when none may."""

import random

import msgspec
import pytest

from torchleak.measuring.process_tree import host_room
from torchleak.measuring.request import Request
from torchleak.protocol.jobs import Step
from torchleak.protocol.messages import Environment, Hello, Raised, Reading
from torchleak.records.model import Record
from torchleak.report.watching import Announcer
from torchleak.report.watching_html import render_page
from torchleak.support.masking import Mask
from torchleak.support.units import GIB, KIB, MIB
from torchleak.targets.command import read_command
from torchleak.trace.model import Exhaustion, Limits, Room, Series
from torchleak.trace.steps import Identity, Loop, LoopProgress, StepKind
from torchleak.watch.job import MOST_PROCESSES, WatchedJob
from torchleak.watch.thinning import Thinner

HOUR, BASE, ROOM = 3600, 300 * MIB, Room(16 * GIB)
TRAINING = StepKind("optimizer")


class Script:
    def __init__(self, budget=30, tolerate=None):
        command = read_command(["python"], Step())
        self.job = WatchedJob(
            Request(command, limits=Limits(budget), tolerate=tolerate, is_watched=True)
        )
        self.job.hear(1, Hello(1, 0, "python"))
        self.job.hear(1, Environment("2.8.0", "3.11", None))
        self.announcer, self.said, self.noise = Announcer(), [], random.Random(0)

    def see(self, time, step, heap, *, pid=1, step_kind=TRAINING, running=(), **values):
        heap = BASE + round(heap) + self.noise.randrange(20 * KIB)
        values = {"pass": 1, "python_objects": 0, "resident": heap, **values}
        values = {**values, "step": step, "heap": heap}
        self.job.hear(pid, Reading(step_kind, values, 1000 + time, running, Identity()))

    def appraise(self, time, room=ROOM):
        self.state = self.job.appraise(room)
        self.said += [(time, text) for text in self.announcer.news(self.state, 0)]

    def run(self, seconds, heap, pace=1.0, more=lambda step: {}, looks=150):
        """A reading each second, of steps that take `pace`."""
        for time in range(seconds):
            step = round(time / pace)
            self.see(time, step, heap(step), **more(step))
            if time % max(1, seconds // looks) == 0:
                self.appraise(time)
        return self


def in_epochs(length):
    return lambda step: {
        "pass": 1 + step // length,
        "running": (LoopProgress(None, length - step % length),),
    }


@pytest.mark.parametrize("more", [lambda step: {}, in_epochs(5000), in_epochs(10)])
def test_a_mebibyte_in_a_second_is_found_within_a_minute_and_said_once(more):
    script = Script().run(140, lambda step: step * MIB, more=more)
    ((time, warning),) = script.said
    assert 30 <= time <= 46
    assert "main process (pid 1)" in warning and "host is full in about 4.6 hours" in warning
    record = script.state.record
    assert record.bytes_per_step == pytest.approx(MIB, rel=0.02)
    assert record.details["seconds_left"] == pytest.approx(16 * 1024, rel=0.02)


HEALTHY = {
    "warm-up": (lambda step: min(step, 25 * 50) * 200 * KIB, lambda step: {}),
    "fading warm-up": (lambda step: 200 * MIB * (1 - 0.998**step), lambda step: {}),
    "epochs of 40 s": (lambda step: step % 2000 * 100 * KIB, in_epochs(2000)),
    "buffer of 20 s": (lambda step: step % 1013 * MIB, lambda step: {}),
    "late, brief cache": (lambda step: min(max(0, step - 20_000), 750) * MIB, lambda step: {}),
    "one late jump": (lambda step: (step > 20_000) * GIB, lambda step: {}),
    "logs": (lambda step: step * 900, lambda step: {"python_objects": 12 * step}),
    "old garbage": (
        lambda step: step % 4000 * 6 * KIB,
        lambda step: {"python_objects": step % 4000 * 40},
    ),
    "batches of any size": (lambda step: random.Random(step).randrange(GIB), lambda step: {}),
}


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_job_gets_no_warning(name):
    heap, more = HEALTHY[name]
    script = Script().run(600, heap, pace=0.02, more=more, looks=120)
    assert script.said == []
    assert script.job.appraise(ROOM, 0).record.verdict in ("clean", "bounded")


def test_a_leak_under_the_sawtooth_of_epochs():
    script = Script().run(
        600, lambda step: step % 1000 * 100 * KIB + step * 40 * KIB, 0.02, in_epochs(1000)
    )
    assert len(script.said) == 1
    assert script.state.record.bytes_per_step == pytest.approx(40 * KIB, rel=0.25)


def test_growth_that_starts_after_six_hours():
    script = Script().run(6 * HOUR, lambda step: 0, looks=5)
    for second in range(60):
        script.see(6 * HOUR + second, 6 * HOUR + second, second * MIB)
        script.appraise(second)
    ((time, _),) = script.said
    assert 20 <= time <= 45
    record = script.job.appraise(ROOM, -9).record
    assert (record.verdict, record.steps) == ("leak", 6 * HOUR + 59)
    assert record.bytes_per_step == pytest.approx(MIB, rel=0.1)
    assert record.curve[-1][1] == pytest.approx(59 * MIB, rel=0.1)


def test_a_slow_leak_is_found_once_it_amounts_to_something():
    script = Script().run(2 * HOUR, lambda step: step * 700, pace=0.1, looks=30)
    assert len(script.said) == 1
    assert script.state.record.bytes_per_step == pytest.approx(700, rel=0.1)


def test_a_warning_is_withdrawn_when_a_cache_is_full():
    script = Script().run(200, lambda step: min(step, 60) * MIB)
    assert ["withdrawn" in text for _, text in script.said] == [False, True]
    assert script.job.appraise(ROOM, 0).record.verdict == "bounded"


def test_growth_is_not_followed_while_memory_runs_out():
    script = Script()
    for step in range(40):
        script.see(step / 10, step, 0, device_allocated=step * 30 * MIB, device_room=GIB)
        script.appraise(step / 10)
    assert script.said[0][0] < 2 and "device is full in about 3 seconds" in script.said[0][1]


def test_the_time_left_allows_for_the_steps_own_peak():
    script = Script(budget=5)
    for step in range(200):
        kept = step * 8 * MIB
        device = {"device_room": 16 * GIB - kept, "device_peak": 12 * GIB + kept}
        script.see(step / 25, step, 0, device_allocated=kept, **device)
    script.appraise(8)
    assert script.state.record.details["seconds_left"] == pytest.approx((512 - 199) / 25, abs=1)


def test_the_time_left_allows_for_what_each_kept_tensor_strands():
    script = Script(budget=5)
    for step in range(200):
        kept = step * 8 * MIB
        device = {"device_room": 4000 * MIB - kept, "device_split": step * 2 * MIB}
        script.see(step / 25, step, 0, device_allocated=kept, **device)
    script.appraise(8)
    assert script.state.record.details["seconds_left"] == pytest.approx((400 - 199) / 25, abs=0.5)


def test_the_warning_is_repeated_when_the_end_is_much_nearer():
    script = Script()
    for step in range(900):
        script.see(step, step, step * MIB)
        if step % 10 == 0:
            script.appraise(step, Room((1000 - step) * MIB, "cgroup"))
    assert len(script.said) == 2 and "cgroup is full in about 4.0 minutes" in script.said[1][1]


def test_ranks_fill_one_host_together():
    script = Script()
    for step in range(40):
        for pid in (1, 2):
            script.see(step, step, step * MIB, pid=pid)
    script.appraise(40)
    assert script.state.record.details["seconds_left"] == pytest.approx(8 * 1024, rel=0.02)


@pytest.mark.parametrize(("seconds_left", "warnings"), [(100, 0), (10 * HOUR, 1)])
def test_loading_data_is_no_leak_if_it_fits(seconds_left, warnings):
    loop = Loop("train.py", 3, has_sequel=True)
    where = {"step_kind": StepKind("loop", loop), "running": (LoopProgress(loop, seconds_left),)}
    assert len(Script().run(90, lambda step: step * MIB, more=lambda step: where).said) == warnings


def test_tolerated_growth_and_descriptors():
    assert Script(tolerate=2 * MIB).run(90, lambda step: step * MIB).said == []
    script = Script().run(90, lambda step: 0, more=lambda step: {"descriptors": 9 + step})
    assert "descriptors grew by 1 a step" in script.said[0][1]


def test_memory_is_bounded_in_readings_and_in_processes():
    series, rows = Series(TRAINING), []
    thinner = Thinner(series)
    for step in range(32_001):
        series.add({"step": step, "pass": 1, "heap": step % 7}, step)
        thinner.after_reading()
        rows.append(len(series.times))
    assert max(rows) - max(rows[:16_000]) < 200  # as many more for each doubling
    assert (series.samples["step"][0], series.steps, series.deepest_falls) == (
        0,
        32_000,
        {"heap": 6},
    )

    script = Script().run(40, lambda step: step * MIB)
    for pid in range(2, 1000):
        script.see(100 + pid, 0, 0, pid=pid)
    assert len(pids := [p.pid for p in script.job.trace.processes]) == MOST_PROCESSES and 1 in pids


@pytest.mark.parametrize(
    ("membership", "folder", "files"),
    [
        ("0::/job/step", "job", {"max": 900, "current": 700, "stat": "inactive_file 50\nanon 9"}),
        (
            "4:memory:/job/step",
            "memory/job",
            {"limit_in_bytes": 900, "usage_in_bytes": 700, "stat": "total_active_file 50"},
        ),
    ],
)
def test_the_room_under_a_cgroup_above_ours(tmp_path, membership, folder, files):
    files = {f"sys/fs/cgroup/{folder}/memory.{name}": text for name, text in files.items()}
    for name, text in {"proc/self/cgroup": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert host_room(tmp_path) == Room(250, "cgroup")


@pytest.mark.parametrize("seed", range(12))
def test_any_readings_give_a_record_and_a_page(seed):
    """Lost readings, several kinds of step, jumps, and a device that comes late."""
    chance, script = random.Random(seed), Script(budget=2)
    outer = Loop("train.py", 1, has_sequel=seed % 5 == 0)
    inner = Loop("train.py", 2, outer)
    step_kinds = [
        StepKind("loop", outer),
        StepKind("loop", inner),
        StepKind("model", inner),
        TRAINING,
    ]
    steps, heap = dict.fromkeys(chance.sample(step_kinds, 1 + seed % 4), seed % 3), 0
    for time in range(chance.choice([1, 3, 8, 90])):
        step_kind = chance.choice(list(steps))
        heap += chance.choice([0, MIB, 9 * MIB, -MIB * (seed % 2)])
        device = {"device_allocated": abs(heap)} if time > 5 else {}
        script.see(
            time, steps[step_kind], heap, step_kind=step_kind, **{"pass": 1 + time // 9}, **device
        )
        steps[step_kind] += chance.choice([1, 1, 30])
        script.appraise(time)
    full = Exhaustion("device", "ran out of memory", GIB, MIB * (seed % 2))
    script.job.hear(1, Raised("full", exhaustion=full if seed % 3 == 0 else None))
    state = script.job.appraise(ROOM, chance.choice([0, 1, -9]))
    record = msgspec.json.decode(msgspec.json.encode(state.record), type=Record)
    assert f"<strong>{record.verdict}" in render_page(record, state, Mask())
