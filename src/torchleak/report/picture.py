"""`check --plot`: the growth curve or the allocator's segments, by matplotlib for PNG and PDF."""

import io

from matplotlib.figure import Figure

from torchleak.measuring.results import Result
from torchleak.records.model import Record
from torchleak.report.chart import COLOURS, FORMATS, unit_of
from torchleak.report.finding import heading
from torchleak.report.segments import segments_figure
from torchleak.support.text import printable


def draw(result: Result, file_format: str) -> bytes | None:
    """None where nothing was measured."""
    record = result.record
    title = printable(f"{heading(record)}: {record.verdict}")
    if result.segments and record.verdict not in ("leak", "cycle"):
        figure = segments_figure(result.segments, title)
    elif record.curve:
        figure = _curve_figure(record, title)
    else:
        return None
    picture = io.BytesIO()
    signature = {"Software" if file_format == "png" else "Creator": "torchleak"}
    figure.savefig(picture, dpi=120, format=file_format, metadata=signature)
    return picture.getvalue()


def _curve_figure(record: Record, title: str) -> Figure:
    figure = Figure(figsize=(8, 4), layout="constrained")
    axes = figure.subplots()
    axes.plot(*zip(*record.curve, strict=True), marker=".", color=COLOURS[0])
    axes.set_title(title, parse_math=False, fontsize=10)
    axes.set_xlabel("step")
    what = "freed by gc, in all" if record.verdict == "cycle" else "growth since the first step"
    axes.set_ylabel(f"{record.counter or 'live memory'}: {what}")
    axes.yaxis.set_major_formatter(lambda value, _: FORMATS[unit_of(record.counter)](value))
    axes.grid(alpha=0.3)
    return figure
