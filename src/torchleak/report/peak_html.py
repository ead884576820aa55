"""A peak as one page that needs no script, no server and no network."""

import itertools
from dataclasses import dataclass

from torchleak.peak.advice import advise
from torchleak.peak.largest import LargestSearch
from torchleak.peak.model import Peak
from torchleak.protocol.peak import CATEGORIES, TimelinePoint
from torchleak.report import peak as wording
from torchleak.report.pages import render_template
from torchleak.support.masking import Mask
from torchleak.support.units import format_bytes

# What stays lies at the bottom, so that the step's own rise and fall is easy to read.
_UPWARDS = ("parameters", "optimizer", "other", "gradients", "activations", "temporaries")


@dataclass(frozen=True)
class Chart:
    top: int
    bands: dict[str, str]
    """Each category's polygon, in a box of 100 by 100."""
    phases: list[tuple[str, float]]
    """From left to right, with their widths."""
    peak_at: float


def render_page(peak: Peak, search: LargestSearch | None, mask: Mask) -> str:
    timeline = peak.profile.timeline if peak.profile else ()
    return render_template(
        "peak.html.j2",
        mask,
        peak=peak,
        search=search,
        chart=_chart(timeline) if len(timeline) > 1 else None,
        advice=advise(peak),
        wording=wording,
        format_bytes=format_bytes,
    )


def _chart(timeline: tuple[TimelinePoint, ...]) -> Chart:
    highest = max(timeline, key=lambda point: sum(point.levels))
    top, count = max(1, sum(highest.levels)), len(timeline)

    def outline(levels: list[int]) -> list[str]:
        """A level holds until the next point."""
        return [
            f"{100 * (index + side) / count:.2f},{100 - 100 * level / top:.2f}"
            for index, level in enumerate(levels)
            for side in (0, 1)
        ]

    bands, below = {}, [0] * count
    for name in _UPWARDS:
        column = CATEGORIES.index(name)
        above = [level + point.levels[column] for level, point in zip(below, timeline, strict=True)]
        bands[name] = " ".join([*outline(above), *reversed(outline(below))])
        below = above
    runs = itertools.groupby(timeline, key=lambda point: point.phase)
    phases = [(str(phase), 100 * len(list(run)) / count) for phase, run in runs]
    return Chart(top, bands, phases, 100 * (timeline.index(highest) + 0.5) / count)
