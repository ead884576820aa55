"""`check --plot`: the growth curve or the allocator's segments, by matplotlib for PNG and PDF."""

import io
from collections.abc import Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from torchleak.measuring.results import Result
from torchleak.protocol.messages import Segment
from torchleak.records.model import Record
from torchleak.report.chart import COLOURS, FORMATS, unit_of
from torchleak.report.finding import heading
from torchleak.support.text import printable
from torchleak.support.units import MIB, format_bytes

_LIVE, _STRANDED, _RETURNABLE = "#1f5fa8", "#f2b66d", "#d5d8dc"
_LEGEND = {
    _LIVE: "live tensors",
    _STRANDED: "stranded: free, in a segment that is in use",
    _RETURNABLE: "cached: empty_cache() returns it",
}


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


def segments_figure(segments: Sequence[Segment], title: str) -> Figure:
    """One bar for each of the CUDA allocator's segments: what is in use, and what that strands."""
    figure = Figure(figsize=(9, 2.2 + 0.34 * max(len(segments), 2)), layout="constrained")
    figure.suptitle(title, fontweight="bold", parse_math=False)
    axes = figure.subplots()
    axes.set_title(_summary(segments), fontsize=10)
    widest = max((segment.size for segment in segments), default=MIB)
    for row, segment in enumerate(segments):
        _draw_segment(axes, row, segment, widest)
    axes.set_yticks(range(len(segments)), [_label(segment) for segment in segments])
    axes.set_ylim(max(len(segments), 1) - 0.4, -0.6)
    axes.set_xlim(0, widest / MIB)
    axes.set_xlabel("offset in the segment (MiB)")
    axes.spines[["top", "right"]].set_visible(False)
    colours = {_LIVE, *map(_free_colour, segments)}
    handles = [Patch(color=key, label=text) for key, text in _LEGEND.items() if key in colours]
    figure.legend(handles=handles, loc="outside lower center", ncols=3, frameon=False)
    return figure


def _draw_segment(axes: Axes, row: int, segment: Segment, widest: int) -> None:
    size, allocated = segment.size, segment.allocated
    axes.barh(row, size / MIB, height=0.72, color=_free_colour(segment))
    offset = 0
    for block_size, block_allocated in segment.blocks:
        if block_allocated:
            # The outline keeps a tiny tensor visible in a huge segment: it is the culprit.
            width, left = block_allocated / MIB, offset / MIB
            axes.barh(row, width, 0.72, left, color=_LIVE, edgecolor=_LIVE, linewidth=0.8)
        offset += block_size
    text = f"{format_bytes(allocated)} live"
    if size > allocated:
        text += f", {format_bytes(size - allocated)} {'stranded' if allocated else 'cached'}"
    fits_beside = size < 0.6 * widest
    axes.annotate(
        text,
        (size / MIB, row),
        xytext=(6 if fits_beside else -8, 0),
        textcoords="offset points",
        ha="left" if fits_beside else "right",
        va="center",
        fontsize=9,
        bbox={"facecolor": "white", "edgecolor": "none", "alpha": 0.85, "pad": 1.5},
    )


def _free_colour(segment: Segment) -> str:
    return _STRANDED if segment.allocated else _RETURNABLE


def _label(segment: Segment) -> str:
    size = format_bytes(segment.size)
    return f"{size} segment" if segment.count == 1 else f"{segment.count} more, {size}"


def _summary(segments: Sequence[Segment]) -> str:
    if not segments:
        return "The allocator holds no memory."
    reserved = sum(segment.size for segment in segments)
    allocated = sum(segment.allocated for segment in segments)
    stranded = sum(each.size - each.allocated for each in segments if each.allocated)
    return (
        f"{format_bytes(reserved)} reserved, {format_bytes(allocated)} live,"
        f" {format_bytes(stranded)} stranded. A segment is returned only when all of it is free."
    )
