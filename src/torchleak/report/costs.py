"""Words for times and peaks, so that the terminal and the site say the same thing."""

from statistics import median
from typing import Any

from torchleak.history.timings import CostChange, Figure
from torchleak.records.model import Entry, Timing
from torchleak.support.estimate import Estimate
from torchleak.support.units import format_bytes


def format_seconds(seconds: float) -> str:
    if seconds >= 0.9995 or seconds == 0:
        return f"{seconds:.3g} s"
    return f"{seconds * 1e3:.3g} ms" if seconds >= 0.9995e-3 else f"{seconds * 1e6:.3g} µs"


def entry_name(entry: Entry) -> str:
    variant = f" [{entry.variant}]" if entry.variant else ""
    return f"{entry.scenario}{variant} on {entry.device}"


def time_text(timing: Timing) -> str:
    if timing.time:
        return amount("time", timing.time)
    return format_seconds(median(timing.seconds)) if timing.seconds else ""


def amount(figure: Figure, estimate: Estimate) -> str:
    if figure == "peak":
        return format_bytes(estimate.value)
    mark = "" if estimate.is_steady else " (unsteady)"
    return f"{format_seconds(estimate.value)} ±{estimate.spread:.0%}{mark}"


def change_text(change: CostChange) -> str:
    old, new = amount(change.figure, change.old), amount(change.figure, change.new)
    return f"{old} -> {new}" + (f", {change.ratio:.2f} times" if change.ratio else "")


def change_json(change: CostChange) -> dict[str, Any]:
    timing = change.after
    return {
        "scenario": timing.scenario,
        "variant": timing.variant,
        "device": timing.device,
        "figure": change.figure,
        "change": change.kind,
        "ratio": change.ratio,
        **{
            name: {"value": e.value, "low": e.low, "high": e.high, "steady": e.is_steady}
            for name, e in (("before", change.old), ("after", change.new))
        },
    }
