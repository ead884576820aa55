"""What `compare` prints."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from torchleak.history.change import Change, Kind
from torchleak.history.comparison import Comparison, has_new_fault, may_hide_fault
from torchleak.history.observation import Metric, Observation
from torchleak.history.series import Excuse, ReleaseSeries
from torchleak.records.model import Timing
from torchleak.releases.table import is_release
from torchleak.report import costs, wording
from torchleak.report.catalogue import machine_json, observation_json, series_json
from torchleak.report.lines import Lines, line

_SECTIONS: dict[Kind | tuple[Metric, Kind], tuple[str, str]] = {
    "began": ("Began to leak", "bold red"),
    "worsened": ("Got worse: a graver kind, or over ten times the size", "bold red"),
    "ceased": ("Ceased to leak", "bold green"),
    "eased": ("Eased, but a fault remains", "bold yellow"),
    ("time", "began"): ("Slower", "bold red"),
    ("time", "ceased"): ("Faster", "bold green"),
    ("peak", "began"): ("Higher peak", "bold red"),
    ("peak", "ceased"): ("Lower peak", "bold green"),
    "not_compared": ("Cannot be compared", "bold"),
}
_LISTED: tuple[Kind, ...] = ("began", "worsened", "ceased", "eased", "persists", "not_compared")
_EXCUSES: dict[Excuse, str] = {
    "injected": "injected by the scenario",
    "control_has_it": "that the control has too",
    "api_removed": "whose public API was removed",
}


class ChangeRow(NamedTuple):
    scenario: str
    variant: str | None
    name: str
    change: Change
    remarks: list[str]


class Section(NamedTuple):
    heading: str
    style: str
    rows: list[ChangeRow]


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
    listed = sections(comparison)
    for heading, style, rows in listed:
        yield line()
        yield line(heading, style)
        for *_, name, change, remarks in rows:
            text = f"  {name}: {side(change.before)} -> {side(change.after)}"
            yield line((", " if change.after.estimate else "; ").join([text, *remarks]))
    yield line()
    yield from map(line, totals(before, after, comparison))
    if unsteady := unsteady_names(comparison):
        yield line(
            f"Unsteady, so a change may be hidden: {', '.join(unsteady)}. "
            f"`{_timing_command(before, after)} --again` takes them again."
        )
    yield from (line(note, "dim") for note in device_notes(listed))


def sections(comparison: Comparison) -> list[Section]:
    """What is listed, in the terminal and on the site. The largest change of a cost is first."""
    rows: dict[object, list[ChangeRow]] = {key: [] for key in _SECTIONS}
    for series, change in comparison.changes.items():
        shown = change.before, change.after
        if change.kind in rows and (may_hide_fault(change) or any(found.fault for found in shown)):
            name, caveats = f"{series.name} on {series.device}", wording.caveats(series, *shown)
            rows[change.kind].append(
                ChangeRow(series.target.name, series.variant, name, change, caveats)
            )
    moved = [each for each in comparison.costs if each[1].kind != "sound"]
    for timing, change in sorted(moved, key=lambda each: -_steepness(each[1])):
        if (key := (change.after.metric, change.kind)) in rows:
            name, ratio = costs.entry_name(timing), costs.ratio_of(change)
            remarks = [f"{ratio:.2f} times"] if ratio else []
            rows[key].append(ChangeRow(timing.scenario, timing.variant, name, change, remarks))
    return [Section(*look, rows[key]) for key, look in _SECTIONS.items() if rows[key]]


def side(found: Observation) -> str:
    return costs.amount(found) if found.estimate else wording.headline(found)


def totals(before: str, after: str, comparison: Comparison) -> Iterator[str]:
    in_both = [s.excuse_for(c.after) for s, c in comparison.of_kind("persists").items()]
    yield (
        f"{wording.count(comparison.compared, 'variant')} compared: "
        f"{len(comparison.of_kind('began', 'worsened'))} new or worse, "
        f"{len(comparison.of_kind('ceased', 'eased'))} ceased or eased, "
        f"{in_both.count(None)} leaking in both."
    )
    if excused := [f"{n} {words}" for why, words in _EXCUSES.items() if (n := in_both.count(why))]:
        yield f"Also in both, but not the reported faults: {', '.join(excused)}."
    yield from _cost_totals(before, after, comparison)
    yield from _model_totals(comparison)
    if gaps := comparison.of_kind("not_compared"):
        yield f"Not compared, for want of a verdict on one release or both: {len(gaps):,}."
    for device in comparison.devices_not_compared:
        yield f"Not compared: {device}, which was not measured on both releases."
    both = [(c.before.record, c.after.record) for c in comparison.changes.values()]
    pythons = {(old.python, new.python) for old, new in both if old and new}
    for old_python, new_python in sorted({(_minor(old), _minor(new)) for old, new in pythons}):
        if old_python and new_python and old_python != new_python:
            yield f"Python differs too: {old_python} -> {new_python}."


def unsteady_names(comparison: Comparison) -> list[str]:
    alike = ((timing, change) for timing, change in comparison.costs if change.kind == "sound")
    sides = ((timing, found.estimate) for timing, c in alike for found in (c.before, c.after))
    return list(dict.fromkeys(costs.entry_name(t) for t, e in sides if e and not e.is_steady))


def device_notes(listed: list[Section]) -> Iterator[str]:
    for device, note in wording.DEVICE_NOTES.items():
        if any(row.name.endswith(f" on {device}") for section in listed for row in section.rows):
            yield f"{device} is {note}."


def _steepness(change: Change) -> float:
    return max(change.before.size, change.after.size)


def _cost_totals(before: str, after: str, comparison: Comparison) -> Iterator[str]:
    alike = sum(change.kind == "sound" for _, change in comparison.costs)
    if comparison.costs:
        yield (
            f"Times and peaks compared: {len(comparison.costs):,}, "
            f"of which {alike:,} differ by no more than their noise."
        )
    elif {before, after} <= {t.torch for t in comparison.machine.timings if not t.is_settled}:
        again = _timing_command(before, after)
        yield f"Times and peaks are not compared: they have no intervals. See `{again}`."


def _model_totals(comparison: Comparison) -> Iterator[str]:
    """Without this, models that did not change would read like models that were not timed."""
    models = comparison.machine.timed_models
    if kinds := [change.kind for timing, change in comparison.costs if timing.scenario in models]:
        yield (
            f"Those of everyday models: {len(kinds):,}, of which {kinds.count('began'):,} got "
            f"worse and {kinds.count('ceased'):,} better."
        )
    elif models:
        yield "Everyday models were not timed on both. Try the newest patch of each release."


def _timing_command(before: str, after: str) -> str:
    named = ",".join(each if is_release(each) else "WHEEL" for each in (before, after))
    return f"torchleak run --torch {named} --timings-only"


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
