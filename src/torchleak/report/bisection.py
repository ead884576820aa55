"""A bisection's answer, for the terminal and as JSON."""

import dataclasses
import shlex
from collections.abc import Sequence
from itertools import groupby
from typing import Any

from rich.text import Text

from torchleak.bisection.answer import BisectionAnswer
from torchleak.bisection.evidence import Evidence, minor
from torchleak.bisection.metrics import MeasuredRelease
from torchleak.history.change import Span, Timeline, estimates_in
from torchleak.report import bisection_text as words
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
_COST_VERDICTS = {"raised": "affected", "not raised": "unaffected"}


def progress(release: str, measured: MeasuredRelease) -> str:
    found = measured.found
    reason = "" if found.is_conclusive else " - " + found.reason.partition("\n")[0]
    return f"  {release}: {words.verdict_of(found)}{reason}" + " (stored)" * measured.is_reused


def answer_lines(answer: BisectionAnswer, by_peak: Sequence[str], width: int) -> Lines:
    """`by_peak` is the command for the same search by peak."""
    yield line(f"{words.subject(answer)}, {answer.axis.package} {words.searched(answer)}")
    yield line()
    yield from strip(answer.evidence, width)
    yield line()
    for release, found in answer.evidence.timeline.items():
        reason = "" if found.is_conclusive else ": " + " ".join(found.reason.split())
        mark = _mark(answer.evidence, release)
        yield line(f"  {mark} {release:<7} {words.verdict_of(found)}{reason}")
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
    if hint := words.peak_change(answer):
        yield line(hint, "bold")
        yield line(f"  {shlex.join(by_peak)}")
    yield from (line(note, "dim") for note in answer.device_notes)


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
    if release not in evidence.timeline:
        return {"affected": "x", "unaffected": "o", "unknown": "-"}[state]
    if evidence.other_fault(release):
        return "!"
    return {"affected": "X", "unaffected": "O", "unknown": "?"}[state]


def as_json(answer: BisectionAnswer, by_peak: Sequence[str], mask: Mask) -> dict[str, Any]:
    evidence, request, measured = answer.evidence, answer.request, answer.measured
    records = {release: each.found.record for release, each in measured.items()}
    ranges = [_range_json(answer, span) for span in evidence.ranges()]
    states = {release: evidence.state(release) for release in evidence.untried()}
    skipped = {r: mask.text(evidence.timeline[r].reason) for r in evidence.skipped}
    found, hint = estimates_in(evidence.timeline), words.peak_change(answer)
    next_command = hint and shlex.join(mask.words(by_peak))
    return {
        "outcome": answer.outcome,
        "summary": words.headline(answer),
        "affected": [[span.first, span.last] for span in evidence.ranges()],
        "metric": answer.metric,
        "package": answer.axis.package,
        "torch": answer.axis.held_torch,
        "tested": _verdicts(evidence.timeline),
        "pin": answer.pin,
        "commits": answer.axis.commits,
        **(ranges[-1] if ranges else _range_json(answer, None)),
        "ranges": ranges,
        "fault": evidence.fault and dataclasses.asdict(evidence.fault),
        "other_faults": [
            {"releases": [other.first, other.last], **dataclasses.asdict(other.worst_fault)}
            for other in evidence.other_faults()
        ],
        "inferred": {release: state for release, state in states.items() if state != "unknown"},
        "skipped": skipped,
        "bytes_per_step": {r: record and record.bytes_per_step for r, record in records.items()},
        "values": {release: figure.value for release, figure in found.items()},
        "intervals": {
            release: [figure.low, figure.high if figure.has_known_noise else None]
            for release, figure in found.items()
        },
        "out_of_memory": evidence.out_of_memory,
        "doubts": answer.doubts,
        "packages": {release: each.packages for release, each in measured.items()},
        "moved": {
            release: {name: {"from": old, "to": new} for name, (old, new) in each.moved.items()}
            for release, each in measured.items()
            if each.moved
        },
        "reused": [release for release, each in measured.items() if each.is_reused],
        "confirmations": [
            {
                "standing": answer.standing(confirmation),
                "releases": [confirmation.older, confirmation.newer],
                "python": confirmation.setup and confirmation.setup.python,
                "numpy": confirmation.setup and confirmation.setup.numpy,
                "differing": confirmation.setup.differing if confirmation.setup else [],
                "tested": _verdicts(confirmation.timeline),
            }
            for confirmation in answer.confirmations
        ],
        "searched": list(answer.search.releases),
        "scenario": request.target.name,
        "variant": request.variant,
        "device": request.device,
        "gpus": request.gpus,
        "next_command": next_command,
        "notes": [
            *answer.device_notes,
            *words.notes(answer),
            *filter(None, [hint and f"{hint} {next_command}", mask.take_note()]),
        ],
    }


def _verdicts(timeline: Timeline) -> dict[str, str]:
    return {r: _COST_VERDICTS.get(found.verdict, found.verdict) for r, found in timeline.items()}


def _range_json(answer: BisectionAnswer, span: Span | None) -> dict[str, Any]:
    def edge(name: str, older: str | None = None, newer: str | None = None) -> dict[str, Any]:
        return {
            name: newer,
            f"{name}_date": newer and answer.axis.date_of(newer),
            f"{name}_among": older and newer and answer.up_to(older, newer),
            f"{name}_compare": older and newer and words.compare_link(answer, older, newer),
        }

    return {
        **edge("introduced", *((span.before, answer.introduced(span)) if span else ())),
        **edge("fixed", *((span.last, answer.fixed(span)) if span else ())),
        "upgrade": span and answer.upgrade(span),
        "downgrade": span and answer.downgrade(span),
    }
