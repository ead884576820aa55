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
from torchleak.report.peak_doubts import reasons_to_doubt
from torchleak.support.masking import Mask
from torchleak.support.units import format_bytes

# What stays lies at the bottom, so that the step's own rise and fall is easy to read.
_DOWNWARDS = ("temporaries", "activations", "gradients", "other", "optimizer", "parameters")
_FARTHEST_LIMIT = 4


def render_page(peak: Peak, search: LargestSearch | None, mask: Mask) -> str:
    runs = peak, peak.with_room
    return render_template(
        "peak.html.j2",
        mask,
        peak=peak,
        search=search,
        charts=list(filter(None, map(_chart, filter(None, (peak, peak.with_room))))),
        doubts=reasons_to_doubt(peak).values(),
        whole=max(each.shown.allocated if each and each.shown else 1 for each in runs) or 1,
        advice=advise(peak),
        wording=wording,
    )


def _chart(peak: Peak) -> Chart | None:
    profile = peak.profile
    if not (profile and peak.shown and (len(timeline := profile.timeline) > 1 or profile.refusal)):
        return None
    lines = []
    for layer, name in enumerate(_DOWNWARDS):
        columns = [CATEGORIES.index(below) for below in _DOWNWARDS[layer:]]
        levels = (sum(point.levels[column] for column in columns) for point in timeline)
        stairs = [(n + side, level) for n, level in enumerate(levels) for side in (0, 1)]
        lines.append(ChartLine(name, stairs))
    runs = itertools.groupby(range(len(timeline)), key=lambda n: timeline[n].phase)
    spans = ((phase, list(run)) for phase, run in runs)
    phases = {mean(s) + 0.5: str(phase) for phase, s in spans if len(s) > len(timeline) / 16}
    caption = f"Memory over step {peak.shown.step}"
    if refusal := profile.refusal:
        # What was alive then stays for the width of the request, which is drawn on top of it.
        start, held = len(timeline), sum(timeline[-1].levels)
        end = start + max(1, start / 16)
        lines = [ChartLine(each.label, [*each.points, (end, each.points[-1][1])]) for each in lines]
        top = held + refusal.requested
        asked = [(start, held), (start, top), (end, top), (end, held)]
        lines.append(ChartLine(f"failed request, {format_bytes(refusal.requested)}", asked, False))
        caption += ", up to the request that failed"
    elif peak.fits is False:
        caption += ", with room enough" * (peak.request.device == "nullcuda")
    return Chart(
        caption,
        "allocated",
        "bytes",
        lines,
        phases,
        "allocations and frees, in order",
        stacked=True,
        limit=_limit(peak),
    )


def _limit(peak: Peak) -> tuple[str, float] | None:
    """A capacity far above the peak would flatten the chart, and tells nothing."""
    usable = peak.room.usable or (peak.profile and peak.profile.device_size)
    if not usable or usable > _FARTHEST_LIMIT * (peak.least_needed or 0):
        return None
    less = f" less {format_bytes(peak.room.set_aside)} set aside" if peak.room.set_aside else ""
    return f"capacity, {format_bytes(peak.room.capacity or usable)}{less}", usable
