"""A watched job as one page that needs no script, no server and no network."""

from dataclasses import dataclass

from torchleak.records.model import Record
from torchleak.report.finding import figure, heading, process_name
from torchleak.report.pages import render_template
from torchleak.report.watching import format_duration, time_left
from torchleak.support.masking import Mask
from torchleak.support.units import MIB, format_bytes
from torchleak.verdict.judge import BYTE_COUNTERS, COUNTERS
from torchleak.watch.job import ProcessState, State

_TITLES = {
    "heap": "heap: live on the host",
    "resident": "resident: what the host has given",
    "children": "children: workers and subprocesses",
    "device_allocated": "device_allocated: live tensors",
}
# An axis spans no less, or noise would look like growth.
_LEAST_BYTES, _LEAST_SHARE, _LEAST_COUNT = MIB // 4, 0.02, 8


@dataclass(frozen=True)
class _Curve:
    title: str
    points: str
    """In a box of 100 by 100."""
    top: str
    bottom: str
    ends: list[str]
    is_blamed: bool


def render_page(record: Record, state: State) -> str:
    """`record` is the state's, masked. No other text of the user's is shown."""
    return render_template(
        "watching.html.j2",
        Mask(),
        record=record,
        heading=heading(record),
        figure=figure(record),
        is_running=state.status is None,
        processes=[(process, _curves(process, state.started)) for process in state.processes],
        process_name=process_name,
        time_left=time_left,
        format_bytes=format_bytes,
    )


def _curves(process: ProcessState, started: float) -> list[_Curve]:
    samples, finding = process.series.samples, process.judgement.finding
    steps, times = samples["step"][1:], process.series.times[1:]
    if len(steps) < 2:
        return []
    ends = [f"step {steps[i]:,}, at {format_duration(times[i] - started)}" for i in (0, -1)]
    curves = []
    for counter in (name for name in COUNTERS if name in samples):
        values = samples[counter][1:]
        is_blamed = finding.verdict == "leak" and counter == finding.counter
        if not is_blamed and not (counter in _TITLES and any(values)):
            continue
        in_bytes, low = counter in BYTE_COUNTERS, min(values)
        least = (
            max(_LEAST_BYTES, 0 if is_blamed else low * _LEAST_SHARE) if in_bytes else _LEAST_COUNT
        )
        span = max(max(values) - low, least)
        points = " ".join(
            f"{100 * (step - steps[0]) / (steps[-1] - steps[0]):.2f},"
            f"{100 - 100 * (value - low) / span:.2f}"
            for step, value in zip(steps, values, strict=True)
        )
        amount = format_bytes if in_bytes else "{:,.0f}".format
        title = _TITLES.get(counter, counter)
        curves.append(_Curve(title, points, f"+{amount(span)}", amount(low), ends, is_blamed))
    return sorted(curves, key=lambda curve: not curve.is_blamed)
