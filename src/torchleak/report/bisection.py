"""A bisection's answer, for the terminal and as JSON."""

import dataclasses
import shlex
from collections.abc import Sequence
from itertools import groupby
from typing import Any

from rich.text import Text

from torchleak.bisection.answer import BisectionAnswer
from torchleak.bisection.evidence import Evidence, Range, minor
from torchleak.bisection.gauge import MeasuredRelease
from torchleak.bisection.levels import figures
from torchleak.report import bisection_text as words
from torchleak.report.bisection_costs import peak_change
from torchleak.report.lines import Lines, line
from torchleak.support.masking import Mask

_MARKS = {
    "X": ("affected", "bold red"),
    "x": ("inferred affected", "red"),
    "O": ("unaffected", "bold green"),
    "o": ("inferred unaffected", "green"),
    "!": ("another fault", "bold yellow"),
    "?": ("no verdict", "yellow"),
    "-": ("not tried", "dim"),
}
_MINOR_WIDTH = 5
_MOST_PATCHES_ABREAST = 20
_RANGE_KEYS = (
    "introduced",
    "introduced_date",
    "introduced_among",
    "introduced_compare",
    "fixed",
    "fixed_date",
    "fixed_among",
    "fixed_compare",
    "upgrade",
    "downgrade",
)


def progress(release: str, trial: MeasuredRelease) -> str:
    reading = trial.reading
    reason = "" if reading.is_conclusive else " - " + reading.reason.partition("\n")[0]
    return f"  {release}: {words.verdict_of(trial)}{reason}" + " (stored)" * trial.is_reused


def answer_lines(answer: BisectionAnswer, by_peak: Sequence[str], width: int) -> Lines:
    """`by_peak` is the command for the same search by peak."""
    yield line(f"{words.subject(answer)}, {answer.package} {words.searched(answer)}")
    yield line()
    yield from strip(answer.evidence, width)
    yield line()
    for release, trial in answer.trials.items():
        reading = trial.reading
        reason = "" if reading.is_conclusive else ": " + " ".join(reading.reason.split())
        mark = _mark(answer.evidence, release)
        yield line(f"  {mark} {release:<7} {words.verdict_of(trial)}{reason}")
    yield line()
    yield line(words.headline(answer), "bold")
    for group in words.facts(answer):
        for label, text in group:
            yield line(f"  {label:<15} {text}")
        yield line()
    if answer.pin:
        yield line(f"Pin: {words.pin_command(answer)}", "bold")
    for note in words.notes(answer):
        yield line(note)
    if hint := peak_change(answer):
        yield line(hint, "bold")
        yield line(f"  {shlex.join(by_peak)}")


def strip(evidence: Evidence, width: int) -> Lines:
    """Minor releases in a row, a mark for each patch release beneath, then the key."""
    minors = []
    for name, group in groupby(evidence.releases, minor):
        patches = list(group)
        for start in range(0, len(patches), _MOST_PATCHES_ABREAST):
            part = patches[start : start + _MOST_PATCHES_ABREAST]
            minors.append((part[0] if start else name, [_mark(evidence, r) for r in part]))
    cell = max(_MINOR_WIDTH, *(max(len(name), len(marks)) + 1 for name, marks in minors))
    per_row = max(1, (width - 2) // cell)
    for start in range(0, len(minors), per_row):
        row = minors[start : start + per_row]
        yield Text("  " + "".join(name.ljust(cell) for name, _ in row).rstrip())
        beneath = Text("  ")
        for _, marks in row:
            for mark in marks:
                beneath.append(mark, _MARKS[mark][1])
            beneath.append(" " * (cell - len(marks)))
        beneath.rstrip()
        yield beneath
    used = {mark for _, marks in minors for mark in marks}
    key = (f"{mark} {meaning}" for mark, (meaning, _) in _MARKS.items() if mark in used)
    yield Text("  " + "   ".join(key), "dim")


def _mark(evidence: Evidence, release: str) -> str:
    state = evidence.state(release)
    if release not in evidence.readings:
        return {"affected": "x", "unaffected": "o", "unknown": "-"}[state]
    if evidence.other_fault(release):
        return "!"
    return {"affected": "X", "unaffected": "O", "unknown": "?"}[state]


def as_json(answer: BisectionAnswer, by_peak: Sequence[str], mask: Mask) -> dict[str, Any]:
    evidence, request, trials = answer.evidence, answer.request, answer.trials
    ranges = [_range_json(answer, span) for span in evidence.ranges()]
    states = {release: evidence.state(release) for release in evidence.untried()}
    skipped = {r: mask.text(evidence.readings[r].reason) for r in evidence.skipped}
    found, hint = figures(evidence.readings), peak_change(answer)
    next_command = hint and shlex.join(mask.words(by_peak))
    return {
        "outcome": answer.outcome,
        "summary": words.headline(answer),
        "affected": [[span.first, span.last] for span in evidence.ranges()],
        "metric": answer.metric,
        "package": answer.package,
        "torch": answer.held_torch,
        "tested": {release: reading.verdict for release, reading in evidence.readings.items()},
        "pin": answer.pin,
        **(ranges[-1] if ranges else dict.fromkeys(_RANGE_KEYS)),
        "ranges": ranges,
        "fault": evidence.fault and dataclasses.asdict(evidence.fault),
        "other_faults": [
            {"releases": [other.first, other.last], **dataclasses.asdict(other.fault)}
            for other in evidence.other_faults()
        ],
        "inferred": {release: state for release, state in states.items() if state != "unknown"},
        "skipped": skipped,
        "bytes_per_step": {r: t.record and t.record.bytes_per_step for r, t in trials.items()},
        "values": {release: figure.value for release, figure in found.items()},
        "intervals": {release: [figure.low, figure.high] for release, figure in found.items()},
        "packages": {release: trial.packages for release, trial in trials.items()},
        "moved": {
            release: {name: {"from": old, "to": new} for name, (old, new) in trial.moved.items()}
            for release, trial in trials.items()
            if trial.moved
        },
        "reused": [release for release, trial in trials.items() if trial.is_reused],
        "confirmations": [
            {
                "standing": answer.standing(confirmation),
                "releases": [confirmation.older, confirmation.newer],
                "python": confirmation.setup and confirmation.setup.python,
                "numpy": confirmation.setup and confirmation.setup.numpy,
                "differing": confirmation.setup.differing if confirmation.setup else [],
                "tested": {r: t.reading.verdict for r, t in confirmation.trials.items()},
            }
            for confirmation in answer.confirmations
        ],
        "searched": list(answer.search.releases),
        "scenario": request.target.name,
        "variant": request.variant,
        "device": request.device,
        "next_command": next_command,
        "notes": [
            *words.notes(answer),
            *filter(None, [hint and f"{hint} {next_command}", mask.take_note()]),
        ],
    }


def _range_json(answer: BisectionAnswer, span: Range) -> dict[str, Any]:
    fields: dict[str, Any] = dict.fromkeys(_RANGE_KEYS)
    for name, older, newer in (
        ("introduced", span.before, answer.introduced(span)),
        ("fixed", span.last, answer.fixed(span)),
    ):
        if older and newer:
            fields[name] = newer
            fields[f"{name}_date"] = words.date_of(answer, newer)
            fields[f"{name}_among"] = answer.up_to(older, newer)
            fields[f"{name}_compare"] = words.compare_link(answer, older, newer)
    return {**fields, "upgrade": answer.upgrade(span), "downgrade": answer.downgrade(span)}
