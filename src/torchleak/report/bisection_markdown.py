"""A bisection's answer as a bug report. What a user or a workload wrote appears only as code."""

import re
import shlex
from collections.abc import Iterator, Sequence
from importlib.metadata import version

from torchleak.bisection.answer import BisectionAnswer
from torchleak.records.machine import operating_system
from torchleak.records.privacy import scrubbed
from torchleak.report import bisection_text as words
from torchleak.report.bisection import strip
from torchleak.support.masking import Mask
from torchleak.support.text import printable

_STRIP_WIDTH = 100
_AFFECTED = {"affected": "**yes**", "unaffected": "no"}
# GitHub refuses an issue of more than 65,536 characters.
_LONGEST_SOURCE = 30_000


def as_markdown(
    answer: BisectionAnswer, command: Sequence[str], by_peak: Sequence[str], mask: Mask
) -> str:
    return printable("\n\n".join(filter(None, _blocks(answer, command, by_peak, mask)))) + "\n"


def _blocks(
    answer: BisectionAnswer, command: Sequence[str], by_peak: Sequence[str], mask: Mask
) -> Iterator[str]:
    target = answer.request.target
    subject = mask.identifier(words.subject(answer))
    yield f"### {_code(subject)}, {answer.axis.package} {words.searched(answer)}"
    yield f"**{words.headline(answer)}**"
    for group in words.facts(answer):
        yield "\n".join(f"- {label}: {text}" if label else f"  - {text}" for label, text in group)
    if answer.pin:
        yield "Pin: " + _code(words.pin_command(answer))
    yield _fenced("\n".join(line.plain for line in strip(answer.evidence, _STRIP_WIDTH)), "text")
    yield "\n".join(_table(answer))
    # These are about to be posted, and an error's text can hold a home folder or a host name.
    yield "\n".join(
        f"- {release}: {_code(scrubbed(answer.evidence.timeline[release].reason, mask))}"
        for release in answer.evidence.skipped
    )
    yield from words.notes(answer)
    if hint := words.peak_change(answer):
        yield f"{hint} {_code(_command(by_peak, mask))}"
    yield f"Measured with torchleak {version('torchleak')} on {_code(operating_system())}:"
    yield _fenced(_command(command, mask), "sh")
    if 0 < len(target.source) <= _LONGEST_SOURCE:
        yield "<details><summary>The workload</summary>"
        yield _fenced(mask.code(target.source), "python")
        yield "</details>"
    yield from map(mask.text, answer.device_notes)
    if note := mask.take_note():
        yield _code(note)


def _table(answer: BisectionAnswer) -> Iterator[str]:
    """A column that would be empty is left out."""
    disputed = {release for c in answer.confirmations for release in answer.dissenters(c)}
    rows = [
        {
            answer.axis.package: release,
            "released": answer.axis.date_of(release),
            "verdict" if answer.metric == "leak" else answer.metric: words.verdict_of(found),
            "affected": "disputed"
            if release in disputed
            else _AFFECTED.get(answer.evidence.state(release)),
            "Python": found.record and re.sub(r"[^\w.+]", "", found.record.python or ""),
            "with numpy": found.record and re.sub(r"[^\w.+]", "", found.record.numpy or ""),
        }
        for release, found in answer.evidence.timeline.items()
    ]
    names = [name for name in rows[0] if any(row[name] for row in rows)]
    for cells in (names, ["---"] * len(names), *([row[n] or "" for n in names] for row in rows)):
        yield f"| {' | '.join(map(str, cells))} |"


def _command(command: Sequence[str], mask: Mask) -> str:
    return shlex.join(map(mask.homes, mask.words(command)))


def _code(text: str) -> str:
    line = " ".join(text.split())
    ticks = _backticks(line, 1)
    return f"`{line}`" if len(ticks) == 1 and line else f"{ticks} {line} {ticks}"


def _fenced(text: str, language: str) -> str:
    fence = _backticks(text, 3)
    body = text.replace("\r\n", "\n").strip("\n")
    return f"{fence}{language}\n{body}\n{fence}"


def _backticks(text: str, least: int) -> str:
    """A run longer than any in the text, which therefore cannot close it."""
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])
