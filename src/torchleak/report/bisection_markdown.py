"""A bisection's answer as a bug report. What a user or a workload wrote appears only as code."""

import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import replace
from importlib.metadata import version

from torchleak.bisection.answer import BisectionAnswer
from torchleak.explain.model import Explanation, LeakSite
from torchleak.protocol.findings import Frame
from torchleak.records.hardware import this_hardware
from torchleak.records.model import Record
from torchleak.records.privacy import scrubbed
from torchleak.report import bisection_text as words
from torchleak.report.bisection import strip
from torchleak.report.explanation import frame_text, site_amount
from torchleak.support.masking import Mask
from torchleak.support.text import printable
from torchleak.targets.scenario import without_declarations
from torchleak.targets.target import Target, torch_device

_STRIP_WIDTH = 100
_AFFECTED = {"affected": "**yes**", "unaffected": "no"}
_EXPECTED = {
    "leak": "each step gives back what it takes",
    "peak": "the peak does not rise",
    "time": "a step takes no longer",
}
# GitHub refuses an issue of more than 65,536 characters.
_LONGEST_SOURCE = 30_000
_SITES_SHOWN, _FRAMES_SHOWN, _LONGEST_FRAME = 3, 24, 160


def reported_release(answer: BisectionAnswer) -> str | None:
    """The newest that has the fault, since its maintainers will ask about that one."""
    return answer.evidence.affected[-1] if answer.outcome == "found" else None


def as_markdown(
    answer: BisectionAnswer,
    explanation: Explanation | None,
    command: Sequence[str],
    by_peak: Sequence[str],
    mask: Mask,
) -> str:
    """`explanation` is of the `reported_release`."""
    subject = mask.identifier(words.subject(answer))
    blocks = [
        f"### {_code(subject)}, {answer.axis.package} {words.searched(answer)}",
        f"**{words.headline(answer)}**",
        "\n".join(_expected_and_actual(answer, mask)),
        *_reproduction(answer, command, mask),
        *(_allocations(answer, explanation, mask) if explanation else ()),
        *_releases(answer, by_peak, mask),
        "#### Environment",
        "\n".join(f"- {name}: {_code(text)}" for name, text in _environment(answer) if text),
        *map(mask.text, answer.device_notes),
    ]
    if note := mask.take_note():
        blocks.append(_code(note))
    return printable("\n\n".join(filter(None, blocks))) + "\n"


def _expected_and_actual(answer: BisectionAnswer, mask: Mask) -> Iterator[str]:
    if not (release := reported_release(answer)):
        return
    timeline, span = answer.evidence.timeline, answer.evidence.ranges()[-1]
    # A release that has another fault is no example of what should be.
    sound = (r for r in (span.before, span.after) if r and not answer.evidence.other_fault(r))
    examples = " and ".join(f"{r} ({words.verdict_of(timeline[r])})" for r in sound)
    yield f"- Expected: {_EXPECTED[answer.metric]}" + f", as on {examples}" * bool(examples)
    yield f"- Actual: {words.verdict_of(timeline[release])} on {release}"
    if (record := timeline[release].record) and record.reason:
        yield f"  - {_code(scrubbed(record.reason, mask))}"


def _reproduction(answer: BisectionAnswer, command: Sequence[str], mask: Mask) -> Iterator[str]:
    request, target = answer.request, answer.request.target
    yield "#### To reproduce"
    if 0 < len(target.source) <= _LONGEST_SOURCE:
        yield f"{_code(mask.identifier(target.path.name))}:"
        yield _fenced(mask.code("\n".join(_shown_lines(target).values())), "python")
    if target.catalogued and (variant := request.variant or target.default_variant):
        size = [request.chosen_size] * (request.chosen_size != "quick")
        alone = ["python", target.path.name, variant, torch_device(request.device), *size]
        yield "It runs on torch alone, and prints a plain counter:"
        yield _fenced(shlex.join(alone), "sh")
    yield f"Measured with torchleak {version('torchleak')}:"
    yield _fenced(_command(command, mask), "sh")


def _shown_lines(target: Target) -> dict[int, str]:
    """A user's own scenario keeps its declarations, which the command needs."""
    if target.catalogued:
        return without_declarations(target.source)
    return dict(enumerate(target.source.split("\n"), 1))


def _allocations(answer: BisectionAnswer, explanation: Explanation, mask: Mask) -> Iterator[str]:
    release = reported_release(answer)
    if not (release and (record := answer.evidence.timeline[release].record)):
        return
    yield f"#### Where it is allocated, on {release}"
    yield _fenced(scrubbed(explanation.conclusion.summary, mask), "text")
    for site in explanation.sites[:_SITES_SHOWN]:
        yield _fenced("\n".join(_stack(site, record, answer.request.target, mask)), "text")
    yield "\n".join(f"- {_code(scrubbed(text, mask))}" for text in explanation.missing)


def _stack(site: LeakSite, record: Record, target: Target, mask: Mask) -> Iterator[str]:
    """The workload's frames have the line numbers of the source as it is shown."""
    numbers = {old: new for new, old in enumerate(_shown_lines(target), 1)}

    def text_of(frame: Frame) -> str:
        if frame.file == str(target.path):
            number = numbers.get(frame.line, frame.line)
            frame = replace(frame, file=target.path.name, line=number)
        return f"  {scrubbed(frame_text(frame), mask, 'function')[:_LONGEST_FRAME]}"

    lines = list(map(text_of, site.stack))
    if (hidden := len(lines) - _FRAMES_SHOWN) > 1:
        lines[_FRAMES_SHOWN // 2 : -_FRAMES_SHOWN // 2] = [f"  ... {hidden} frames"]
    yield f"{site_amount(site, record)} ({site.share:.0%}), most recent call last:"
    yield from lines


def _releases(answer: BisectionAnswer, by_peak: Sequence[str], mask: Mask) -> Iterator[str]:
    yield "#### Releases"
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


def _environment(answer: BisectionAnswer) -> Iterator[tuple[str, str | None]]:
    if release := reported_release(answer):
        axis, record = answer.axis, answer.evidence.timeline[release].record
        yield "torch", axis.held_torch
        yield axis.package, release
        yield "Commit", axis.commits.get(release)
        if record:
            yield "Python", record.python
            yield "numpy", record.numpy
            is_lean = record.build == "lean"
            yield "Install", "the wheel, with stand-ins for NVIDIA's libraries" * is_lean
    hardware = this_hardware()
    yield "System", f"{hardware['os']}, {hardware['arch']}"
    yield "CPU", f"{hardware['cpu']}, {hardware['num_cpu']} cores"
    yield "GPU", hardware.get("gpu")
    is_simulated = answer.request.device == "nullcuda"
    yield "Device", answer.request.device + ", torch's CUDA allocator with no GPU" * is_simulated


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
    body = text.replace("\r\n", "\n").rstrip("\n")
    return f"{fence}{language}\n{body}\n{fence}"


def _backticks(text: str, least: int) -> str:
    """A run longer than any in the text, which therefore cannot close it."""
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])
