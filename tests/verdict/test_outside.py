"""Memory outside the live heap, on scripted numbers. Each fault has a healthy twin."""

import math
import random

import pytest
from verdict.scripted import follow, judged, trace_of

from torchleak.answer.fields import details
from torchleak.probe.sampler import next_stride
from torchleak.support.units import GIB, KIB, MIB
from torchleak.verdict.holes import hole_rate, may_have_holes
from torchleak.verdict.judge import judge

CUDA = ("device_allocated", "device_driver", "pinned", "refusals")
CACHE = (*CUDA, "held", "stranded", "pooled", "device_reserved", "segments", "flushes")


def run(count=1000, flat=(), **counters):
    steps = [0]
    while steps[-1] < count:
        steps.append(min(count, steps[-1] + next_stride(steps[-1])))
    still = {name: [0] * len(steps) for name in ("heap", "rss", *flat)}
    moving = {name: [int(value(step)) for step in steps] for name, value in counters.items()}
    return {"step": steps, **still, **moving}


def verdict(samples):
    finding = judged(samples, observer="catalogue")
    return finding, " ".join(finding.notes)


def saturating(size, steps):
    return lambda step: size * (1 - math.exp(-step / steps))


def test_holes_are_growth_that_malloc_has_and_does_not_use():
    grows = {"rss": lambda n: n * MIB, "heap": lambda n: n * KIB}
    assert hole_rate(run(500, free=lambda n: n * 1023 * KIB, **grows)) == pytest.approx(MIB)
    # A buffer that was allocated up front, and is slowly written to.
    assert hole_rate(run(500, free=lambda n: MIB, **grows)) == 0


def test_holes_beside_a_leak_of_a_fifth_their_size_are_not_the_story():
    samples = run(500, rss=lambda n: n * MIB, free=lambda n: n * 0.8 * MIB, heap=lambda n: n * 2e5)
    assert hole_rate(samples) == 0


@pytest.mark.parametrize("seed", range(20))
def test_a_heap_that_grows_to_fit_inputs_of_changing_size_has_no_holes(seed):
    generator, largest = random.Random(seed), [0]
    for _ in range(1000):
        largest.append(max(largest[-1], generator.expovariate(1 / (60 * MIB))))
    samples = run(rss=largest.__getitem__, free=largest.__getitem__, heap=lambda n: 100 * n)
    assert hole_rate(samples) == 0


@pytest.mark.parametrize(
    ("kept", "touched", "looks"),
    [(KIB, MIB, True), (KIB, 16 * KIB, False), (MIB, 2 * MIB, False), (0, GIB, False)],
)
def test_only_a_little_kept_among_large_temporaries_costs_a_second_run(kept, touched, looks):
    samples = run(heap=lambda n: n * kept, faulted=lambda n: touched * (n >= 4))
    assert may_have_holes(judge(trace_of(samples))) is looks


def test_resident_growth_that_nothing_accounts_for_is_said_but_is_no_fault():
    finding, notes = verdict(run(rss=lambda n: n * 100 * KIB))
    assert (finding.verdict, finding.resident_bytes_per_step) == ("clean", 100 * KIB)
    assert "grows by 100 KiB a step, which live memory does not account for" in notes


def test_a_slow_warm_up_of_resident_memory_is_no_fault():
    finding, notes = verdict(run(rss=saturating(400 * MIB, 60)))
    assert finding.verdict == "clean"
    assert "Resident memory grew by 36" in notes


def test_a_leak_that_accounts_for_resident_memory_needs_no_note():
    finding, notes = verdict(run(rss=lambda n: n * MIB, heap=lambda n: n * MIB))
    assert (finding.verdict, finding.resident_bytes_per_step, notes) == ("leak", MIB, "")


def test_host_growth_is_said_beside_a_larger_leak_on_the_device():
    host = {"rss": lambda n: n * MIB, "heap": lambda n: n * MIB}
    finding, notes = verdict(run(flat=CUDA, device_allocated=lambda n: n * 2 * MIB, **host))
    assert finding.counter == "device_allocated"
    assert "Resident memory grows by 1,024 KiB a step" in notes


