"""Words for times and peaks, so that the terminal and the site say the same thing."""

from typing import Any

from torchleak.history.change import Change
from torchleak.history.observation import Observation
from torchleak.records.model import Entry
from torchleak.report.finding import run_name
from torchleak.support.estimate import Estimate
from torchleak.support.units import format_bytes

DIRECTIONS = {"began": "worse", "ceased": "better", "sound": "within_noise"}


def format_seconds(seconds: float) -> str:
    if seconds >= 0.9995 or seconds == 0:
        return f"{seconds:.3g} s"
    return f"{seconds * 1e3:.3g} ms" if seconds >= 0.9995e-3 else f"{seconds * 1e6:.3g} µs"


def entry_name(entry: Entry) -> str:
    return run_name(entry.scenario, entry.variant, entry.device)


def time_text(time: Estimate) -> str:
    return f"{format_seconds(time.value)} ±{time.spread:.0%}" + " (unsteady)" * (not time.is_steady)


def amount(found: Observation) -> str:
    assert found.estimate
    is_time = found.metric == "time"
    return time_text(found.estimate) if is_time else format_bytes(found.estimate.value)


def ratio_of(change: Change) -> float | None:
    old, new = change.before.estimate, change.after.estimate
    return new.value / old.value if old and new and old.value else None


def change_text(change: Change) -> str:
    times = f", {ratio:.2f} times" if (ratio := ratio_of(change)) else ""
    return f"{amount(change.before)} -> {amount(change.after)}{times}"


def estimate_json(found: Observation) -> dict[str, Any]:
    e = found.estimate
    return {"value": e.value, "low": e.low, "high": e.high, "steady": e.is_steady} if e else {}
