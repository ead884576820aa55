"""The rules, on scripted numbers fed through the real sampling schedule."""

import math
import random
from itertools import accumulate

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from verdict.scripted import answer_to, follow, judged, trace_of

from torchleak.support.units import GIB, KIB, MIB
from torchleak.trace.model import Census, Exhaustion, Limits, Weighed
from torchleak.trace.outcomes import exit_code

seeded = settings(derandomize=True, deadline=None, max_examples=60, database=None)


def first(count, **counters):
    counters.setdefault("heap", lambda step: 0)
    steps = list(range(count + 1))
    return {"step": steps, **{name: [f(step) for step in steps] for name, f in counters.items()}}


def noise(seed, size):
    generator = random.Random(seed)
    return lambda step: generator.randrange(size + 1)


def test_flat_is_clean_and_stops_early():
    finding = follow(heap=lambda step: 90 * MIB)
    assert (finding.verdict, finding.bytes_per_step, finding.counter) == ("clean", 0, None)
    assert finding.detection_limit_bytes == 16
    assert 250 <= finding.steps < 300


def test_a_run_does_not_end_early_while_the_answer_is_in_doubt():
    # As Python 3.9 caches a function's globals once it has been called often enough.
    finding = follow(heap=lambda step: 4700 * (step >= 256) + 3950 * (step >= 418))
    assert (finding.verdict, finding.plateau_bytes) == ("bounded", 8650)


