"""An explanation, for the terminal and as JSON."""

import re
from pathlib import Path
from typing import Any

import msgspec

from torchleak.explain.conclusion import format_chain
from torchleak.explain.model import AllocationSite, Explanation, LeakHolder, LeakSite
from torchleak.explain.sites import site_frame
from torchleak.protocol.findings import Frame, Tensors
from torchleak.records.model import Record
from torchleak.report.finding import as_json, process_name
from torchleak.report.lines import Lines, line
from torchleak.support.units import format_bytes

_SITES_SHOWN, _TENSORS_SHOWN, _STACKS_SHOWN = 6, 8, 3
_HOLDERS_SHOWN = 5
_OUTER_FRAMES, _INNER_FRAMES = 3, 4
_INSTALLED = re.compile(r".*/(?:site-packages|dist-packages|lib/python[\d.]+t?)/")


def explanation_json(record: Record, explanation: Explanation) -> dict[str, Any]:
    fields = msgspec.to_builtins(msgspec.structs.replace(explanation, stacks=[]))
    del fields["stacks"]
    return {**as_json(record), **fields}


def explanation_lines(record: Record, explanation: Explanation) -> Lines:
    yield line()
    if text := process_text(record, explanation):
        yield line(text)
    yield line(explanation.conclusion.summary, "bold")
    for text in explanation.conclusion.evidence:
        yield line(f"  {text}")
    for holder in with_lines(explanation):
        yield line(keeping_text(holder))
        yield line(f"        {holder.source}", "cyan")
    for remedy in explanation.remedies:
        yield line(f"Remedy: {remedy.advice}", "green")
    if explanation.sites:
        yield from _site_lines(record, explanation)
    if explanation.tensors:
        yield line()
        yield line(tensors_title(record), "bold")
        for kind in explanation.tensors[:_TENSORS_SHOWN]:
            grad_fn = f" grad_fn={kind.grad_fn}" if kind.grad_fn else ""
            yield line(
                f"  {tensor_count(kind)}: {tensor_shape(kind)} {kind.dtype} {kind.device}{grad_fn}"
            )
            yield line(f"      {tensor_holder(kind)}", "dim")
        yield from rest_lines(len(explanation.tensors) - _TENSORS_SHOWN)
    if explanation.missing:
        yield line()
    for text in explanation.missing:
        yield line(text, "yellow")


def process_text(record: Record, explanation: Explanation) -> str:
    process = explanation.process
    if not process or (process["role"] == "main" and len(record.details["processes"]) == 1):
        return ""
    return f"In {process_name(process)}:"


def with_lines(explanation: Explanation) -> list[LeakHolder]:
    return [holder for holder in explanation.holders[:_HOLDERS_SHOWN] if holder.line]


def keeping_text(holder: LeakHolder) -> str:
    return f"Kept at {place(holder.file or '', holder.line or 0)}, in {holder.chain[0]}"


def keeps_it_too(site: LeakSite, explanation: Explanation) -> bool:
    return any((site.file, site.line) == (h.file, h.line) for h in with_lines(explanation))


def allocating_text(site: LeakSite, explanation: Explanation) -> str:
    made = f"{site.share:.0%} of it is made at {place(site.file, site.line)}"
    if keeps_it_too(site, explanation):
        return f"{made}, the same line."
    unaccounted = 1 - sum(holder.share for holder in with_lines(explanation))
    is_cleared = with_lines(explanation) and unaccounted < site.share / 2
    return f"{made}, which does not keep it:" if is_cleared else f"{made}:"


def pins_segments(record: Record) -> bool:
    return record.verdict == "fragmentation" and record.counter != "resident"


def sites_title(record: Record, explanation: Explanation) -> str:
    what = "the stranded bytes" if pins_segments(record) else "the measured growth"
    share = explanation.explained_share
    return "Sites" if share is None else f"Sites, which explain {share:.0%} of {what}"


def tensors_title(record: Record) -> str:
    return f"Tensors that {'pin segments' if pins_segments(record) else 'accumulate'}"


def site_amount(site: LeakSite, record: Record) -> str:
    if site.stranded_bytes is not None:
        return f"{format_bytes(site.stranded_bytes)} stranded"
    other = f" of {site.counter}" if site.counter != record.counter else ""
    return f"{format_bytes(site.bytes_per_step)}/step{other}"


def place(file: str, line: int) -> str:
    """As short as stays unambiguous: from the current folder, or from the package's."""
    path, short = Path(file), _INSTALLED.sub("", file)
    if short == file and path.is_relative_to(Path.cwd()):
        short = str(path.relative_to(Path.cwd()))
    return f"{short}:{line}" if line else short


def frame_text(frame: Frame) -> str:
    if frame.origin == "native":
        return frame.function
    return f"{frame.function} ({place(frame.file, frame.line)})"


def tensor_shape(kind: Tensors) -> str:
    return f"[{', '.join('*' if length is None else str(length) for length in kind.shape)}]"


def tensor_count(kind: Tensors) -> str:
    return f"{kind.count_per_step:.3g} a step" if kind.count_per_step else "one"


def tensor_holder(kind: Tensors) -> str:
    return format_chain(kind.chain) if kind.chain else "no Python owner"


def _site_lines(record: Record, explanation: Explanation) -> Lines:
    yield line()
    yield line(sites_title(record, explanation), "bold")
    for rank, site in enumerate(explanation.sites[:_SITES_SHOWN]):
        yield from one_site_lines(site, f"{site.share:4.0%}  {site_amount(site, record)}")
        for text in _frames_within(site) if rank < _STACKS_SHOWN else ():
            yield line(f"          {text}", "dim")
    yield from rest_lines(len(explanation.sites) - _SITES_SHOWN)


def one_site_lines(site: AllocationSite, amount: str) -> Lines:
    yield line(f"  {amount}  {place(site.file, site.line)} in {site.function}")
    if site.source:
        yield line(f"        {site.source}", "cyan")


def _frames_within(site: LeakSite) -> list[str]:
    frames, own = site.stack, site_frame(site.stack)
    start = max((i + 1 for i, frame in enumerate(frames) if frame == own), default=0)
    lines = [frame_text(frame) for frame in frames[start:]]
    hidden = len(lines) - _OUTER_FRAMES - _INNER_FRAMES
    if hidden > 1:
        lines[_OUTER_FRAMES:-_INNER_FRAMES] = [f"... {hidden} frames"]
    return lines


def rest_lines(count: int, where: str = "--json and --html") -> Lines:
    if count > 0:
        yield line(f"  and {count} more, in {where}", "dim")
