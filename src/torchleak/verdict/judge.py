"""One series of readings in, one verdict out."""

from __future__ import annotations

from bisect import bisect_left
from dataclasses import dataclass, field, replace
from statistics import median
from typing import Literal, Mapping, Sequence

from torchleak.support.units import GIB, KIB, MIB, format_bytes
from torchleak.verdict.copies import copy_rate, may_yet_be_notable
from torchleak.verdict.trend import WARM_UP_STEPS, Scale, Shape, Trend, assess, is_quiet

# Raise this when a change to the probe or to these rules makes old and new figures incomparable.
METHOD = 1

Verdict = Literal[
    "leak", "cycle", "fragmentation", "bounded", "clean", "inconclusive", "unsupported", "error"
]
FAULTS = ("leak", "cycle", "fragmentation")
"""Gravest first."""
CONCLUSIVE = (*FAULTS, "bounded", "clean")

Samples = Mapping[str, Sequence[int]]
"""Columns of readings: `step`, counters, `freed_<counter>` by gc, `stranded` and `held`."""

Stop = Literal["quiet", "steps", "budget", "piled", "ended", "exhausted"]
Resource = Literal["host", "device", "descriptors"]

# malloc's smallest block is 32 B, so the smallest leak on every step is twice this floor. Warm-up
# trickles in by a few KiB in all, which the evidence has to exceed.
_EXACT = Scale(floor=16, evidence=8 * KIB, short_run_factor=4)
# Pages move in lumps, and for reasons of the allocator's own.
_PAGES = Scale(floor=4 * KIB, evidence=2 * MIB)
# CUDA's driver loads kernels as they are first used, and pinned blocks are powers of two.
_LUMPS = Scale(floor=4 * KIB, evidence=8 * MIB)
_COUNT = Scale(floor=1 / 250, evidence=3)
BYTE_COUNTERS = {
    "heap": _EXACT,
    "mapped": _EXACT,
    "resident": Scale(floor=16 * KIB, evidence=8 * MIB),
    "children": _PAGES,
    "device_allocated": Scale(floor=4, evidence=1 * KIB),
    "device_driver": Scale(floor=4 * KIB, evidence=128 * KIB),
    "pinned": _LUMPS,
}
COUNTERS = {
    **BYTE_COUNTERS,
    "descriptors": _COUNT,
    "threads": _COUNT,
    "processes": _COUNT,
    "python_objects": Scale(floor=0.25, evidence=128),
}
# On a Mac, what Metal's driver holds is the host's memory.
_HOST_BYTES = ("heap", "mapped", "resident", "children", "pinned", "device_driver")
_USED_UP_BY = {
    "host": (*_HOST_BYTES, "threads", "processes"),
    "device": ("device_allocated", "device_driver"),
    "descriptors": ("descriptors",),
}

MIN_STEPS = 5
PILE_BYTES = 1 * GIB
# A few KB of cyclic garbage a step is ordinary Python.
CYCLE_BYTES = 32_000
# A caching allocator always holds a few part-used 20 MiB segments.
STRANDED_BYTES = 128 * MIB


@dataclass(frozen=True)
class Limits:
    budget: float = 15.0
    max_steps: int = 2500
    min_steps: int = 0


@dataclass(frozen=True)
class Exhaustion:
    """The run ended because something ran out."""

    resource: Resource
    message: str
    stranded: int = 0
    shortfall: int | None = None


@dataclass(frozen=True)
class Finding:
    verdict: Verdict
    reason: str
    steps: int = 0
    bytes_per_step: int | None = None
    counter: str | None = None
    detection_limit_bytes: int | None = None
    stranded_bytes: int | None = None
    plateau_bytes: int | None = None
    growth: dict[str, float] = field(default_factory=dict)
    """Per step, for every counter that still grows."""


def gravity(verdict: str) -> int:
    """Of several verdicts, the one with the highest stands for all."""
    return ("clean", "bounded", "unsupported", "inconclusive", "error", *FAULTS[::-1]).index(
        verdict
    )


def exit_code(verdict: str) -> int:
    """`git bisect run`'s codes: good, bad, skip."""
    return 1 if verdict in FAULTS else 0 if verdict in CONCLUSIVE else 125


