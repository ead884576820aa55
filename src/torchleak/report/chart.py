"""The chart of every page and of the site: lines, or stacked areas, as plain SVG.

It is drawn here, and not by matplotlib, because `watch` redraws its page beside a running job.
"""

import math
import textwrap
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from html import escape
from itertools import accumulate, groupby
from typing import Literal

from markupsafe import Markup

from torchleak.report.costs import format_seconds
from torchleak.support.text import printable
from torchleak.support.units import format_bytes
from torchleak.trace.counters import BYTE_COUNTERS, COUNTERS

Unit = Literal["bytes", "seconds", "count"]
FORMATS: dict[Unit, Callable[[float], str]] = {
    "bytes": format_bytes,
    "seconds": format_seconds,
    "count": "{:,g}".format,
}
# Okabe and Ito's colours. Dashes and the size of markers tell lines apart without them.
COLOURS = ("#d55e00", "#0072b2", "#009e73", "#cc79a7", "#56b4e9", "#e69f00", "#888888")
_LEFT, _RIGHT, _BELOW, _PLOT_HEIGHT, _LEGEND_ROW, _LETTER = 92, 24, 64, 200, 20, 7
_MOST_MARKERS, _LEGEND_KEY, _UPRIGHT_LABEL = 64, 30, 15
PHONE_WIDTH = 360
_ROOM_FOR_A_LABEL = 1.1
# A flat line at zero must not be magnified into noise.
_LEAST_TOP = {"bytes": 1024, "count": 1, "seconds": 1e-6}


@dataclass(frozen=True)
class ChartLine:
    label: str
    points: Sequence[tuple[float, float]]
    """A NaN leaves a gap."""
    is_case: bool = True
    """A control or a workaround is dashed."""
    intervals: Sequence[tuple[float, float, float]] = ()
    """x, low and high."""


@dataclass(frozen=True)
class Chart:
    caption: str
    y_label: str
    unit: Unit
    lines: Sequence[ChartLine]
    x_names: Mapping[float, str] = field(default_factory=dict)
    """Where given, these label the x axis in place of numbers."""
    x_label: str = "step"
    logarithmic: bool = False
    stacked: bool = False
    """Each line is the top of an area, and is drawn over the higher ones before it.

    One that is no case is drawn as an outline alone.
    """
    limit: tuple[str, float] | None = None
    """A level that is ruled across the chart, with its name."""
    least_top: float = 0
    width: int = 960


def unit_of(counter: str | None) -> Unit:
    return "count" if counter in COUNTERS and counter not in BYTE_COUNTERS else "bytes"


def growth_chart(
    caption: str, counter: str, steps: Sequence[int], values: Sequence[int], least_top: float
) -> Chart:
    """One counter, half a page wide. It spans `least_top`, or noise would look like growth."""
    line = ChartLine("", list(zip(steps, values, strict=True)))
    return Chart(caption, "growth", unit_of(counter), [line], least_top=least_top, width=520)


def to_svg(chart: Chart) -> Markup:
    return Markup(
        '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {} {}" role="img" aria-label="{}" '
        'font-family="system-ui, sans-serif" font-size="13" fill="currentColor">{}</svg>'
    ).format(
        chart.width,
        (drawing := _Drawing(chart)).bottom + _BELOW,
        printable(chart.caption),
        Markup("\n").join([*drawing.axes(), *drawing.lines(), *drawing.limit()]),
    )


