"""The few ranks that stand for all of a distributed job.

The first and the last rank run: uneven shards go to the first, and a pipeline's logits to the last.
The others sleep, unless the program singles them out, or a rank that runs addresses them by number.
All that a rank sends stays in a file, so one that wakes late can catch up.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import sys
import time
from collections import Counter
from typing import Container

_SECONDS_ASLEEP, _SECONDS_BETWEEN_LOOKS = 0.2, 0.002
# A rank that has not turned up by then was never started, as when one is run by hand.
_SECONDS_TO_TURN_UP = 20.0
_LENGTH_BYTES = 8


class Ranks:
    """A folder that they share. In it `plays-R` is a link to the pid of rank R."""

    def __init__(self, folder: str, count: int, rank: int) -> None:
        self.folder, self.count, self.rank = folder, count, rank
        self._read: Counter[str] = Counter()
        self._absent: set[int] = set()

    @classmethod
    def take_seat(cls, job_folder: str, count: int, seat: int) -> Ranks:
        """A job may start its ranks more than once. Each time has its own folder."""
        for launch in itertools.count():
            folder = os.path.join(job_folder, f"ranks-{count}-{launch}")
            with contextlib.suppress(FileExistsError):
                os.makedirs(os.path.join(folder, f"seat-{seat}"))
                break
        return cls(folder, count, seat)

    def play(self, rank: int) -> bool:
        """False if another process does."""
        try:
            os.symlink(str(os.getpid()), os.path.join(self.folder, f"plays-{rank}"))
        except FileExistsError:
            return False
        self.rank = rank
        return True

    def sleep_until_needed(self, could_play: Container[int]) -> None:
        """The process ends here if the others finish without it."""
        began = time.monotonic()
        while True:
            players = self._listed("plays")
            # Asked first, since a rank may wake another just before it ends.
            have_ended = players and not any(map(self._is_alive, players))
            if any(rank in could_play and self.play(rank) for rank in self._listed("needs")):
                return
            if have_ended:
                os._exit(0)
            if not players and _is_too_late(began) and self.play(self.rank):
                return
            time.sleep(_SECONDS_ASLEEP)

    def wake(self, rank: int) -> None:
        os.makedirs(os.path.join(self.folder, f"needs-{rank}"), exist_ok=True)

    def send(self, topic: str, content: bytes) -> None:
        with open(os.path.join(self.folder, f"from-{self.rank}-{topic}"), "ab") as log:
            log.write(len(content).to_bytes(_LENGTH_BYTES, "little") + content)

    def receive(self, sender: int, topic: str) -> bytes | None:
        """The next on that topic. None if no process plays the sender, or it has ended."""
        path, began = os.path.join(self.folder, f"from-{sender}-{topic}"), time.monotonic()
        if not self._read[path]:
            self.wake(sender)
        while True:
            if sender in self._listed("plays"):
                may_come = self._is_alive(sender)
            else:
                may_come = sender not in self._absent and not _is_too_late(began)
            if (content := self._next_in(path)) is not None:
                return content
            if not may_come:
                self._absent.add(sender)
                return None
            time.sleep(
                max(_SECONDS_BETWEEN_LOOKS, min(_SECONDS_ASLEEP, (time.monotonic() - began) / 10))
            )

    def _next_in(self, path: str) -> bytes | None:
        with contextlib.suppress(FileNotFoundError), open(path, "rb") as log:
            log.seek(self._read[path])
            header = log.read(_LENGTH_BYTES)
            content = log.read(length := int.from_bytes(header, "little"))
            if len(header) + len(content) == _LENGTH_BYTES + length:
                self._read[path] = log.tell()
                return content
        return None

    def _listed(self, kind: str) -> list[int]:
        names = (name.partition("-") for name in os.listdir(self.folder))
        return sorted(int(rank) for found, _, rank in names if found == kind)

    def _is_alive(self, rank: int) -> bool:
        try:
            os.kill(int(os.readlink(os.path.join(self.folder, f"plays-{rank}"))), 0)
        except OSError:
            return False
        return True


def _is_too_late(began: float) -> bool:
    """Under `mp.spawn` a rank is known only once it joins the group, which may be long delayed."""
    processes = sys.modules.get("multiprocessing")
    is_spawned = processes is not None and processes.parent_process() is not None
    return time.monotonic() - began > _SECONDS_TO_TURN_UP * (6 if is_spawned else 1)