def should_stop(samples: Samples, seconds: float, limits: Limits) -> Stop | None:
    """`seconds` are counted from the end of the first step."""
    steps = samples["step"]
    end = steps[-1]
    if end >= limits.max_steps:
        return "steps"
    if end < MIN_STEPS:
        return None
    if (
        end >= limits.min_steps and seconds + seconds / (end - 1) >= limits.budget
    ):  # no room for more
        return "budget"
    host = [samples[name] for name in _USED_UP_BY["host"] if name in samples]
    piled = any(values[-1] - values[1] >= PILE_BYTES for values in host)
    if piled and end >= limits.min_steps and judge(samples, "piled").verdict == "leak":
        return "piled"
    # 250 steps hold five rounds of a leak on one step in 50. Growth after the first 25 steps needs
    # twice that silence. Cheap steps go on for a moment more, in case of rarer events.
    silence = min(500, max(250, end - 25))
    if end < max(limits.min_steps, silence + WARM_UP_STEPS) or seconds < 0.2:
        return None
    scales = _scales(samples).items()
    quiet = all(is_quiet(steps, samples[name], scale, silence) for name, scale in scales)
    quiet = quiet and not may_yet_be_notable(samples)
    # A few small jumps can pass for silence and still leave doubt, which more steps settle.
    return "quiet" if quiet and judge(samples, "quiet").verdict in CONCLUSIVE else None


def judge(samples: Samples, stop: Stop, exhaustion: Exhaustion | None = None) -> Finding:
    steps = samples.get("step", ())
    end = steps[-1] if steps else 0
    if exhaustion:
        return _judge_exhaustion(samples, end, exhaustion)
    if end < MIN_STEPS:
        reason = f"only {end} of the {MIN_STEPS} steps that a verdict needs ran; {_ADVICE[stop]}"
        return Finding("inconclusive", reason, end)

    trends = _trends(samples)
    limit = max(trend.limit for name, trend in trends.items() if name in BYTE_COUNTERS)
    # Where the cache is kept, a step's own tensors often land in a large segment for a while.
    last = 12 if "device_reserved" in samples else 3
    stranded = min(samples["stranded"][-last:]) if "stranded" in samples else None
    base = Finding("clean", "", end, 0, None, round(limit), stranded)

    if any(trend.shape is Shape.GROWING for trend in trends.values()):
        return _leak(base, trends, _FOLLOWED[stop])
    counter, freed = _freed_per_step(samples)
    if freed >= CYCLE_BYTES:
        reason = f"{format_bytes(freed)} a step piles up until the cycle collector frees it"
        return replace(
            base, verdict="cycle", reason=reason, bytes_per_step=round(freed), counter=counter
        )
    unsure = _largest(trends, Shape.UNSURE)
    if stranded and "held" in samples and stranded >= max(STRANDED_BYTES, samples["held"][-1]):
        reason = (
            f"the allocator cannot give back {format_bytes(stranded)}: it lies in segments pinned "
            f"by {format_bytes(samples['held'][-1])} of live tensors"
        )
        return replace(base, verdict="fragmentation", reason=reason, counter="device_reserved")
    if unsure:
        reason = (
            f"{unsure} rose by about {_amount(unsure, trends[unsure].rate)} a step, but {end:,} "
            f"steps are too few to tell a leak from warm-up or a cache; {_ADVICE[stop]}"
        )
        return replace(
            base, verdict="inconclusive", reason=reason, counter=unsure, bytes_per_step=None
        )
    settled = _largest(trends, Shape.SETTLED)
    if settled:
        gained = trends[settled].gained
        reason = f"{settled} grew by {_amount(settled, gained)} and had stopped by step {end:,}"
        plateau = round(gained) if settled in BYTE_COUNTERS else None
        return replace(
            base, verdict="bounded", reason=reason, counter=settled, plateau_bytes=plateau
        )
    return replace(base, reason=f"no growth above {format_bytes(limit)} a step in {end:,} steps")


_FOLLOWED = {
    "quiet": "at the end of the run",
    "steps": "at the step limit",
    "budget": "when the time budget ran out",
    "piled": "when 1 GiB had piled up",
    "ended": "when the loop ended",
}
_ADVICE = {
    "quiet": "raise --min-steps",
    "steps": "raise --steps",
    "budget": "raise --budget",
    "piled": "raise --min-steps",
    "ended": "give the loop more iterations, or choose another with --loop",
}


