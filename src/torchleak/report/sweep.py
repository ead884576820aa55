"""A sweep's progress, and its closing table of verdicts."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import msgspec
from rich.text import Text

from torchleak.measuring.request import Request
from torchleak.records.model import Record, Timing
from torchleak.report.costs import entry_name, time_text
from torchleak.report.finding import VERDICT_STYLES, as_json, figure
from torchleak.report.lines import Lines, line
from torchleak.support.progress import log
from torchleak.support.units import format_bytes
from torchleak.sweep.plan import Plan, SweepProgress
from torchleak.targets.catalogue import IMPORT_TORCH
from torchleak.targets.target import DEVICES, Target

_GAP = 2
_LEAST_COLUMNS = 3
_REASONS_SHOWN = 12

_GridRow = tuple[str, list[Text]]


def plan_summary(plans: Sequence[Plan], machine: str) -> str:
    waiting = sum(len(plan.to_judge) + len(plan.to_time) for plan in plans)
    reused = sum(plan.reused for plan in plans)
    stored = f"; {reused:,} already stored (--again repeats them)" if reused else ""
    releases = ", ".join(plan.release for plan in plans) or "no release"
    plural = "s" * (waiting != 1)
    return f"{waiting:,} measurement{plural} to take on {releases}, as machine {machine}{stored}"


def warn_of_unusual_conditions() -> None:
    if Request(IMPORT_TORCH).settings():
        log.info(
            "A variable that changes how PyTorch allocates is set (PYTORCH_*, LD_PRELOAD or a "
            "oneDNN cache size), so these results stay out of the history. Unset it to add to it."
        )


def progress(step: SweepProgress) -> str:
    entry = step.entry
    if isinstance(entry, Record):
        outcome = f"{entry.verdict} {figure(entry)}".strip()
    else:
        outcome = _timing(entry) if isinstance(entry, Timing) else ""
    cause = "" if entry.has_value else f": {entry.reason}"
    return f"[{step.release} {step.number}/{step.total}] {entry_name(entry)}: {outcome}{cause}"


def table_lines(plans: Sequence[Plan], targets: Sequence[Target], width: int) -> Lines:
    """A table for each device, with a row for each variant. Long histories continue below."""
    plans = [plan for plan in plans if plan.reused or not plan.failure]
    found = {(r.device, r.scenario, r.variant, r.torch): r for plan in plans for r in plan.records}
    for device in DEVICES:
        here = [record for key, record in found.items() if key[0] == device]
        if not any(record.build for record in here):
            for reason in dict.fromkeys(record.reason for record in here):
                yield line(f"\n{device}: unsupported: {reason}")
            continue
        releases = [plan.release for plan in plans if plan.release in {r.torch for r in here}]
        rows: list[_GridRow] = []
        for target in filter(lambda t: t.name in {record.scenario for record in here}, targets):
            is_control = target.role_on(device) == "control"
            rows.append((target.name + (f" (a control on {device})" if is_control else ""), []))
            for name in target.variants or [None]:
                role = target.variants[name].role if name else "case"
                label = f"  {name or 'step'}" + ("" if role == "case" else f" ({role})")
                cells = [found.get((device, target.name, name, release)) for release in releases]
                rows.append((label, [_cell(record) for record in cells]))
        yield from _grid_lines(device, releases, rows, width)
    machines = machines_of(plans)
    for machine in machines:
        title = f"time, peak on {machine}" if machines[1:] else "time, peak"
        yield from _timing_lines(title, [plan for plan in plans if plan.machine == machine], width)
    yield from _reason_lines(plans)


def machines_of(plans: Sequence[Plan]) -> list[str]:
    """Several only on a cluster, where the nodes are unlike."""
    return list(dict.fromkeys(plan.machine for plan in plans if plan.entries))


def summary(plans: Sequence[Plan], machine: str) -> dict[str, Any]:
    machines = machines_of(plans)
    return {
        "machine": machines[0] if len(machines) == 1 else machine,
        "machines": {plan.release: plan.machine for plan in plans},
        "releases": [plan.release for plan in plans],
        "measured": sum(plan.measured for plan in plans),
        "reused": sum(plan.reused for plan in plans),
        "not_installed": {plan.release: plan.failure for plan in plans if plan.failure},
        "not_finished": {plan.release: plan.unfinished for plan in plans if plan.unfinished},
        "verdicts": [as_json(r) for plan in plans for r in sorted(plan.records, key=entry_name)],
        "timings": [
            msgspec.structs.asdict(t)
            for plan in plans
            for t in sorted(plan.timings, key=entry_name)
        ],
    }


def _timing(timing: Timing) -> str:
    time, peak = timing.time, timing.peak
    figures = time_text(time) if time else "", format_bytes(peak.value) if peak else ""
    return ", ".join(filter(None, figures)) or "no timing"


def _cell(record: Record | None) -> Text:
    if record is None:
        return Text("-", "dim")
    size = "" if record.verdict == "bounded" else figure(record).removesuffix(" stranded")
    return Text(f"{record.verdict} {size}".strip(), VERDICT_STYLES[record.verdict])


def _grid_lines(title: str, releases: list[str], rows: list[_GridRow], width: int) -> Lines:
    """Never cuts a word short: what does not fit the terminal goes in a further block."""
    rows = [(title, [Text(release, "bold") for release in releases]), *rows]
    filled = [(label, cells) for label, cells in rows if cells]
    first = max(len(label) for label, _ in filled)
    widths = [max(len(cells[i]) for _, cells in filled) + _GAP for i in range(len(releases))]
    per_block = max(_LEAST_COLUMNS, (width - first) // max(widths))
    for start in range(0, len(releases), per_block):
        yield line()
        for label, cells in rows:
            row = line(label.ljust(first + _GAP))
            for cell, room in list(zip(cells, widths, strict=False))[start : start + per_block]:
                row += cell + " " * (room - len(cell))
            row.rstrip()
            yield row


def _timing_lines(title: str, plans: Sequence[Plan], width: int) -> Lines:
    timings = [timing for plan in plans for timing in plan.timings if timing.has_value]
    cells = {(entry_name(timing), timing.torch): Text(_timing(timing)) for timing in timings}
    releases = [plan.release for plan in plans if plan.release in {t.torch for t in timings}]
    rows = [
        (f"  {name}", [cells.get((name, release), Text("-", "dim")) for release in releases])
        for name in dict.fromkeys(name for name, _ in cells)
    ]
    if rows:
        yield from _grid_lines(title, releases, rows, width)


def _reason_lines(plans: Sequence[Plan]) -> Lines:
    """Why cells have no verdict, where that is more than an API missing from an old release."""
    affected = defaultdict(list)
    for plan in plans:
        for record in plan.records:
            if not record.is_settled and any(r.build for r in plan.records):
                affected[record.verdict, record.reason].append(
                    f"{entry_name(record)}, {plan.release}"
                )
    if affected:
        yield line()
    for (verdict, reason), names in list(affected.items())[:_REASONS_SHOWN]:
        more = f" and {len(names) - 1} more" if names[1:] else ""
        yield line(f"{verdict}: {names[0]}{more}: {reason}")
    if len(affected) > _REASONS_SHOWN:
        yield line(f"--json gives the other {len(affected) - _REASONS_SHOWN} reasons.")
