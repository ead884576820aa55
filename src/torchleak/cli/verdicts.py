"""What `check`, `explain` and `bisect` do with a result besides printing it."""

import argparse
import dataclasses
from collections.abc import Mapping
from typing import Any

import msgspec

from torchleak.cli.console import mask_streams, notify, print_json
from torchleak.measuring.archive import LenientArchive
from torchleak.measuring.reading import Result
from torchleak.measuring.request import Request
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


def point_to_peak(result: Result) -> Result:
    """For a program that ran out of memory with no growth."""
    record = result.record
    if result.ran_out_of not in ("host", "device") or record.verdict == "leak":
        return result
    note = "`torchleak peak`, on the same program and device, shows what filled the memory."
    record = msgspec.structs.replace(record, notes=[*record.notes, note])
    return dataclasses.replace(result, record=record)


def show_workload_output(result: Result, target: Target) -> None:
    """On stderr: the traceback of a failure, and where the workload's own output went."""
    mask = mask_for(target)
    if result.traceback and result.record.verdict == "error":
        notify(f"The workload raised:\n{result.traceback.rstrip()}")
    if log := result.output.save(mask):
        notify(f"The workload's output is in {log}")
