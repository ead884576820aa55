"""The two output streams: the answer on stdout, progress and warnings on stderr."""

import contextlib
import io
import json
import logging
import os
import sys
from collections.abc import Iterable, Mapping
from typing import Any, TextIO

from rich.console import Console
from rich.text import Text

from torchleak.report.lines import line
from torchleak.support.masking import Mask
from torchleak.support.progress import log

JSON_SCHEMA = 1


class _Console(Console):
    def on_broken_pipe(self) -> None:
        raise BrokenPipeError  # rich would exit 1, which callers read as "it leaks"


out = _Console(markup=False, emoji=False, highlight=False)
err = _Console(markup=False, emoji=False, highlight=False, stderr=True)
# Both streams end up in files, such as a CI job's log.
_mask = Mask()


def mask_streams(mask: Mask) -> None:
    global _mask
    _mask = mask


def open_streams() -> None:
    """A closed stream becomes the null device, or the next file opened would take its place."""
    mask_streams(Mask())
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            descriptor = os.open(os.devnull, os.O_RDWR)
            os.set_inheritable(descriptor, True)
            setattr(sys, name, os.fdopen(descriptor, mode))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def flush_or_discard(stream: TextIO) -> None:
    """What cannot be written is dropped, since Python would try again as it exits."""
    try:
        stream.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def show(lines: Iterable[Text]) -> None:
    for text in lines:
        masked = _mask.secrets(text.plain)
        out.print(text if masked == text.plain else Text(masked, text.style), soft_wrap=True)


def say(text: str = "", style: str = "") -> None:
    show([line(text, style)])


def notify(text: str) -> None:
    with contextlib.suppress(OSError):  # the answer is still wanted when nobody reads the progress
        err.print(line(_mask.secrets(text)), soft_wrap=True)


class _Notifier(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        notify(record.getMessage())


def show_progress_log() -> None:
    log.handlers, log.propagate = [_Notifier()], False


def print_json(fields: Mapping[str, Any], mask: Mask | None = None) -> None:
    masked = (mask or _mask).data(fields)
    json.dump({"schema": JSON_SCHEMA, **masked}, sys.stdout, allow_nan=False)
    sys.stdout.write("\n")
