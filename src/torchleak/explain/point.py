"""`--at`: what is alive at one point of a program, and who holds it."""

import ast
import os
import re
from pathlib import Path

from torchleak.explain.model import Inventory
from torchleak.explain.rerun import Inspecting, inspecting
from torchleak.explain.sites import live_sites
from torchleak.measuring.devices import device_used, notes_on_device
from torchleak.measuring.failures import uncaught, why_it_failed
from torchleak.measuring.holders import is_sizeable, with_torchs_own, worth_listing
from torchleak.measuring.measurer import Measurer
from torchleak.measuring.output import Output
from torchleak.measuring.request import Request
from torchleak.protocol.findings import Alive
from torchleak.protocol.inspections import Breakpoint, LookAt
from torchleak.protocol.messages import Environment, Stopped
from torchleak.support.errors import TorchleakError, UsageError
from torchleak.targets.source import read_source
from torchleak.targets.target import Target


class NotReached(TorchleakError):
    def __init__(self, message: str, output: Output) -> None:
        super().__init__(message)
        self.output = output


def read_point(text: str, target: Target) -> Breakpoint | None:
    """None stands for `end`."""
    if text == "end":
        return None
    file, _, number = text.rpartition(":")
    if not re.fullmatch(r"[0-9]{1,7}", number):
        raise UsageError(f"--at {text[:80]!r}: write end, LINE or FILE:LINE, as in train.py:12")
    if not file and target.kind == "command":
        scripts = (word for word in target.arguments if word.endswith(".py"))
        if not (file := next(filter(os.path.isfile, scripts), "")):
            raise UsageError(f"--at {number}: the command names no script; write FILE:{number}")
    if file and not os.path.isfile(file):
        raise UsageError(f"--at: {file!r} is not a file; give its path from this folder")
    path, line = Path(file or target.path).resolve(), int(number)
    spans = _statements(read_source(path).tree)
    if around := [(first, last) for first, last in spans if first <= line <= last]:
        return Breakpoint(str(path), *around[0])
    nearest = sorted(sorted({first for first, _ in spans}, key=lambda n: abs(n - line))[:2])
    raise UsageError(
        f"--at {line}: no statement is on that line of {path.name}; take line "
        f"{' or '.join(map(str, nearest))}, or --at end"
    )


def look_at(
    point: Breakpoint | None, request: Request, measurer: Measurer
) -> tuple[Inventory, Output]:
    """Of several processes: the first to reach the line, or the one that ends holding most."""
    job = inspecting(request)
    measurer.run(LookAt(point, request.probed_device), job)
    reports = {pid: message for pid, message in job.messages if isinstance(message, Alive)}
    if not reports:
        reason = ". ".join([_why_not_reached(point, job), *notes_on_device(job)])
        raise NotReached(reason, job.output)
    pid = max(reports, key=lambda pid: sum(each.bytes for each in reports[pid].holders))
    alive, environment = reports[pid], job.last(Environment)
    inventory = Inventory(
        scenario=request.target.name,
        device=device_used(job),
        torch=environment.torch if environment else None,
        file=point.file if point else None,
        line=point.line if point else None,
        raised=alive.raised,
        process={"rank": alive.process.rank, "name": alive.process.name, "pid": pid},
        device_allocated_bytes=alive.device.get("device_allocated"),
        device_reserved_bytes=alive.device.get("device_reserved"),
        holders=worth_listing(with_torchs_own(alive.holders, alive.device)),
        sites=[
            s for s in live_sites(alive.stacks, request.target) if is_sizeable(s.counter, s.bytes)
        ],
        notes=[*notes_on_device(job), *alive.notes],
        missing=alive.missing,
    )
    return inventory, job.output


def _statements(tree: ast.Module) -> list[tuple[int, int]]:
    """The lines of each, apart from those of the statements inside it."""
    spans = []
    for node in ast.walk(tree):
        is_text = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
        if isinstance(node, ast.stmt) and not is_text and not isinstance(node, ast.Global):
            body = getattr(node, "body", None) or getattr(node, "cases", None)
            last = node.end_lineno or node.lineno
            if body:
                last = max(node.lineno, getattr(body[0], "lineno", 0) - 1)
            spans.append((node.lineno, last))
    return spans


def _why_not_reached(point: Breakpoint | None, job: Inspecting) -> str:
    ended_well = not job.killed_for and (job.status == 0 or job.last(Stopped))
    if point is None:
        return f"the program's end was not seen: {why_it_failed(job)}"
    place = f"line {point.line} of {os.path.basename(point.file)}"
    if ended_well and not uncaught(job) and job.last(Environment):
        return f"{place} did not run after torch was imported; name another, or --at end"
    return f"{place} was not reached: {why_it_failed(job)}; name an earlier one, or --at end"
