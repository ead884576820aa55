"""Holes in malloc's heap. What each step keeps splits the room that its temporaries leave.

The settings that make the heap counter exact also change where malloc puts things: they hide most
holes and make others. So holes are judged only on a run with the allocator as the user has it.
"""

from __future__ import annotations

from bisect import bisect_left
from typing import Iterator

from torchleak.trace.counters import COUNTERS, Samples, Scale
from torchleak.trace.model import PlainRun, ProcessTrace, Series
from torchleak.verdict import thresholds as limit
from torchleak.verdict.model import Fault, Verdict
from torchleak.verdict.trend import Shape, assess, keeps_rising, late_rate


def may_have_holes(verdict: Verdict) -> bool:
    """Whether an exact run keeps a little among large temporaries, or grows unexplained."""
    samples = verdict.samples
    steps = list(samples.get("step", ()))
    if "faulted" not in samples or "resident" in samples or steps[-1] < limit.MIN_STEPS:
        return False
    if any((fault.kind, fault.counter) != ("leak", "heap") for fault in verdict.faults):
        return False  # the search takes several runs, and that fault is to be mended first
    # Logged numbers make no holes: Python keeps them in pools of its own.
    logged = sum(each.rate for each in verdict.allowances if each.cause in ("log", "records"))
    kept = late_rate(steps, samples["heap"]) - logged
    if keeps_rising(steps, samples["rss"], limit.HOLES):
        return late_rate(steps, samples["rss"]) - logged > limit.HOLES_OVER_LIVE * kept
    owners = (a for a in verdict.allowances if a.cause in ("tolerated", "limited", "dataset"))
    if "heap" not in (*verdict.growth, *(each.counter for each in owners if each.rate)):
        return False
    if limit.WEIGHED_STEP not in steps:
        return False
    at = steps.index(limit.WEIGHED_STEP)
    # A huge page is one fault, but stays resident.
    touched = max(samples[name][at] - samples[name][at - 1] for name in ("faulted", "rss"))
    return touched >= max(limit.LEAST_TEMPORARIES, limit.HOLES_OVER_LIVE * kept)


def hole_rate(plain: Samples) -> float:
    """Growth per step of resident memory, where it is holes; else 0.

    `free` is what malloc has taken and does not use. It stands still while a buffer that was
    allocated up front is slowly written to.
    """
    steps = plain["step"]
    if len(steps) <= limit.MIN_STEPS:
        return 0.0
    is_keeping = keeps_rising(steps, plain["heap"], Scale(COUNTERS["heap"].floor, evidence=0))
    late = plain["rss"][bisect_left(steps, steps[-1] / 2) :]
    if 3 * sum(b > a for a, b in zip(late, late[1:])) < len(late):
        return 0.0  # now and then an input is the largest so far
    resident = assess(steps, plain["rss"], limit.HOLES if is_keeping else limit.HOLES_WITHOUT_CAUSE)
    if resident.shape is not Shape.GROWING or late_rate(steps, plain["free"]) < resident.rate / 2:
        return 0.0
    return resident.rate * (resident.rate > limit.HOLES_OVER_LIVE * late_rate(steps, plain["heap"]))


def is_prone_to_holes(plain: Samples) -> bool:
    """Holes came in a burst after the warm-up, though they did not go on."""
    start, half = min(limit.MIN_STEPS, len(plain["step"]) - 1), len(plain["step"]) // 2
    return all(
        min(plain[name][half:]) - plain[name][start] >= limit.BURST for name in ("rss", "free")
    )


def run_with_holes(process: ProcessTrace, series: Series) -> PlainRun | None:
    runs = (run for run in process.plain_runs if run.step_kind == series.step_kind)
    return next((run for run in runs if not run.mmap_threshold and hole_rate(run.samples)), None)


def is_remedy(run: PlainRun, rate: float) -> bool:
    left = late_rate(run.samples["step"], run.samples["rss"])
    return bool(run.mmap_threshold) and left < limit.REMEDY_SHARE * rate


def find_holes(process: ProcessTrace, series: Series) -> Iterator[Fault]:
    if run := run_with_holes(process, series):
        rate, size = hole_rate(run.samples), run.samples["free"][-1] - run.samples["free"][1]
        yield Fault(
            "fragmentation",
            "resident",
            "holes",
            run.step_kind,
            rate,
            max(0, size),
            limit.HOLES.floor,
        )
