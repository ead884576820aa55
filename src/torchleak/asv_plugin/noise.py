"""Gives asv the interval of each figure."""

from statistics import quantiles
from typing import Any

from asv_runner.statistics import compute_stats

from torchleak.support.estimate import Estimate

STATS = ("ci_99_a", "ci_99_b", "q_25", "q_75", "number", "repeat")


def stats_of(estimate: Estimate) -> dict[str, float]:
    """asv calls two results different only where these intervals do not meet."""
    samples = estimate.samples
    q_25, _, q_75 = quantiles(samples) if samples[1:] else [estimate.value] * 3
    stats = {"ci_99_a": estimate.low, "ci_99_b": estimate.high, "q_25": q_25, "q_75": q_75}
    # It ignores the interval of what was repeated just once.
    return {**stats, "number": 1, **({"repeat": len(samples)} if samples[1:] else {})}


def as_result(estimate: Estimate) -> dict[str, Any]:
    """What a benchmark's process hands asv. `number` goes unread to `stats_of_result`."""
    return {"samples": estimate.samples or [estimate.value], "number": stats_of(estimate)}


def stats_of_result(samples: list[float], number: int | dict[str, float]) -> tuple[Any, Any]:
    value, stats = compute_stats(samples, 1 if isinstance(number, dict) else number)
    return value, number if isinstance(number, dict) else stats
