"""When to have a watched process looked at, and what the looks have shown."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from torchleak.answer.fields import deadline_of
from torchleak.measuring import looks
from torchleak.measuring.holders import holders_seen
from torchleak.protocol.findings import LiveHolder
from torchleak.protocol.looks import Look
from torchleak.trace.model import Trace
from torchleak.verdict.model import Verdict

# A first warning waits for two looks, so that it comes with the holder that grows.
_LONGEST_WAIT, _SHARE_OF_THE_TIME_LEFT = 20.0, 0.25
_LEAST_SECONDS_APART, _STEPS_APART = 1.0, 3
# Later looks come ever less often, and again as the end nears, in this share of the job's time.
_SHARE_FOR_LOOKS, _PAUSE_PER_AGE = 0.03, 3
_MOST_KEPT = 128


@dataclass(frozen=True)
class Seen:
    look: Look
    holders: list[LiveHolder]
    seconds_apart: float | None
    """From the first look, against which their growth is measured."""


@dataclass
class _Warned:
    wait_until: float
    is_asked: bool = False
    end: float = math.inf
    """When its memory is expected to run out."""
    step_seconds: float = 0.0
    is_growing: bool = True


class Looks:
    def __init__(self) -> None:
        self._warned: dict[int, _Warned] = {}
        self._first: dict[int, Look] = {}
        self._most_objects = 0
        self.seen: dict[int, Seen] = {}

    def follow(self, folder: Path, trace: Trace, verdict: Verdict, now: float) -> None:
        for warned in self._warned.values():
            warned.is_growing = False
        faulty = [own for own in verdict.processes if own.faults]
        self._most_objects = looks.objects_that_fit(trace.room, len(faulty) or 1)
        for own in faulty:
            if own.process and own.series and looks.answers(folder, own.process.pid):
                deadline, times = deadline_of(trace, verdict, own), own.series.times
                left = deadline.seconds if deadline else math.inf
                wait = min(_LONGEST_WAIT, _SHARE_OF_THE_TIME_LEFT * left)
                warned = self._warned.setdefault(own.process.pid, _Warned(now + wait))
                warned.is_growing, warned.end = True, now + left
                warned.step_seconds = (times[-1] - times[0]) / max(1, own.series.steps)

    def ask_what_is_due(self, folder: Path, now: float) -> None:
        for pid, warned in self._warned.items():
            is_wanted = warned.is_growing and not warned.is_asked and self._most_objects
            if is_wanted and now >= self._due(pid, warned):
                warned.is_asked = True
                looks.ask(folder, pid, "watch", self._most_objects)

    def take_answers(self, folder: Path) -> bool:
        """Whether there were any."""
        found = looks.take_answers(folder, "watch") + looks.take_answers(folder, "failure")
        for look in sorted(found, key=lambda look: look.time):
            if (warned := self._warned.get(look.pid)) and not look.failed:
                warned.is_asked = False
                self._first.setdefault(look.pid, look)
            last = self.seen[look.pid].look if look.pid in self.seen else look
            if last.failed and not look.failed and look.steps == last.steps:
                continue  # the program may have tidied up since, on its way out
            first = self._first.get(look.pid)
            earlier = None if first is look else first
            apart = look.time - earlier.time if earlier else None
            self.seen.pop(look.pid, None)
            self.seen[look.pid] = Seen(look, holders_seen(look, earlier), apart)
        for table in (self.seen, self._first, self._warned):
            for pid in list(table)[:-_MOST_KEPT]:
                del table[pid]
        return bool(found)

    def are_awaited(self, now: float) -> bool:
        return bool(self._most_objects) and any(
            warned.is_growing
            and now < warned.wait_until
            and not (pid in self.seen and self.seen[pid].seconds_apart)
            for pid, warned in self._warned.items()
        )

    def fields(self, verdict: Verdict) -> dict[str, Any]:
        """Of the process that ran out; else of the one that the verdict is about, or the last."""
        judged = verdict.process and verdict.process.pid
        ranked = sorted(
            self.seen.values(), key=lambda s: (bool(s.look.failed), s.look.pid == judged)
        )
        if not ranked:
            return {"holders": [], "look": None, "out_of_memory": None}
        seen, look = ranked[-1], ranked[-1].look
        about = {"pid": look.pid, "rank": look.process.rank, "seconds": round(look.seconds, 2)}
        about |= {"is_whole": look.is_whole, "seconds_since_first": seen.seconds_apart}
        fields = {"holders": seen.holders, "look": about, "out_of_memory": look.failed}
        return dict(msgspec.json.decode(msgspec.json.encode(fields)))

    def _due(self, pid: int, warned: _Warned) -> float:
        if pid not in self._first or pid not in self.seen:
            return 0.0
        look, age = self.seen[pid].look, self.seen[pid].seconds_apart
        if age is None:
            pause = max(_LEAST_SECONDS_APART, _STEPS_APART * warned.step_seconds)
        else:
            near_the_end = (warned.end - look.time) * (1 - _SHARE_OF_THE_TIME_LEFT)
            pause = max(look.seconds / _SHARE_FOR_LOOKS, min(_PAUSE_PER_AGE * age, near_the_end))
        return look.time + look.seconds + pause
