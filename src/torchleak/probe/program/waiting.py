"""Whether a program that has come to `while True: sleep(...)` has any work left."""

from __future__ import annotations

import resource
import signal
import sys
import time
from types import FrameType

from torchleak.probe.processes import has_children
from torchleak.probe.program.steps import Steps

_SECONDS = 1.5
_MOST_WAKINGS = 3
_TIMERS = (signal.ITIMER_REAL, signal.ITIMER_VIRTUAL, signal.ITIMER_PROF)


def waits_for_nothing(frame: FrameType, steps: Steps) -> bool:
    """It sleeps as the loop would, to see whether a native thread or a signal does anything."""
    if frame.f_globals.get("sleep", time.sleep) is not time.sleep or _has_company():
        return False
    work, wakings = steps.work, _wakings()
    time.sleep(_SECONDS)
    return steps.work == work and _wakings() - wakings <= _MOST_WAKINGS and not _has_company()


def _has_company() -> bool:
    has_timer = any(signal.getitimer(timer)[0] for timer in _TIMERS)
    return has_timer or len(sys._current_frames()) > 1 or has_children()


def _wakings() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw
