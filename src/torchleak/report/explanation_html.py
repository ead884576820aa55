"""An explanation as one offline page."""

from dataclasses import dataclass, field

from torchleak.explain.model import Explanation, Stack
from torchleak.explain.plan import growth_curve
from torchleak.measuring.results import Result
from torchleak.protocol.findings import Frame
from torchleak.report import explanation as wording
from torchleak.report.chart import Chart, growth_chart
from torchleak.report.finding import figure, heading
from torchleak.report.pages import render_template
from torchleak.support.masking import Mask
from torchleak.trace.counters import COUNTERS
from torchleak.verdict.thresholds import WARM_UP_STEPS

_NARROWEST_BAR = 0.004
# The template nests one level for each frame.
_DEEPEST_FLAME = 80
_MEMORY = ("heap", "resident", "device_allocated")


@dataclass
class Flame:
    frame: Frame | None
    size: float = 0.0
    children: dict[Frame, "Flame"] = field(default_factory=dict)

    def wider_than(self, least: float) -> list["Flame"]:
        wide = (child for child in self.children.values() if child.size >= least)
        return sorted(wide, key=lambda child: -child.size)


def render_page(result: Result, explanation: Explanation, mask: Mask) -> str:
    flame = _flame(explanation.stacks)
    return render_template(
        "explanation.html.j2",
        mask,
        record=result.record,
        heading=heading(result.record),
        figure=figure(result.record),
        found=explanation,
        charts=_charts(result),
        flame=flame,
        narrowest=flame.size * _NARROWEST_BAR,
        wording=wording,
    )


def _charts(result: Result) -> list[Chart]:
    """From the untraced run: memory, and every counter that moved. The verdict's comes first."""
    samples, record = result.samples, result.record
    steps = samples.get("step", ())[WARM_UP_STEPS:]
    if len(steps) < 2:
        return []
    curves = []
    for counter in (name for name in COUNTERS if name in samples):
        cycle = record.verdict == "cycle" and counter == record.counter
        values = growth_curve(samples, counter, cycle=cycle)[WARM_UP_STEPS:]
        if counter in _MEMORY or len(set(values)) > 1:
            title = f"{counter}, were the collector off" if cycle else counter
            curves.append((title, counter, [value - values[0] for value in values]))
    if record.verdict == "fragmentation" and record.counter == "device_reserved":
        curves.append(("stranded", "device_reserved", list(samples["stranded"][WARM_UP_STEPS:])))
    return [
        growth_chart(
            title, counter, steps, values, COUNTERS[counter].evidence if counter in COUNTERS else 1
        )
        for title, counter, values in sorted(curves, key=lambda c: c[1] != record.counter)
    ]


def _flame(stacks: list[Stack]) -> Flame:
    root = Flame(None)
    for stack in stacks:
        node = root
        node.size += stack.size
        for frame in stack.frames[:_DEEPEST_FLAME]:
            node = node.children.setdefault(frame, Flame(frame))
            node.size += stack.size
    return root
