"""Which figures each chart shows."""

import hashlib
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from torchleak.history.observation import observe
from torchleak.history.series import ReleaseSeries
from torchleak.records.model import Record, Timing
from torchleak.report.chart import PHONE_WIDTH, Chart, ChartLine, Unit, to_svg, unit_of
from torchleak.support.estimate import Estimate
from torchleak.targets.target import Target

_SOLID = ("case", "model")
"""The roles whose lines are drawn solid."""


def save(site: Path, chart: Chart, for_phone: bool = False) -> str:
    """Gives the picture's path within the site. One scaled down to a phone could not be read."""
    picture = to_svg(replace(chart, width=PHONE_WIDTH) if for_phone else chart).encode()
    name = f"plots/{hashlib.sha256(picture).hexdigest()[:16]}.svg"
    (site / "plots").mkdir(exist_ok=True)
    (site / name).write_bytes(picture)
    return name


def across_releases(variants: Sequence[ReleaseSeries], releases: Sequence[str]) -> Chart | None:
    """In the unit of the first fault among the variants: bytes a step, a count, or stranded."""
    lead = next((series.worst.fault for series in variants if series.worst), None)
    stranding = lead is not None and lead.verdict == "fragmentation"
    counter = lead.counter if lead and lead.is_count else None

    def value(record: Record | None) -> float:
        if record is None or not record.has_value:
            return math.nan
        if stranding:
            return math.nan if record.stranded_bytes is None else record.stranded_bytes
        if counter:
            return record.growth.get(counter, 0)
        found = observe(record)
        in_bytes = record.verdict != "fragmentation" and not (found.fault and found.fault.is_count)
        return found.size if in_bytes else math.nan

    lines = [
        ChartLine(
            _label(s), [(n, value(s.records.get(r))) for n, r in enumerate(releases)], _is_case(s)
        )
        for s in variants
    ]
    lines = [line for line in lines if not all(math.isnan(y) for _, y in line.points)]
    if not lines:
        return None
    gaps = "A gap is a release without a verdict."
    if stranding:
        caption = f"Bytes that the allocator cannot give back, by release. {gaps}"
        return Chart(caption, "stranded", "bytes", lines, *_release_axis(releases))
    if counter:
        caption = f"Growth per step in {counter}, by release. {gaps}"
        return Chart(caption, "count per step", "count", lines, *_release_axis(releases))
    caption = f"Growth per step by release, on a log scale; 0 is below the detection limit. {gaps}"
    return Chart(
        caption, "growth per step", "bytes", lines, *_release_axis(releases), logarithmic=True
    )


def record_to_show(variants: Sequence[ReleaseSeries]) -> tuple[ReleaseSeries, Record] | None:
    """The case on the newest release where it is at its worst; with no fault, on the newest."""
    shown = [(s, s.newest_at_worst) for s in variants if s.role == "case"]
    shown += [(s, s.conclusive[-1]) for s in variants if s.conclusive]
    return next(((series, found.record) for series, found in shown if found and found.record), None)


def growth_curves(
    variants: Sequence[ReleaseSeries], case: ReleaseSeries, lead: Record
) -> Chart | None:
    """Every variant on the release of `lead`, and the case where it is nearest without."""
    shown = [(_label(s), s.records.get(lead.torch or ""), _is_case(s)) for s in variants]
    for other in case.nearest_without(observe(lead))[:1]:
        shown.append((f"{_label(case)} on {other.release}", other.record, False))
    lines = [
        ChartLine(f"{label}: {_quantity(record)}", record.curve, is_case)
        for label, record, is_case in shown
        if record and record.curve and unit_of(record.counter) == unit_of(lead.counter)
    ]
    if not lines:
        return None
    caption = f"Growth curves on {lead.torch}. Each ends where its verdict was reached."
    return Chart(
        caption,
        "stranded" if lead.verdict == "fragmentation" else "since the first step",
        unit_of(lead.counter),
        lines,
    )


def timing_charts(
    timings: Sequence[Timing], releases: Sequence[str], target: Target, what: str
) -> list[Chart]:
    """`what` names the thing that was timed, such as `a step`. The fault's own figure is first."""
    if target.is_model:  # One patch of each minor release is timed, so the others are no gaps.
        releases = list(dict.fromkeys(timing.torch or "" for timing in timings))

    def lines(read: Callable[[Timing], Estimate | None]) -> list[ChartLine]:
        known = {(t.variant, t.torch): v for t in timings if (v := read(t)) is not None}
        roles = {name: variant.role for name, variant in target.variants.items()}
        return [
            _line(
                (name or what) + ("" if role in _SOLID else f" ({role})"),
                [known.get((name, release)) for release in releases],
                role in _SOLID,
            )
            for name, role in list[tuple[str | None, str]](roles.items()) or [(None, "case")]
            if any(variant == name for variant, _ in known)
        ]

    def chart(of: str, label: str, read: Callable[[Timing], Estimate | None], unit: Unit) -> Chart:
        drawn, interval = lines(read), "the 95% interval" if unit == "seconds" else "its noise"
        bars = f" A bar is {interval}." if any(line.intervals for line in drawn) else ""
        return Chart(f"{of}, by release.{bars}", label, unit, drawn, *_release_axis(releases))

    time = chart(f"Median time of {what}", "time", lambda t: t.time, "seconds")
    peak = chart("Peak of what the work allocates", "peak", lambda t: t.work_peak, "bytes")
    whole = "Peak resident memory of the process"
    figures = {variant.figure for variant in target.variants.values()}
    charts = [peak, time] if "peak" in figures and "time" not in figures else [time, peak]
    charts.append(chart(whole, "resident", lambda t: t.resident_peak, "bytes"))
    return [each for each in charts if each.lines]


def _line(label: str, figures: Sequence[Estimate | None], is_case: bool) -> ChartLine:
    points = [(n, f.value if f else math.nan) for n, f in enumerate(figures)]
    intervals = [(n, f.low, f.high) for n, f in enumerate(figures) if f and f.has_known_noise]
    return ChartLine(label, points, is_case, intervals)


def _label(series: ReleaseSeries) -> str:
    name = series.variant or series.target.name
    return name if _is_case(series) else f"{name} ({series.role})"


def _is_case(series: ReleaseSeries) -> bool:
    return series.role in _SOLID


def _release_axis(releases: Sequence[str]) -> tuple[dict[float, str], str]:
    """Of many releases, only the first of each minor release has a label."""
    minors = [release.rpartition(".")[0] for release in releases]
    named = (n for n, minor in enumerate(minors) if len(minors) <= 16 or minors.index(minor) == n)
    return {n: releases[n] for n in named}, "torch release"


def _quantity(record: Record) -> str:
    if not observe(record).fault:
        return record.verdict
    named = {"cycle": "freed by gc, in all", "fragmentation": "stranded"}
    return named.get(record.verdict) or record.counter or record.verdict
