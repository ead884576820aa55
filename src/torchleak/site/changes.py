"""What compare.html shows: the answer of `torchleak compare`, for every pair of releases."""

import json
from collections.abc import Callable, Sequence
from typing import Any

from torchleak.history.comparison import compare
from torchleak.history.machine import Machine
from torchleak.report import comparison as report
from torchleak.site.names import scenario_page
from torchleak.targets.target import Target, Variant


def script(machine: Machine, targets: Sequence[Target], masked: Callable[[str], str]) -> str:
    """A script and not JSON, which a page opened from disk may not load."""
    tables = _Tables(machine, targets)
    pairs = [[tables.pair(before, after) for after in tables.names] for before in tables.names]
    texts = list(map(masked, tables.texts))
    data = {"names": tables.names, "pairs": pairs, "rows": tables.rows, "texts": texts}
    return f"const comparisons = {json.dumps(data, separators=(',', ':'))};\n"


class _Tables:
    """Pairs grow as the square of the releases, so they hold only numbers of rows and texts."""

    def __init__(self, machine: Machine, targets: Sequence[Target]) -> None:
        self.names = [*machine.releases, *machine.builds]
        self.texts: dict[str, int] = {}
        self.rows: list[dict[str, Any]] = []
        self._machine = machine
        self._targets = {target.name: target for target in targets}
        self._row_numbers: dict[tuple[str, str], int] = {}

    def pair(self, before: str, after: str) -> list[list[int]]:
        """Its totals; then each section: heading, style, and every change's row and remark."""
        comparison = compare(self._machine, before, after)
        if not (comparison.changes or comparison.costs):
            return [[self._text("Nothing was measured on both.")]]
        sections = report.sections(comparison)
        totals = [*report.totals(before, after, comparison), *report.device_notes(sections)]
        if unsteady := report.unsteady_names(comparison):
            totals.append(f"Times too unsteady to rule out a change: {len(unsteady)}.")
        if not sections:
            totals.insert(0, "No change was found.")
        encoded = [list(map(self._text, totals))]
        for heading, style, rows in sections:
            encoded.append([self._text(heading), self._text(style)])
            for row in rows:
                encoded[-1] += self._row(row), self._text("; ".join(row.remarks))
        return encoded

    def _row(self, row: report.ChangeRow) -> int:
        key = row.name, row.change.after.metric
        number = self._row_numbers.setdefault(key, len(self.rows))
        if number == len(self.rows):
            about = _about(self._targets.get(row.scenario), row)
            texts = {"name": self._text(row.name), "about": self._text(about)}
            shown = [None] * len(self.names)
            self.rows.append({**texts, "page": scenario_page(row.scenario), "shown": shown})
        for found in (row.change.before, row.change.after):
            shown, place = self.rows[number]["shown"], self.names.index(found.release)
            if shown[place] is None:
                shown[place] = self._text(report.side(found))
        return number

    def _text(self, text: str) -> int:
        return self.texts.setdefault(text, len(self.texts))


def _about(target: Target | None, row: report.ChangeRow) -> str:
    """A title names the scenario's fault, so it fits only the row of that fault."""
    if not target:
        return ""
    variant = target.variants.get(row.variant or "", Variant())
    if target.is_model:
        return f"{target.title} {variant.about}"
    is_its_fault = variant.role == "case" and variant.figure == row.change.after.metric
    return target.title if is_its_fault else variant.about