class _Drawing:
    def __init__(self, chart: Chart) -> None:
        self._chart = chart
        self._is_narrow = chart.width <= PHONE_WIDTH
        self._legend = _legend(chart, 4 if self._is_narrow else _LEFT)
        rows = max((row + len(label) for _, row, label in self._legend), default=0)
        self.bottom = _PLOT_HEIGHT + 12 + _LEGEND_ROW * rows
        xs = [x for line in chart.lines for x, _ in line.points]
        ys = [y for line in chart.lines for _, y in line.points if math.isfinite(y)]
        ys += [high for line in chart.lines for _, _, high in line.intervals]
        ys += [chart.limit[1] * _ROOM_FOR_A_LABEL] if chart.limit else []
        margin = 0.5 if chart.x_names and not chart.stacked else 0
        self._first, self._last = min(xs) - margin, max(*xs, min(xs) + 1) + margin
        low, high = min([0, *ys]), max(chart.least_top, _LEAST_TOP[chart.unit], *ys)
        self._ticks = _ticks(low, high, 2 if chart.unit == "bytes" else 10)
        if chart.logarithmic:
            self._ticks = [0, *(16**n for n in range(1, math.ceil(math.log(high, 16)) + 1))]
        self._range = self._scaled(min(low, self._ticks[0])), self._scaled(max(high, *self._ticks))

    def axes(self) -> Iterator[Markup]:
        chart, right = self._chart, self._chart.width - _RIGHT
        for tick in self._ticks:
            y = self._y(tick)
            yield _tag("path", d=f"M{_LEFT} {y}H{right}", stroke="#888", opacity=0.3)
            yield _text(FORMATS[chart.unit](tick), _LEFT - 6, y + 4, "end")
        numbers = {x: f"{x:,.0f}" for x in _ticks(self._first, self._last, 10) if x % 1 == 0}
        names = [(self._x(x), name) for x, name in (chart.x_names or numbers).items()]
        level = _LETTER * (1 + max((len(name) for _, name in names), default=0))
        is_crowded = bool(chart.x_names) and _spaced(names, level) != names
        for x, name in _spaced(names, _UPRIGHT_LABEL if is_crowded else level):
            if is_crowded:
                yield _text(name, x + 4, self.bottom + 6, "end", upright=True)
            else:
                yield _text(name, x, self.bottom + 18)
        yield _text(chart.x_label, (_LEFT + right) / 2, self.bottom + (60 if is_crowded else 40))
        yield _text(chart.y_label, 12, self.bottom - _PLOT_HEIGHT / 2, upright=True)

    def lines(self) -> Iterator[Markup]:
        for number, line in enumerate(self._chart.lines):
            colour, (left, row, label) = COLOURS[number % len(COLOURS)], self._legend[number]
            pen = {"stroke": colour, "stroke_dasharray": "none" if line.is_case else "3 3"}
            if label:
                yield _tag("path", d=f"M{left} {10 + row * _LEGEND_ROW}h24", stroke_width=4, **pen)
            for below, words in enumerate(label, row):
                yield _text(words, left + _LEGEND_KEY, 14 + below * _LEGEND_ROW, "start")
            if self._chart.stacked:
                outline = [(self._first, 0), *line.points, (self._last, 0)]
                if line.is_case:
                    yield _tag("polygon", points=self._joined(outline), fill=colour)
                else:
                    points = self._joined(line.points)
                    yield _tag("polyline", points=points, fill="none", stroke_width=2, **pen)
                continue
            for x, low, high in line.intervals:
                bar = f"M{self._x(x)} {self._y(low)}V{self._y(high)}"
                yield _tag("path", d=bar, stroke=colour, stroke_width=7, opacity=0.35)
            known = groupby(line.points, key=lambda point: math.isfinite(point[1]))
            for run in (list(points) for is_known, points in known if is_known):
                yield _tag("polyline", points=self._joined(run), fill="none", stroke_width=2, **pen)
                # Cases often coincide, so each has smaller markers than the one beneath it.
                marker = {
                    "r": max(2.5, 5.5 - 1.5 * number) * (0.6 if self._is_narrow else 1),
                    "fill": colour if line.is_case else "none",
                }
                for x, y in run if line.label and len(run) <= _MOST_MARKERS else ():
                    yield _tag("circle", cx=self._x(x), cy=self._y(y), stroke=colour, **marker)

    def limit(self) -> Iterator[Markup]:
        if self._chart.limit:
            name, y = self._chart.limit[0], self._y(self._chart.limit[1])
            yield _tag(
                "path", d=f"M{_LEFT} {y}H{self._chart.width - _RIGHT}", stroke="currentColor"
            )
            yield _text(name, _LEFT + 6, y - 5, "start")

    def _joined(self, points: Sequence[tuple[float, float]]) -> str:
        return " ".join(f"{self._x(x)},{self._y(y)}" for x, y in points)

    def _x(self, x: float) -> float:
        share = (x - self._first) / (self._last - self._first)
        return round(_LEFT + share * (self._chart.width - _LEFT - _RIGHT), 1)

    def _y(self, y: float) -> float:
        low, high = self._range
        return round(self.bottom - _PLOT_HEIGHT * (self._scaled(y) - low) / (high - low), 1)

    def _scaled(self, y: float) -> float:
        return math.asinh(y / 2) if self._chart.logarithmic else y


def _legend(chart: Chart, left: int) -> list[tuple[int, int, list[str]]]:
    """For each line: its x, its first row, and its label, in several rows if it is too long."""
    room = chart.width - left
    labels = [
        textwrap.wrap(printable(line.label), (room - _LEGEND_KEY) // _LETTER)
        for line in chart.lines
    ]
    columns = max(1, room // (_LETTER * max(len(line.label) for line in chart.lines) + 48))
    heights = (max(map(len, labels[n : n + columns])) for n in range(0, len(labels), columns))
    rows = list(accumulate(heights, initial=0))
    return [
        (left + n % columns * room // columns, rows[n // columns], label)
        for n, label in enumerate(labels)
    ]


def _spaced(names: Sequence[tuple[float, str]], room: float) -> list[tuple[float, str]]:
    """Those that keep `room` apart. The last is kept, which is the newest release."""
    kept: list[tuple[float, str]] = []
    for x, name in reversed(names):
        if not kept or kept[0][0] - x >= room:
            kept.insert(0, (x, name))
    return kept


def _ticks(low: float, high: float, base: int) -> list[float]:
    """Up to seven round numbers from `low` to `high`."""
    power = base ** math.floor(math.log((high - low) / 6, base))
    stride = next(power * n for n in (1, 2, 5, 10) if power * n * 6 >= high - low)
    return [stride * n for n in range(math.ceil(low / stride), math.floor(high / stride) + 1)]


def _text(text: str, x: float, y: float, anchor: str = "middle", upright: bool = False) -> Markup:
    place = f"translate({x} {y})" + " rotate(-90)" * upright
    return _tag("text", printable(text), transform=place, text_anchor=anchor)


def _tag(name: str, text: str = "", /, **attributes: object) -> Markup:
    pairs = "".join(f' {k.replace("_", "-")}="{escape(str(v))}"' for k, v in attributes.items())
    return Markup(f"<{name}{pairs}>{escape(text)}</{name}>")
