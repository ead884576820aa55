"""Keeps the probe from spoiling a CUDA graph that any thread is capturing.

To synchronise or to free memory ends a capture with an error, whichever thread does it. CUDA tells
a thread only of its own capture, so the calls that begin and end one are followed.
"""

from __future__ import annotations

import contextlib
import functools
import os
import threading
import weakref
from typing import Any, Iterator

from torchleak.probe.program import compiler

_ENDS = ("capture_end", "capture_end_pre", "reset")
_graphs: weakref.WeakSet[Any] = weakref.WeakSet()
_lock = threading.RLock()
_is_followed = False


def follow(torch: Any) -> None:
    """Call it as soon as torch is imported."""
    global _is_followed
    graph: Any = getattr(getattr(torch, "cuda", None), "CUDAGraph", None)
    if _is_followed or "capture_begin" not in getattr(graph, "__dict__", ()):
        return
    _is_followed = True
    os.register_at_fork(after_in_child=_forget)
    graph.capture_begin = _beginning(graph.capture_begin)
    for name in _ENDS:
        if name in vars(graph):
            setattr(graph, name, _ending(vars(graph)[name]))


def is_underway(cuda: Any) -> bool:
    """Only for a process that has memory on a GPU."""
    return bool(_graphs or getattr(cuda, "is_current_stream_capturing", bool)())


@contextlib.contextmanager
def held_off() -> Iterator[bool]:
    """Whether no thread is capturing. If so, none begins to until the block is left."""
    with _lock:
        yield not _graphs


def _beginning(begin: Any) -> Any:
    @functools.wraps(begin)
    def capture_begin(graph: Any, *args: Any, **kwargs: Any) -> Any:
        with _lock:
            _graphs.add(graph)
        try:
            return begin(graph, *args, **kwargs)
        except BaseException:
            _graphs.discard(graph)
            raise

    compiler.hide(capture_begin)
    return capture_begin


def _ending(end: Any) -> Any:
    @functools.wraps(end)
    def capture_end(graph: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return end(graph, *args, **kwargs)
        finally:
            _graphs.discard(graph)

    compiler.hide(capture_end)
    return capture_end


def _forget() -> None:
    global _lock
    _lock = threading.RLock()
    _graphs.clear()