@pytest.mark.parametrize(
    ("copied", "expected", "named"),
    [
        (saturating(500 * MIB, 8000), "leak", True),
        (saturating(500 * MIB, 700), "leak", True),
        (saturating(500 * MIB, 50), "clean", True),
        (saturating(40 * MIB, 700), "clean", False),  # a small list of file names
        (lambda n: 18 * 1024 * n, "clean", False),  # a healthy loader's first thousands of steps
        (lambda n: 120 * MIB * (n > 100) + 18 * 1024 * n, "leak", True),
        (lambda n: 60 * MIB * (n > 800), "clean", False),  # a worker's first full collection
    ],
)
def test_workers_that_copy_their_parent(copied, expected, named):
    samples = run(flat=["children"], copied=copied, processes=lambda n: 2)
    finding, notes = verdict(samples)
    assert (finding.verdict, "copy-on-write" in notes) == (expected, named)
    if expected == "leak":
        assert finding.counter == "children"
        assert finding.bytes_per_step == pytest.approx((copied(1000) - copied(500)) / 500, rel=0.15)
        assert finding.curve[-1][1] == pytest.approx(copied(1000), rel=0.01)


@pytest.mark.parametrize(
    ("copied", "expected"),
    [
        (lambda n: 64 * KIB * n + 5 * MIB * (n > 80), "leak"),
        (lambda n: 18 * KIB * n + 5 * MIB * (n > 80), "clean"),
        (saturating(30 * MIB, 250), "clean"),
    ],
)
def test_an_early_jump_does_not_pass_for_copying_that_slows_down(copied, expected):
    assert follow(children=lambda n: 0, copied=copied, processes=lambda n: 1).verdict == expected


def test_a_full_device_is_no_plateau():
    fills = {"device_allocated": lambda n: min(n, 100) * GIB}
    finding, _ = verdict(run(flat=CUDA, refusals=lambda n: max(0, n - 100), **fills))
    assert (finding.verdict, finding.bytes_per_step) == ("leak", GIB)
    assert "caught 900 out-of-memory errors" in finding.reason
    assert verdict(run(flat=CUDA, **fills))[0].verdict == "bounded"


def test_a_search_for_the_largest_batch_is_no_leak():
    search = {"device_allocated": lambda n: (n if n < 20 else 10) * GIB}
    finding, notes = verdict(run(flat=CUDA, refusals=lambda n: n >= 20, **search))
    assert finding.verdict == "bounded"
    assert "that the program caught: 1." in notes


def test_kernels_that_the_driver_loads_late_are_no_leak():
    finding, _ = verdict(run(flat=CUDA, device_driver=lambda n: 400 * MIB + 2 * MIB * (n > 950)))
    assert finding.verdict == "clean"


def test_counters_that_cuda_does_not_use_leave_the_limit_as_it_is():
    assert verdict(run(flat=CUDA))[0].detection_limit_bytes == 16


def test_pinned_memory():
    finding, _ = verdict(run(flat=CUDA, pinned=lambda n: n * MIB))
    assert (finding.verdict, finding.counter, finding.bytes_per_step) == ("leak", "pinned", MIB)
    finding, notes = verdict(run(flat=CUDA, pinned=lambda n: 512 * MIB))
    assert (finding.verdict, "512 MiB of host memory is pinned" in notes) == ("clean", True)


@pytest.mark.parametrize(("heap_per_step", "expected"), [(250, "bounded"), (5000, "leak")])
def test_a_growing_cache_is_no_leak_and_hides_none(heap_per_step, expected):
    cache = {"device_reserved": lambda n: n * 8 * MIB, "segments": lambda n: n}
    finding, notes = verdict(run(flat=CACHE, heap=lambda n: n * heap_per_step, **cache))
    assert finding.verdict == expected
    assert "can give back 8,000 MiB of it" in notes


def test_no_tolerance_covers_a_device_that_has_filled():
    fills = {"device_allocated": lambda n: min(n, 100) * MIB}
    samples = run(flat=CUDA, refusals=lambda n: max(0, n - 100), **fills)
    assert judged(samples, tolerate=2 * MIB).verdict == "leak"


def test_a_tolerated_leak_hides_no_stranded_memory():
    stranded = {"stranded": lambda n: GIB, "held": lambda n: MIB}
    finding = judged(run(heap=lambda n: 40 * n, **stranded), tolerate=2 * KIB)
    assert (finding.verdict, finding.stranded_bytes) == ("fragmentation", GIB)


def test_the_time_left_is_that_of_a_small_shared_memory():
    shared = {"mapped": lambda n: n * 32 * KIB, "shared_room": lambda n: 64 * MIB - n * 32 * KIB}
    found = details(trace := trace_of(run(**shared)), judge(trace))
    assert (found["fills"], found["steps_until_full"]) == ("shared memory", 2048)
