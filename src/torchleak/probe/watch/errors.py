"""Keeps the program's exceptions apart from the probe's."""

from __future__ import annotations

import signal
from types import TracebackType
from typing import Iterator

from torchleak.probe.origin import origin_of


def is_the_programs(error: BaseException) -> bool:
    """Its signal handler raised it, while the probe happened to be running."""
    handlers = {getattr(signal.getsignal(n), "__code__", None) for n in signal.valid_signals()}
    codes = (entry.tb_frame.f_code for entry in _entries(error.__traceback__))
    return any(code in handlers or origin_of(code.co_filename) == "user" for code in codes)


def remove_probe_frames(error: BaseException) -> None:
    """So that a traceback reads as it would have unwatched."""
    errors = [error]
    for each in errors:
        kept: list[TracebackType] = []
        for entry in _entries(each.__traceback__):
            if origin_of(entry.tb_frame.f_code.co_filename) != "probe":
                kept.append(entry)
        trace = None
        for entry in reversed(kept):
            trace = TracebackType(trace, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
        each.__traceback__ = trace
        causes = filter(None, (each.__cause__, each.__context__))
        errors += [cause for cause in causes if not any(cause is known for known in errors)]


def _entries(trace: TracebackType | None) -> Iterator[TracebackType]:
    while trace:
        yield trace
        trace = trace.tb_next
