"""A trace as a file: one JSON object, with its secrets masked."""

import json
from itertools import pairwise
from pathlib import Path
from typing import Literal

import msgspec

from torchleak.support.errors import UsageError
from torchleak.support.masking import Mask
from torchleak.support.units import MIB, format_bytes
from torchleak.trace.model import Trace

_MOST_BYTES = 256 * MIB


class SavedTrace(msgspec.Struct):
    torchleak_trace: Literal[1]
    """The format's version."""
    trace: Trace
    undone: list[str] = []


def encode_trace(trace: Trace, undone: list[str], mask: Mask) -> bytes:
    saved = msgspec.to_builtins(SavedTrace(1, trace, undone))
    # They serve only to reuse a verdict, and would name every file that the program read.
    saved["trace"]["header"] |= {"conditions": "", "modules": []}
    for process in saved["trace"]["processes"]:  # their loops name files
        process |= json.loads(mask.homes(json.dumps(process)))
    return json.dumps(mask.data(saved), separators=(",", ":")).encode()


def is_trace(path: Path) -> bool:
    with path.open("rb") as file:
        return b'"torchleak_trace"' in file.read(64)


def read_trace(path: Path) -> SavedTrace:
    if path.stat().st_size > _MOST_BYTES:
        raise not_a_trace(path, f"it is larger than {format_bytes(_MOST_BYTES)}")
    try:
        saved = msgspec.convert(json.loads(path.read_bytes()), SavedTrace)
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise not_a_trace(path, str(error)[:200]) from None
    for series in (series for process in saved.trace.processes for series in process.series):
        lengths = {len(series.times), *map(len, series.samples.values())}
        if len(lengths) > 1 or any(a >= b for a, b in pairwise(series.samples.get("step", ()))):
            raise not_a_trace(path, "its readings do not line up")
    return saved


def not_a_trace(path: Path, why: str) -> UsageError:
    return UsageError(
        f"{path} is no trace that this version of torchleak can read ({why}); save one with "
        "`torchleak check --save-trace FILE`"
    )
