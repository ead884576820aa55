"""A peak as one offline page."""

import itertools
from statistics import mean

from torchleak.peak.advice import advise
from torchleak.peak.largest import LargestSearch
from torchleak.peak.model import Peak
from torchleak.protocol.peak import CATEGORIES
from torchleak.report import peak as wording
from torchleak.report.chart import Chart, ChartLine
from torchleak.report.pages import render_template
from torchleak.support.masking import Mask

# What stays lies at the bottom, so that the step's own rise and fall is easy to read.
_DOWNWARDS = ("temporaries", "activations", "gradients", "other", "optimizer", "parameters")


def render_page(peak: Peak, search: LargestSearch | None, mask: Mask) -> str:
    return render_template(
        "peak.html.j2",
        mask,
        peak=peak,
        search=search,
        chart=_chart(peak),
        advice=advise(peak),
        wording=wording,
    )


def _chart(peak: Peak) -> Chart | None:
    if not (peak.profile and peak.shown and len(timeline := peak.profile.timeline) > 1):
        return None
    lines = []
    for top, name in enumerate(_DOWNWARDS):
        columns = [CATEGORIES.index(below) for below in _DOWNWARDS[top:]]
        levels = (sum(point.levels[column] for column in columns) for point in timeline)
        stairs = [(n + side, level) for n, level in enumerate(levels) for side in (0, 1)]
        lines.append(ChartLine(name, stairs))
    runs = itertools.groupby(range(len(timeline)), key=lambda n: timeline[n].phase)
    spans = ((phase, list(run)) for phase, run in runs)
    phases = {mean(s) + 0.5: str(phase) for phase, s in spans if len(s) > len(timeline) / 16}
    caption, x_label = f"Memory over step {peak.shown.step}", "allocations and frees, in order"
    return Chart(caption, "allocated", "bytes", lines, phases, x_label, stacked=True)
