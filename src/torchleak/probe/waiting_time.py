"""How long the program has had to wait: for a core on a busy machine, and for the probe."""

from __future__ import annotations

import contextlib
import os
import threading
import time
from typing import Iterator

from torchleak.probe.libc import IS_DARWIN
from torchleak.probe.processes import descendants, has_children

_SECONDS_BETWEEN_LOOKS = 0.05
# However busy the machine is, the program's own time moves on.
_MOST_WAITING = 0.9


class WaitingTime:
    """Linux tells how long each thread has spent on a run queue. Other systems do not."""

    def __init__(self) -> None:
        self._seconds = self._for_the_probe = self._looked_at = 0.0
        self._figures: dict[int, tuple[float, float]] = {}

    def microseconds(self) -> int:
        if time.monotonic() - self._looked_at >= _SECONDS_BETWEEN_LOOKS:
            self._seconds += self._waited_since_last_look()
        return round(self._seconds * 1e6)

    @contextlib.contextmanager
    def for_the_probe(self) -> Iterator[None]:
        began = time.monotonic()
        yield
        self._for_the_probe += time.monotonic() - began

    def _waited_since_last_look(self) -> float:
        """This thread's wait, and that of the slowest thread or child, for which it waits too."""
        before, self._figures = self._figures, dict(_running_and_queued())
        began, self._looked_at = self._looked_at, time.monotonic()
        since = {
            task: (ran - before[task][0], queued - before[task][1])
            for task, (ran, queued) in self._figures.items()
            if task in before
        }
        ran, waited = since.pop(threading.get_native_id(), (0.0, 0.0))
        waited += self._for_the_probe + max((queued for _, queued in since.values()), default=0.0)
        self._for_the_probe, passed = 0.0, self._looked_at - began
        return max(0.0, min(waited, passed - ran, _MOST_WAITING * passed))


def _running_and_queued() -> Iterator[tuple[int, tuple[float, float]]]:
    """In seconds, for each thread and each child."""
    tasks: list[int] = []
    with contextlib.suppress(OSError):
        tasks += () if IS_DARWIN else map(int, os.listdir("/proc/self/task"))
        tasks += descendants(os.getpid()) if tasks and has_children() else ()
    for task in tasks:
        with contextlib.suppress(OSError), open(
            f"/proc/{task}/task/{task}/schedstat", "rb", 0
        ) as f:
            ran, queued, _ = map(int, f.read(128).split())
            yield task, (ran / 1e9, queued / 1e9)
