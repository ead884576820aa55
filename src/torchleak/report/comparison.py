"""What `compare` prints."""

from typing import Any

from torchleak.history.change import Change, Kind
from torchleak.history.comparison import Comparison, has_new_fault, may_hide_fault
from torchleak.history.series import ReleaseSeries
from torchleak.records.model import Timing
from torchleak.report import costs, wording
from torchleak.report.catalogue import machine_json, observation_json, series_json
from torchleak.report.lines import Lines, line

_HEADINGS: dict[Kind, tuple[str, str]] = {
    "began": ("Began to leak", "bold red"),
    "worsened": ("Got worse: a graver kind, or over ten times the size", "bold red"),
    "ceased": ("Ceased to leak", "bold green"),
    "eased": ("Eased, but a fault remains", "bold yellow"),
}
_COST_HEADINGS = {
    ("time", "began"): ("Slower", "bold red"),
    ("time", "ceased"): ("Faster", "bold green"),
    ("peak", "began"): ("Higher peak", "bold red"),
    ("peak", "ceased"): ("Lower peak", "bold green"),
}
_LISTED: tuple[Kind, ...] = (*_HEADINGS, "persists", "not_compared")


def comparison_json(before: str, after: str, comparisons: list[Comparison]) -> dict[str, Any]:
    return {
        "before": before,
        "after": after,
        "new_leak": has_new_fault(comparisons),
        "machines": [
            {
                **machine_json(comparison.machine),
                "compared": comparison.compared,
                **{kind: _changes_json(comparison.of_kind(kind)) for kind in _LISTED},
                "devices_not_compared": comparison.devices_not_compared,
                "costs": [_cost_json(*each) for each in comparison.costs],
            }
            for comparison in comparisons
        ],
    }


def comparison_lines(before: str, after: str, comparison: Comparison) -> Lines:
    yield line(f"torch {before} -> {after}, on {wording.machine_label(comparison.machine)}", "bold")
    for kind, (heading, style) in _HEADINGS.items():
        yield from _section(heading, style, _rows(comparison.of_kind(kind)))
    gaps = comparison.of_kind("not_compared")
    notable = {
        s: c for s, c in gaps.items() if may_hide_fault(c) or c.before.fault or c.after.fault
    }
    yield from _section("Cannot be compared", "bold", _rows(notable))
    for key, (heading, style) in _COST_HEADINGS.items():
        listed = ((t, c) for t, c in comparison.costs if (c.after.metric, c.kind) == key)
        rows = [f"{costs.entry_name(timing)}: {costs.change_text(c)}" for timing, c in listed]
        yield from _section(heading, style, rows)

    yield line()
    yield line(
        f"{wording.count(comparison.compared, 'variant')} compared: "
        f"{len(comparison.of_kind('began', 'worsened'))} new or worse, "
        f"{len(comparison.of_kind('ceased', 'eased'))} ceased or eased, "
        f"{len(comparison.of_kind('persists'))} leaking in both."
    )
    yield from _cost_summary(before, after, comparison)
    if gaps:
        yield line(f"Not compared, for want of a verdict on one release or both: {len(gaps):,}.")
    for device in comparison.devices_not_compared:
        yield line(f"Not compared: {device}, which was not measured on both releases.")
    both = [(c.before.record, c.after.record) for c in comparison.changes.values()]
    pythons = {(_minor(old.python), _minor(new.python)) for old, new in both if old and new}
    for old_python, new_python in sorted(pythons):
        if old_python and new_python and old_python != new_python:
            yield line(f"Python differs too: {old_python} -> {new_python}.")
    shown = [*comparison.of_kind(*_HEADINGS), *notable]
    for device, note in wording.DEVICE_NOTES.items():
        if any(series.device == device for series in shown):
            yield line(f"{device} is {note}.", "dim")


def _section(heading: str, style: str, rows: list[str]) -> Lines:
    if rows:
        yield line()
        yield line(heading, style)
        yield from (line(f"  {row}") for row in rows)


def _rows(changes: dict[ReleaseSeries, Change]) -> list[str]:
    return [
        f"{series.name} on {series.device}: "
        f"{wording.headline(change.before)} -> {wording.headline(change.after)}"
        + "".join(f"; {caveat}" for caveat in wording.caveats(series))
        for series, change in changes.items()
    ]


def _cost_summary(before: str, after: str, comparison: Comparison) -> Lines:
    alike = [(timing, change) for timing, change in comparison.costs if change.kind == "sound"]
    again = f"torchleak run --torch {before},{after} --timings-only"
    if comparison.costs:
        yield line(
            f"Times and peaks compared: {len(comparison.costs):,}, "
            f"of which {len(alike):,} differ by no more than their noise."
        )
    elif {before, after} <= {t.torch for t in comparison.machine.timings if not t.is_settled}:
        yield line(f"Times and peaks are not compared: they have no intervals. See `{again}`.")
    sides = ((timing, side.estimate) for timing, c in alike for side in (c.before, c.after))
    if unsteady := dict.fromkeys(costs.entry_name(t) for t, e in sides if e and not e.is_steady):
        yield line(
            f"Unsteady, so a change may be hidden: {', '.join(unsteady)}. "
            f"`{again} --again` takes them again."
        )


def _changes_json(changes: dict[ReleaseSeries, Change]) -> list[dict[str, Any]]:
    return [
        {**series_json(s), "before": observation_json(c.before), "after": observation_json(c.after)}
        for s, c in changes.items()
    ]


def _cost_json(timing: Timing, change: Change) -> dict[str, Any]:
    return {
        "scenario": timing.scenario,
        "variant": timing.variant,
        "device": timing.device,
        "figure": change.after.metric,
        "change": costs.DIRECTIONS[change.kind],
        "ratio": costs.ratio_of(change),
        "before": costs.estimate_json(change.before),
        "after": costs.estimate_json(change.after),
    }


def _minor(python: str | None) -> str:
    return ".".join((python or "").split(".")[:2])
