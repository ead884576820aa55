"""The everyday models on one release, for `list` and the site. They have figures, and no fault."""

from collections.abc import Sequence
from typing import NamedTuple

from torchleak.history.change import Change
from torchleak.history.machine import Machine
from torchleak.history.timed import COSTS
from torchleak.report import costs, wording
from torchleak.report.lines import Lines, line
from torchleak.targets.target import DEVICES, Target

SIZES_NOTE = (
    "On cpu a model is small. On nullcuda, the stand-in for a GPU, it has its real size, "
    "and its peak leaves out cuDNN's workspace."
)


class ModelRow(NamedTuple):
    target: Target
    variant: str
    figures: dict[str, Change]
    """By label, such as `time on cpu`; each from the release that was timed before."""


def model_rows(machine: Machine, targets: Sequence[Target], release: str) -> list[ModelRow]:
    timed = {series.place: series for series in machine.timed_series}
    rows = []
    for target in (target for target in targets if target.is_model):
        for variant in target.variants:
            figures = {
                f"{metric} on {device}": change
                for device in DEVICES
                if (series := timed.get((target.name, variant, device)))
                for metric in COSTS
                if (change := series.latest_change(release, metric))
            }
            rows.append(ModelRow(target, variant, figures))
    return [row for row in rows if row.figures]


def releases_with_models(machine: Machine) -> list[str]:
    names = machine.timed_models
    return list(dict.fromkeys(t.torch or "" for t in machine.timings if t.scenario in names))


def labels(rows: Sequence[ModelRow]) -> list[str]:
    every = (f"{metric} on {device}" for device in DEVICES for metric in COSTS)
    return [label for label in every if any(label in row.figures for row in rows)]


def movement(change: Change) -> str:
    """Empty where the figure is within the noise of the one before."""
    if change.kind == "sound" or not (ratio := costs.ratio_of(change)):
        return ""
    return f"{wording.times(ratio)} that of {change.before.release}"


def model_lines(rows: Sequence[ModelRow]) -> Lines:
    if rows:
        yield line()
        yield line("Everyday models", "bold underline")
        yield line("A change from the release timed before is given where it is beyond noise.")
        yield line(SIZES_NOTE)
    for target, variant, figures in rows:
        shown = (
            f"{label} {costs.amount(change.after)}" + (f" ({moved})" if moved else "")
            for label, change in figures.items()
            for moved in [movement(change)]
        )
        yield line(f"  {target.name} [{variant}]: {', '.join(shown)}")
