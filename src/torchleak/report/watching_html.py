"""A watched job as one offline page."""

from dataclasses import replace

from torchleak.answer.fields import deadline_of
from torchleak.records.model import Record
from torchleak.report.chart import FORMATS, Chart, growth_chart, unit_of
from torchleak.report.finding import figure, heading, process_name, step_unit
from torchleak.report.pages import render_template
from torchleak.report.watching import look_sentences, time_left
from torchleak.support.masking import Mask
from torchleak.support.units import MIB, format_duration
from torchleak.trace.counters import COUNTERS
from torchleak.trace.steps import TICKS_PER_SECOND
from torchleak.verdict.model import Verdict
from torchleak.verdict.watching import stretch
from torchleak.watch.job import JobState

_TITLES = {
    "heap": "heap: live on the host",
    "resident": "resident: what the host has given",
    "children": "children: workers and subprocesses",
    "device_allocated": "device_allocated: live tensors",
    "device_used": "device_used: what the driver has given",
}
# An axis spans no less, or noise would look like growth.
_LEAST_BYTES, _LEAST_SHARE, _LEAST_COUNT = MIB // 4, 0.02, 8


def render_page(record: Record, state: JobState, mask: Mask) -> str:
    """`record` is the state's, masked."""
    return render_template(
        "watching.html.j2",
        Mask(),
        record=record,
        heading=heading(record),
        figure=figure(record),
        is_running=state.status is None,
        goes_on=record.details["running"],
        processes=[
            (fields, deadline_of(state.trace, state.verdict, own), _charts(own, state.started))
            for fields, own in zip(
                record.details["processes"], state.verdict.processes, strict=True
            )
        ],
        process_name=process_name,
        time_left=time_left,
        unit=step_unit(record),
        looks={pid: [*map(mask.text, look_sentences(s))] for pid, s in state.seen.items()},
    )


def _charts(verdict: Verdict, started: float) -> list[Chart]:
    assert verdict.process and verdict.series
    whole = verdict.process.series_of(verdict.series.step_kind) or verdict.series
    series = stretch(whole, 0, whole.times[-1])
    samples, steps, times = series.samples, series.samples["step"][1:], series.times[1:]
    if len(steps) < 2:
        return []
    span = " to ".join(format_duration(times[end] - started) for end in (0, -1))
    charts: list[Chart] = []
    for counter in (name for name in COUNTERS if name in samples):
        values = samples[counter][1:]
        is_blamed = counter in verdict.growth
        if not is_blamed and not (counter in _TITLES and any(values)):
            continue
        unit, low = unit_of(counter), min(values)
        least = max(_LEAST_BYTES, 0 if is_blamed else low * _LEAST_SHARE)
        caption = f"{_TITLES.get(counter, counter)}, above {FORMATS[unit](low)}, from {span}"
        growth = [value - low for value in values]
        chart = growth_chart(
            caption, counter, steps, growth, least if unit == "bytes" else _LEAST_COUNT
        )
        if whole.step_kind.is_by_the_clock:
            chart = _in_seconds(chart)
        charts.insert(0 if is_blamed else len(charts), chart)
    return charts


def _in_seconds(chart: Chart) -> Chart:
    points = [(ticks / TICKS_PER_SECOND, value) for ticks, value in chart.lines[0].points]
    return replace(chart, lines=[replace(chart.lines[0], points=points)], x_label="seconds")
