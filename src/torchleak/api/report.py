"""What the API answers."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from torchleak.answer.fields import Answer, answer, describe_process, findings
from torchleak.protocol.findings import GrowingObject
from torchleak.support.units import format_bytes
from torchleak.trace.counters import BYTE_COUNTERS, COUNTERS
from torchleak.trace.model import Trace
from torchleak.trace.outcomes import exit_code
from torchleak.verdict.model import Verdict

_CURVE_POINTS_SHOWN = 6
_MOST_HOLDERS, _LEAST_SHARE = 3, 0.02


@dataclass(frozen=True)
class Holder:
    chain: list[str]
    scope: str
    file: str | None = None
    line: int | None = None
    """Of the statement that keeps the memory, where it was seen to."""

    def __str__(self) -> str:
        text = f"held by {' -> '.join(self.chain)} ({self.scope})"
        if self.file is None:
            return text
        return f"{text}, kept at {self.file.removeprefix(os.getcwd() + os.sep)}:{self.line}"


@dataclass(frozen=True)
class Report(Answer):
    """The fields of `torchleak check --json`. `str()` gives them as text."""

    faults: list[dict[str, Any]] = field(default_factory=list)
    allowances: list[dict[str, Any]] = field(default_factory=list)
    step_source: str | None = None
    """`function` where a call was the step; otherwise what ended the steps inside it."""
    processes: list[dict[str, Any]] = field(default_factory=list)
    holders: list[Holder] = field(default_factory=list)
    """Looked for only when `assert_no_leak` fails on a leak."""

    @property
    def ok(self) -> bool:
        """Clean or bounded."""
        return exit_code(self.verdict) == 0

    def __str__(self) -> str:
        lines = [f"{self.verdict} on {self.device}: {self.reason}", *map(str, self.holders)]
        if self.curve:
            counted = self.counter in COUNTERS and self.counter not in BYTE_COUNTERS
            amount = "{:,}".format if counted else format_bytes
            shown = self.curve[:: -max(1, len(self.curve) // _CURVE_POINTS_SHOWN)][::-1]
            points = ", ".join(f"{amount(value)} at step {step:,}" for step, value in shown)
            lines.append(f"{self.counter or 'growth'}: {points}")
        if self.detection_limit_bytes is not None:
            limit = format_bytes(self.detection_limit_bytes)
            lines.append(f"detection limit in-process: {limit} a step")
        return "\n  ".join([*lines, *self.notes])


class LeakError(AssertionError):
    """The callable was not shown to be free of leaks."""

    def __init__(self, report: Report) -> None:
        super().__init__(report)
        self.report = report


def make_report(trace: Trace, verdict: Verdict) -> Report:
    assert verdict.process and verdict.series
    said, source = answer(trace, verdict), verdict.series.step_kind.source
    if "python_objects" in verdict.samples:
        seen = "counted, from one in 4 steps, but " if source == "scenario" else ""
        said.notes.append(
            f"Python's small objects are {seen}not weighed; start Python with PYTHONMALLOC=malloc "
            "to weigh them."
        )
    fields: dict[str, Any] = vars(said) | findings(verdict)
    source = "function" if source == "scenario" else source
    return Report(
        **fields,
        step_source=source,
        processes=[describe_process(trace, verdict, verdict) | {"step_source": source}],
    )


def holders_of(report: Report, growing: Sequence[GrowingObject]) -> list[Holder]:
    """Nothing is let go of here, so what lies behind a holder in C++ has no weight."""
    least = _LEAST_SHARE * (report.bytes_per_step or 0)
    return [
        Holder(row.chain, row.scope, *((row.kept_at.file, row.kept_at.line) if row.kept_at else ()))
        for row in growing
        if row.visible >= least or row.graph_nodes
    ][:_MOST_HOLDERS]
