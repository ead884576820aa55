"""The few points of a run that are kept with its verdict."""

from collections.abc import Sequence
from itertools import accumulate

from torchleak.answer.by_the_clock import is_by_the_clock
from torchleak.trace.counters import Samples
from torchleak.trace.steps import TICKS_PER_SECOND
from torchleak.verdict.holes import run_with_holes
from torchleak.verdict.model import Verdict

POINTS = 32


def shown_samples(verdict: Verdict) -> Samples:
    """Holes in the heap show only in the run that was made to look for them."""
    if verdict.process and verdict.series and verdict.evidence == "holes":
        run = run_with_holes(verdict.process, verdict.series)
        return run.samples if run else {}
    return verdict.samples


def curve(verdict: Verdict, counter: str | None) -> list[tuple[float, int]]:
    """(step, growth since the first step), in the counter that the answer names."""
    samples = shown_samples(verdict)
    steps = samples.get("step", ())
    if len(steps) < 2:
        return []
    if verdict.evidence == "garbage":
        values = list(accumulate([0, 0, *samples[f"freed_{counter}"][2:]]))
    elif verdict.evidence in ("stranded", "shortfall"):
        values = list(samples.get("stranded") or [0] * len(steps))
    else:
        column = _column(samples, counter, with_copies=verdict.evidence == "copies")
        values = [value - column[1] for value in column]
    # The last reading in each equal stretch of steps, since readings are denser at the start.
    stretches = {
        (step - 1) * (POINTS - 1) // steps[-1]: (step, value)
        for step, value in zip(steps[2:], values[2:], strict=True)
    }
    points = [(steps[1], values[1]), *stretches.values()]
    in_seconds = is_by_the_clock(verdict)
    return [(step / TICKS_PER_SECOND if in_seconds else step, value) for step, value in points]


def _column(samples: Samples, counter: str | None, *, with_copies: bool) -> Sequence[int]:
    if with_copies:
        return [sum(pair) for pair in zip(samples["children"], samples["copied"], strict=True)]
    names = [counter] if counter else ["device_allocated", "heap", "resident"]
    return samples[next(name for name in (*names, "rss") if name in samples)]