@seeded
@given(st.integers(32, 400_000), st.sampled_from([1, 2, 7, 50, 128, 200]), st.integers(0, 49))
def test_steady_growth_is_a_leak_at_its_rate(rate, period, phase):
    finding = follow(heap=lambda step: (step + phase) // period * period * rate)
    assert (finding.verdict, finding.counter) == ("leak", "heap")
    assert finding.bytes_per_step == pytest.approx(rate, rel=0.1)


@seeded
@given(st.integers(64, 400_000), st.integers(100, 2000), st.sampled_from([1, 10]))
def test_a_cache_that_fills_is_bounded_at_its_size(entry, entries, period):
    finding = follow(heap=lambda step: min(step, entries) // period * period * entry)
    assert (finding.verdict, finding.bytes_per_step) == ("bounded", 0)
    assert finding.plateau_bytes == pytest.approx(entry * entries, rel=0.1)


@seeded
@given(st.integers(), st.integers(20, 700))
def test_a_cache_with_random_keys_is_never_a_leak(seed, keys):
    generator, seen, sizes = random.Random(seed), set(), []
    for _ in range(2501):
        seen.add(generator.randrange(keys))
        sizes.append(len(seen) * 10_000)
    assert follow(heap=sizes.__getitem__).verdict in ("bounded", "inconclusive")


@settings(seeded, max_examples=300)
@given(st.integers(), st.integers(1, 100 * MIB), st.sampled_from([0.001, 0.02, 0.2, 1.0]))
def test_noise_is_never_a_leak(seed, size, seconds_per_step):
    assert follow(seconds_per_step, heap=noise(seed, size)).verdict != "leak"


@seeded
@given(st.integers(), st.integers(100, 100_000))
def test_a_leak_is_seen_through_noise(seed, rate):
    jitter = noise(seed, 40 * rate)
    finding = follow(heap=lambda step: step * rate + jitter(step))
    assert finding.verdict == "leak"
    assert finding.bytes_per_step == pytest.approx(rate, rel=0.1)


@seeded
@given(st.integers(2, 1200), st.integers(100, 100_000))
def test_a_buffer_that_is_flushed_is_no_leak(period, rate):
    assert follow(heap=lambda step: step % period * rate).verdict != "leak"


@seeded
@given(st.integers(3, 2400), st.integers(1, 100 * MIB))
def test_a_one_off_jump_neither_makes_nor_bends_a_leak(at, jump):
    limits = Limits(min_steps=2500)
    assert follow(limits=limits, heap=lambda step: jump * (step >= at)).verdict != "leak"
    finding = follow(heap=lambda step: 1000 * step + jump * (step >= at))
    assert finding.verdict == "leak"
    assert finding.bytes_per_step == pytest.approx(1000, rel=0.1)


def test_a_leak_on_random_steps_is_found_unless_it_happens_to_pause_at_the_end():
    verdicts = []
    for seed in range(40):
        generator = random.Random(seed)
        steps = (step == 100 or generator.random() < 1 / 50 for step in range(2501))
        kept = list(accumulate(50 * KIB * leaks for leaks in steps))
        verdicts.append(follow(heap=kept.__getitem__).verdict)
    assert verdicts.count("leak") >= 36


def test_a_small_leak_outlasts_a_large_cache():
    finding = follow(heap=lambda step: 50_000 * min(step, 1500) + 100 * step)
    assert (finding.verdict, finding.bytes_per_step) == ("leak", 100)


def test_a_fading_rise_is_not_a_leak():
    finding = follow(heap=lambda step: 100 * MIB * (1 - math.exp(-step / 300)))
    assert finding.verdict == "inconclusive"
    assert "--steps" in finding.reason


def test_slow_steps_find_a_large_leak_within_the_budget():
    finding = follow(0.5, heap=lambda step: step * MIB)
    assert (finding.verdict, finding.bytes_per_step) == ("leak", MIB)
    assert finding.steps <= 30
    assert "time budget" in finding.reason


def test_slow_steps_cannot_tell_a_trickle_from_warm_up():
    finding = follow(0.5, heap=lambda step: step * 100)
    assert (finding.verdict, finding.bytes_per_step) == ("inconclusive", None)
    assert "--budget" in finding.reason


def test_a_huge_leak_is_followed_for_five_steps():
    finding = follow(heap=lambda step: step * 400 * MIB)
    assert (finding.verdict, finding.steps, finding.bytes_per_step) == ("leak", 5, 400 * MIB)


def test_the_largest_counter_is_reported_not_the_sum():
    finding = follow(heap=lambda step: 600 * step, device_allocated=lambda step: 131072 * step)
    assert (finding.counter, finding.bytes_per_step) == ("device_allocated", 131072)
    assert finding.growth == {"heap": 600, "device_allocated": 131072}


def test_descriptors_leak_without_bytes():
    finding = follow(descriptors=lambda step: step // 50)
    assert (finding.verdict, finding.counter, finding.bytes_per_step) == ("leak", "descriptors", 0)
    assert finding.growth["descriptors"] == pytest.approx(0.02, rel=0.1)


def test_thread_stacks_do_not_count_as_bytes():
    finding = follow(threads=lambda step: step, mapped=lambda step: step * 8 * MIB)
    assert (finding.verdict, finding.counter) == ("leak", "threads")


@pytest.mark.parametrize(("freed", "verdict"), [(4 * KIB, "clean"), (64 * KIB, "cycle")])
def test_cycle_needs_more_than_ordinary_garbage(freed, verdict):
    finding = judged(first(300, freed_heap=lambda step: freed), "quiet")
    assert finding.verdict == verdict
    assert finding.bytes_per_step == (freed if verdict == "cycle" else 0)


def test_one_large_collection_is_no_cycle():
    assert (
        judged(first(300, freed_heap=lambda step: GIB * (step == 280)), "quiet").verdict == "clean"
    )


def test_precedence():
    stranded = {"stranded": lambda step: 4 * GIB, "held": lambda step: 256 * MIB}
    cycle = {"freed_heap": lambda step: MIB}
    cache = {"mapped": lambda step: min(step, 9) * MIB}
    leak = {"heap": lambda step: step * KIB}
    for verdict, counters in [
        ("bounded", cache),
        ("fragmentation", cache | stranded),
        ("cycle", cache | stranded | cycle),
        ("leak", cache | stranded | cycle | leak),
    ]:
        assert judged(first(300, **counters), "budget").verdict == verdict


def test_a_large_model_may_strand_a_little():
    samples = first(300, stranded=lambda step: 300 * MIB, held=lambda step: 8 * GIB)
    finding = judged(samples, "quiet")
    assert (finding.verdict, finding.stranded_bytes) == ("clean", 300 * MIB)


def test_too_few_steps_is_inconclusive_with_nothing_measured():
    finding = judged(first(3, heap=lambda step: step * GIB), "ended")
    assert (finding.verdict, finding.bytes_per_step, finding.steps) == ("inconclusive", None, 3)


@pytest.mark.parametrize(
    ("counters", "stranded", "verdict"),
    [
        ({"device_allocated": lambda step: step * 6 * GIB}, 0, "leak"),
        ({}, 4 * GIB, "fragmentation"),
        ({}, GIB // 2, "error"),
        ({"heap": lambda step: step * MIB}, 0, "error"),  # host growth did not fill the device
    ],
)
def test_running_out_of_device_memory(counters, stranded, verdict):
    exhaustion = Exhaustion("device", "ran out", stranded=stranded, shortfall=GIB)
    assert judged(first(2, **counters), "ended", exhaustion).verdict == verdict


def test_exit_codes_are_those_of_git_bisect():
    assert [exit_code(v) for v in ("leak", "cycle", "fragmentation")] == [1, 1, 1]
    assert [exit_code(v) for v in ("bounded", "clean")] == [0, 0]
    assert [exit_code(v) for v in ("inconclusive", "unsupported", "error")] == [125, 125, 125]


@pytest.mark.parametrize(
    ("kept", "verdict"),
    [
        (lambda step: 4 * MIB * (step > 130), "bounded"),
        (lambda step: 4 * MIB * (step // 130), "leak"),
        (lambda step: 4 * MIB * ((step > 130) + (step > 270) * 9), "inconclusive"),
    ],
    ids=["once", "again and again", "unlike"],
)
def test_one_jump_is_no_plateau_until_the_next_is_overdue(kept, verdict):
    finding = follow(0.1, source="optimizer", heap=kept)
    assert (finding.verdict, finding.steps > 2 * 130) == (verdict, True)
    assert ("raise --budget" in finding.reason) == (verdict == "inconclusive")


@pytest.mark.parametrize("slowdown", [1, 4, 9])
def test_a_busy_machine_takes_no_steps_from_the_budget(slowdown):
    lost = {"waited": lambda step: step * 0.01 * (slowdown - 1) * 1e6}
    late = follow(0.01 * slowdown, source="optimizer", heap=lambda n: max(0, n - 600) * KIB, **lost)
    assert (late.verdict, late.steps) == ("leak", pytest.approx(1500, abs=30))


def test_a_tiny_leak_takes_no_blame_for_running_out():
    ran_out = Exhaustion("host", "ran out")
    assert judged(first(600, heap=lambda step: 64 * step), "ended", ran_out).verdict == "error"


@pytest.mark.parametrize(("stop", "verdict"), [("ended", "bounded"), ("budget", "inconclusive")])
def test_a_jump_at_the_last_batch_is_final_only_if_the_program_has_ended(stop, verdict):
    samples = first(27, mapped=lambda step: 512 * KIB * (step >= 26))
    assert judged(samples, stop, source="backward").verdict == verdict


@pytest.mark.parametrize(("left", "verdict"), [(6 * KIB, "clean"), (60 * KIB, "bounded")])
def test_what_subtracting_a_log_leaves_is_no_plateau(left, verdict):
    steps = list(range(2401))
    heap = [40 * step + min(left, step * left // 500) for step in steps]
    trace = trace_of({"step": steps, "heap": heap}, source="optimizer")
    (process,) = trace.processes
    process.censuses += [
        Census(process.latest.step_kind, step, {"log": Weighed("log", {"heap": 40 * step})})
        for step in (120, 960)
    ]
    assert answer_to(trace).verdict == verdict
