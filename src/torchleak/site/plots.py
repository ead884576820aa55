"""Line charts. They are most of a publish's time, so an unchanged one is never drawn twice."""

import hashlib
import math
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from torchleak.report.costs import format_seconds
from torchleak.support.units import format_bytes

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# Okabe and Ito's colours. Markers and dashes tell the lines apart without them.
_COLOURS = ("#d55e00", "#0072b2", "#009e73", "#cc79a7", "#56b4e9", "#e69f00", "#000000")
_MARKERS = "osD^vPX"
_WIDTH, _PLOT_HEIGHT, _LEGEND_ROW, _MARGIN_BELOW = 10.0, 2.3, 0.23, 0.8
_MOST_LABELS = 16

Unit = Literal["bytes", "seconds", "count"]


@dataclass(frozen=True)
class Line:
    label: str
    points: Sequence[tuple[float, float]]
    """A NaN leaves a gap."""
    is_case: bool
    intervals: Sequence[tuple[float, float, float]] = ()
    """x, low and high."""


@dataclass(frozen=True)
class Chart:
    caption: str
    y_label: str
    unit: Unit
    lines: Sequence[Line]
    releases: Sequence[str] = ()
    """Where given, x is an index into these; else it is the step."""
    logarithmic: bool = False


class Gallery:
    def __init__(self, folder: Path, previous: Path) -> None:
        self._folder, self._previous = folder, previous
        self._painter = Path(__file__).read_bytes() + version("matplotlib").encode()
        folder.mkdir()

    def add(self, chart: Chart) -> str:
        """The picture's path within the site."""
        name = hashlib.sha256(self._painter + ascii(chart).encode()).hexdigest()[:16] + ".svg"
        path = self._folder / name
        if (self._previous / name).is_file():
            shutil.copyfile(self._previous / name, path)
        else:
            _draw(chart, path)
        return f"{self._folder.name}/{name}"


def _draw(chart: Chart, path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    style = {"svg.fonttype": "none", "svg.hashsalt": "torchleak", "text.parse_math": False}
    with matplotlib.rc_context():
        matplotlib.rcdefaults()  # whatever the user's matplotlibrc says
        matplotlib.rcParams.update(style)  # type: ignore[arg-type]
        columns = 3 if max(len(line.label) for line in chart.lines) < 30 else 2
        height = _MARGIN_BELOW + _PLOT_HEIGHT
        height += 0.2 + _LEGEND_ROW * math.ceil(len(chart.lines) / columns)
        figure = Figure(figsize=(_WIDTH, height))
        # Placed by hand: a layout engine would draw everything twice.
        axes = figure.add_axes((0.1, _MARGIN_BELOW / height, 0.88, _PLOT_HEIGHT / height))
        handles = [
            axes.plot(
                *zip(*line.points, strict=True),
                color=_COLOURS[number % len(_COLOURS)],
                marker=_MARKERS[number % len(_MARKERS)],
                markersize=max(3, 6.5 - 2 * number) if line.is_case else 5,  # cases often coincide
                fillstyle="full" if line.is_case else "none",
                linestyle="-" if line.is_case else ":",
                linewidth=1.4,
                zorder=3 if line.is_case else 2.5,
                clip_on=False,
            )[0]
            for number, line in enumerate(chart.lines)
        ]
        for line, handle in zip(chart.lines, handles, strict=True):
            for x, low, high in line.intervals:
                axes.plot((x, x), (low, high), color=handle.get_color(), linewidth=5, alpha=0.35)
        labels = [_drawable(line.label) for line in chart.lines]
        axes.legend(
            handles, labels, loc="lower left", bbox_to_anchor=(0, 1), ncols=columns, frameon=False
        )
        _label_x(axes, chart)
        _label_y(axes, chart)
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(color="#e8eaed")
        figure.savefig(path, metadata={"Date": None, "Creator": None})


def _label_x(axes: "Axes", chart: Chart) -> None:
    releases = chart.releases
    axes.set_xlabel("torch release" if releases else "step")
    if not releases:
        return
    crowded = len(releases) > _MOST_LABELS
    labels = {n: r for n, r in enumerate(releases) if not crowded or r.endswith(".0")}
    axes.set_xticks(list(labels), list(labels.values()), fontsize=9, rotation=90 * crowded)
    axes.set_xlim(-0.5, len(releases) - 0.5)


def _label_y(axes: "Axes", chart: Chart) -> None:
    from matplotlib.ticker import MultipleLocator

    formats: dict[str, Callable[[float], str]] = {"bytes": format_bytes, "seconds": format_seconds}
    text = formats.get(chart.unit, "{:g}".format)
    values = [y for line in chart.lines for _, y in line.points if math.isfinite(y)]
    values += [high for line in chart.lines for _, _, high in line.intervals]
    # A flat line at zero must not be magnified into noise.
    top = max(*values, {"bytes": 1024, "count": 1}.get(chart.unit, 1e-6))
    bottom = min(*values, 0)
    if chart.logarithmic:
        powers = math.ceil(math.log(top, 16) + 0.05)
        axes.set_yscale("symlog", base=16, linthresh=16, linscale=0.7)
        axes.set_yticks([0, *(16**power for power in range(1, powers + 1))])
        axes.set_ylim(-3, 16**powers)
    else:
        axes.set_ylim(bottom - (top - bottom) * 0.04, top * 1.06)
        if chart.unit == "bytes":
            axes.yaxis.set_major_locator(
                MultipleLocator(2 ** math.ceil(math.log2(top - bottom) - 2.5))
            )
    axes.yaxis.set_major_formatter(lambda value, _: text(value + 0.0))
    axes.set_ylabel(chart.y_label)


def _drawable(text: str) -> str:
    """SVG is XML, which has no way to write a control character."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