def _scales(samples: Samples) -> dict[str, Scale]:
    """A coarse counter that is not in use must not raise the detection limit."""
    scales = {name: scale for name, scale in COUNTERS.items() if name in samples}
    optional = ["children"]
    if "pinned" in samples:  # on CUDA
        scales["device_driver"] = _LUMPS
        optional += ["pinned", "device_driver"]
    return {n: scale for n, scale in scales.items() if n not in optional or any(samples[n])}


def _trends(samples: Samples) -> dict[str, Trend]:
    steps = samples["step"]
    trends = {name: assess(steps, samples[name], scale) for name, scale in _scales(samples).items()}
    if copying := copy_rate(samples):
        own = trends.get("children")
        rate = copying + (own.rate if own and own.shape is Shape.GROWING else 0)
        trends["children"] = Trend(Shape.GROWING, _PAGES.floor, rate)
    if "threads" in trends and trends["threads"].shape is not Shape.FLAT:
        trends.pop("mapped", None)  # each thread reserves a stack that it barely touches
    return trends


def _leak(base: Finding, trends: Mapping[str, Trend], followed: str) -> Finding:
    growth = {name: t.rate for name, t in trends.items() if t.shape is Shape.GROWING}
    counter = _largest(trends, Shape.GROWING)
    assert counter is not None
    named = [counter, *(name for name in growth if name not in BYTE_COUNTERS and name != counter)]
    rates = " and ".join(f"{name} by {_amount(name, growth[name])}" for name in named)
    reason = (
        f"still growing after {base.steps:,} steps, {followed}: {rates} a step "
        "(a cache larger than this would look the same)"
    )
    in_bytes = counter in BYTE_COUNTERS
    return replace(
        base,
        verdict="leak",
        reason=reason,
        counter=counter,
        bytes_per_step=round(growth[counter]) if in_bytes else 0,
        detection_limit_bytes=round(trends[counter].limit)
        if in_bytes
        else base.detection_limit_bytes,
        growth={name: round(rate, 3) for name, rate in growth.items()},
    )


def _judge_exhaustion(samples: Samples, end: int, exhaustion: Exhaustion) -> Finding:
    trends = _trends(samples) if end >= WARM_UP_STEPS else {}
    culprits = (trends[name] for name in _USED_UP_BY[exhaustion.resource] if name in trends)
    if any(trend.shape is Shape.GROWING for trend in culprits):
        limit = max(trend.limit for name, trend in trends.items() if name in BYTE_COUNTERS)
        base = Finding("leak", "", end, detection_limit_bytes=round(limit))
        return _leak(base, trends, f"when it {exhaustion.message}")
    if exhaustion.shortfall is not None and 0 < exhaustion.shortfall <= exhaustion.stranded:
        reason = (
            f"{exhaustion.message}, {format_bytes(exhaustion.shortfall)} short, while "
            f"{format_bytes(exhaustion.stranded)} lay stranded in part-used segments"
        )
        return Finding(
            "fragmentation", reason, end, 0, "device_reserved", None, exhaustion.stranded
        )
    reason = f"{exhaustion.message} in step {end + 1:,}, with no steady growth before it"
    return Finding("error", reason, end)


def _freed_per_step(samples: Samples) -> tuple[str | None, float]:
    """What collections free in the second half of the run, if they keep finding it."""
    steps = samples["step"]
    start = max(1, min(bisect_left(steps, steps[-1] / 2), len(steps) - 3))
    best: tuple[str | None, float] = (None, 0.0)
    for name in BYTE_COUNTERS:
        freed = samples.get(f"freed_{name}", ())[start:]
        if len(freed) >= 3:
            # No single collection may carry the mean: cap each at the largest that recurs.
            cap = median(sorted(freed)[-5:])
            rate = sum(min(amount, cap) for amount in freed) / (steps[-1] - steps[start - 1])
            if rate > best[1]:
                best = (name, rate)
    return best


def _largest(trends: Mapping[str, Trend], shape: Shape) -> str | None:
    """The counter of that shape that moved most; any byte counter goes before a count."""
    names = [name for name, trend in trends.items() if trend.shape is shape]
    return max(
        names,
        key=lambda name: (name in BYTE_COUNTERS, trends[name].rate, trends[name].gained),
        default=None,
    )


def _amount(counter: str, value: float) -> str:
    return format_bytes(value) if counter in BYTE_COUNTERS else f"{value:.3g}"
