"""The one function of ours that stands between a caller and the function that it calls.

`warnings` and `logging` pass over frames from a file with both of those words in its name, so a
warning names the line that it would name in a plain run.
"""

from __future__ import annotations

import functools
from typing import Any, Callable

from torchleak.probe.program import compiler, events

End = Callable[[bool], object]
"""Called after the call, with whether it returned."""


def wrap(original: Callable[..., Any], begin: Callable[..., End | None]) -> Callable[..., Any]:
    """`begin` gets the first argument. If it gives an End, no loop is followed until then."""

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if compiler.is_tracing():
            return original(*args, **kwargs)
        end = is_paused = None
        has_returned = False
        try:
            end = begin(args[0] if args else None)
            is_paused = end and events.pause()
            result = original(*args, **kwargs)
            has_returned = True
            return result
        except BaseException as error:
            error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
            raise  # from Python 3.11, without this frame
        finally:
            try:
                if end:
                    end(has_returned)
            finally:
                if is_paused:
                    events.resume()

    return functools.wraps(original)(wrapper)
