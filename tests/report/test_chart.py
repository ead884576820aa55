import math
from xml.etree import ElementTree

import pytest

from torchleak.report.chart import Chart, ChartLine, to_svg
from torchleak.support.units import MIB


def drawn(tag, *lines, unit="bytes", **options):
    picture = ElementTree.fromstring(to_svg(Chart("caption", "size", unit, lines, **options)))
    return picture.findall(f"{{http://www.w3.org/2000/svg}}{tag}")


def test_a_release_without_a_figure_leaves_a_gap():
    line = ChartLine("case", list(enumerate([1, 2, math.nan, 3, 4])))
    assert len(drawn("polyline", line)) == 2


def test_the_axes_have_round_figures_in_the_charts_unit():
    texts = [text.text for text in drawn("text", ChartLine("", [(0, 0), (2500, 100 * MIB)]))]
    assert {"0 B", "32 MiB", "96 MiB", "500", "2,500"} <= set(texts)


@pytest.mark.parametrize("logarithmic", [False, True])
@pytest.mark.parametrize("points", [[(7, 0)], [(0, -5), (1, 0)], [(0, 1e15), (10**9, 1e-9)]])
def test_every_point_lies_inside_the_picture(points, logarithmic):
    (line,) = drawn("polyline", ChartLine("case", points), logarithmic=logarithmic)
    places = [tuple(map(float, place.split(","))) for place in line.get("points").split()]
    assert all(0 < x < 960 and 0 < y < 300 for x, y in places)


def test_a_label_stays_text():
    texts = drawn("text", ChartLine('"><script>\x1b', [(0, 1), (1, 2)]), unit="seconds")
    assert '"><script>\\x1b' in [text.text for text in texts]
