"""What the commands that run a program do with a result besides printing it."""

import argparse
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torchleak.cli.console import mask_streams, notify, print_json
from torchleak.measuring.archive import LenientArchive
from torchleak.measuring.output import Output
from torchleak.measuring.request import Request
from torchleak.measuring.results import Result
from torchleak.measuring.trace_file import is_trace
from torchleak.support.errors import UsageError
from torchleak.support.files import write_atomically
from torchleak.support.masking import Mask
from torchleak.support.secrets.files import related_files
from torchleak.targets.target import Target


def mask_for(target: Target) -> Mask:
    """From now on, what is printed hides this target's secrets too."""
    words = [*target.requirements, *target.arguments]
    folder = target.path if target.kind == "command" else target.path.parent
    mask = Mask(words, target.source, related_files(words, target.source, folder))
    mask_streams(mask.with_own_note())
    return mask


def print_answer(fields: Mapping[str, Any], request: Request) -> None:
    """The `--json` of a command that has run the request's program."""
    print_json({**fields, "undone": request.undoing.undone}, mask_for(request.target))


def open_archive(options: argparse.Namespace, target: Target) -> LenientArchive:
    return LenientArchive(options.machine, options.results, mask_for(target))


def trace_path(options: argparse.Namespace) -> Path | None:
    """Checked before the run. An earlier trace is replaced, and any other file refused."""
    path: Path | None = options.save_trace
    if path and ((path.exists() and not path.is_file()) or not path.parent.is_dir()):
        raise UsageError(f"--save-trace {path}: name a file in a folder that exists")
    if path and path.is_file() and path.stat().st_size and not is_trace(path):
        raise UsageError(f"--save-trace {path}: that file exists and is no trace; name another")
    return path


def show_workload_output(result: Result, target: Target) -> None:
    save_output(result.output, target, result.traceback if result.record.verdict == "error" else "")


def save_output(output: Output, target: Target, traceback: str = "") -> None:
    """Says on stderr what the workload raised, and where its own output went."""
    mask = mask_for(target)
    if traceback:
        notify(f"The workload raised:\n{traceback.rstrip()}")
    if log := output.save(mask):
        notify(f"The workload's output is in {log}")


def write_page(path: Path, html: str) -> None:
    write_atomically(path.resolve(), html.encode(errors="backslashreplace"))
    notify(f"Page: {path}")
