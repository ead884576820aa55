"""Draws the README's picture of the matrix from results/. The marks are the site's own."""

import argparse
import sys
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from torchleak.history.load import load_history
from torchleak.history.machine import Machine
from torchleak.report import wording
from torchleak.site.marks import MatrixMark, mark_of, marks_in, matrix_rows, row_variant
from torchleak.site.pages import columns
from torchleak.support.errors import TorchleakError

ROOT = Path(__file__).resolve().parents[1]
# Lengths are in cells.
CELL_INCHES, LEFT, RIGHT, HEADING = 0.19, 13.5, 11.5, 4.6
FAINT = "#555c66"


def write(axes: Axes, x: float, y: float, text: str, **style: object) -> None:
    axes.text(x, y, text, {"size": 8.5, "va": "center", "parse_math": False, **style})


def draw_mark(axes: Axes, x: float, y: float, mark: MatrixMark) -> None:
    fill, ink = mark.light
    edge = "#c9ced6" if fill == "#ffffff" else "white"
    axes.add_artist(Rectangle((x, y), 1, 1, facecolor=fill, edgecolor=edge, linewidth=0.7))
    write(axes, x + 0.5, y + 0.55, mark.glyph, ha="center", color=ink, size=7, weight="bold")


def draw_device(axes: Axes, machine: Machine, device: str, top: float) -> float:
    """Returns where it ends. Scenarios that are only controls on the device are left out."""
    releases = columns(machine)
    note = wording.DEVICE_NOTES.get(device)
    write(axes, -LEFT + 0.5, top + 1, device + (f": {note}" if note else ""), weight="bold")
    top += HEADING
    for x, release in enumerate(releases):
        write(axes, x + 0.55, top - 0.3, release, rotation=90, ha="center", va="bottom", size=8)
    rows = [series for series in matrix_rows(machine, device) if series.is_at_home]
    for number, series in enumerate(rows):
        y = top + number
        write(axes, -LEFT + 0.5, y + 0.5, f"{series.target.name} {row_variant(machine, series)}")
        for x, release in enumerate(releases):
            draw_mark(axes, x, y, mark_of(series, release))
        rise = (
            f", up to {wording.at_worst(series)}"
            if any(found.fault for found in series.costs.values())
            else ""
        )
        write(axes, len(releases) + 0.4, y + 0.5, wording.status(series) + rise, color=FAINT)
    return top + len(rows) + 0.6


def draw(machine: Machine) -> Figure:
    figure = Figure()
    axes = figure.add_axes((0, 0, 1, 1))
    axes.set_axis_off()
    bottom = 0.0
    for device in machine.devices:
        bottom = draw_device(axes, machine, device, bottom)
    x = -LEFT + 0.5
    shown = (series for series in machine.series if series.role == "case" and series.is_at_home)
    for mark in marks_in(shown, columns(machine)):
        draw_mark(axes, x, bottom + 0.3, mark)
        write(axes, x + 1.3, bottom + 0.85, mark.name)
        x += 2.6 + 0.36 * len(mark.name)
    write(axes, -LEFT + 0.5, bottom + 2.3, f"Measured on {machine.name}", color=FAINT)
    right, bottom = max(x, len(columns(machine)) + RIGHT), bottom + 3.2
    axes.set(xlim=(-LEFT, right), ylim=(bottom, 0))
    figure.set_size_inches((LEFT + right) * CELL_INCHES, bottom * CELL_INCHES)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, default=ROOT / "results")
    parser.add_argument("--machine", help="default: the one with the most results")
    parser.add_argument("--output", type=Path, default=ROOT / "docs" / "images" / "matrix.png")
    options = parser.parse_args()
    try:
        machines = load_history(options.results).choose(options.machine)
    except TorchleakError as error:
        sys.exit(str(error))
    if not machines:
        sys.exit(f"{options.results} holds no current results")
    matplotlib.rcdefaults()
    options.output.parent.mkdir(parents=True, exist_ok=True)
    draw(max(machines, key=lambda machine: len(machine.records))).savefig(options.output, dpi=140)
    print(options.output)


if __name__ == "__main__":
    main()
