"""Whether steps differ in size, and whether the largest of them can have been seen."""

from __future__ import annotations

import contextlib
import gc
import io
import math
import os
import sys
from types import FrameType, GeneratorType
from typing import Any, Iterable, Iterator, Sequence

from torchleak.probe.internals import variables_of
from torchleak.probe.origin import origin_of
from torchleak.probe.peak.batch_sizes import BatchSize
from torchleak.probe.peak.size_schedules import has_size_schedule
from torchleak.protocol.peak import Variation
from torchleak.trace.steps import LoopProgress

_LONGEST_PERIOD = 128
_ROUNDS_THAT_SHOW_A_PERIOD = 3
_STEPS_THAT_CLEAR_A_HINT = 6
_TOLERANCE = 0.01
_FEWEST_ITEMS, _FEWEST_SEEN, _MOST_LOOKED_AT = 16, 3, 100_000
_MOST_BYTES_READ, _MUCH_LONGER = 16 << 20, 2
_ITERATORS: tuple[Any, Any] = (type(iter([])), type(iter(())))


class SizeSeries:
    """One figure of each step. A figure that repeats in a fixed rhythm counts as constant."""

    def __init__(self, skipped: int, *, heeds_skipped: bool = False) -> None:
        """The first `skipped` steps also set things up.

        With `heeds_skipped`, one that differs from the rest asks for a few steps more.
        """
        self._skipped, self._heeds_skipped = skipped, heeds_skipped
        self._last_skipped: int | None = None
        self._first: list[int] = []
        self._count = 0
        self._periods = list(range(1, _LONGEST_PERIOD + 1))
        self._highest: list[int] = []
        """In each pass."""
        self._pass: int | None = None
        self._smaller: int | None = None

    def add(self, size: int, pass_number: int) -> None:
        if self._skipped:
            self._skipped -= 1
            self._last_skipped = size if self._heeds_skipped else None
            return
        is_new_pass, self._pass = pass_number != self._pass, pass_number
        if is_new_pass:
            self._highest = [*self._highest[-2:], 0]
        self._highest[-1] = max(self._highest[-1], size)
        # A pass may end on a short batch, so a smaller step counts only once another follows it.
        if self._smaller is not None and not is_new_pass:
            self._compare(self._smaller)
        self._smaller = size if self._first and size < self._first[0] else None
        if self._smaller is None:
            self._compare(size)

    @property
    def variation(self) -> Variation:
        period = self._periods[0] if self._periods else math.inf
        is_early = self._last_skipped is not None and 0 < self._count < _STEPS_THAT_CLEAR_A_HINT
        has_hint = is_early and not _is_alike(self._last_skipped or 0, self._first[0])
        if period == 1 and not has_hint and self._smaller is None:
            return "constant"
        if period > 1 and self._count >= _ROUNDS_THAT_SHOW_A_PERIOD * period:
            return "constant"
        *whole, current = self._highest
        if not whole or current > whole[-1] * (1 + _TOLERANCE):
            return "varied"
        if len(whole) == 1:
            return "one_pass"
        return "passes_agree" if _is_alike(*whole) else "varied"

    def _compare(self, size: int) -> None:
        count, first = self._count, self._first
        self._periods = [p for p in self._periods if count < p or _is_alike(first[count % p], size)]
        self._count += 1
        if count < _LONGEST_PERIOD:
            first.append(size)


def _is_alike(one: int, other: int) -> bool:
    return math.isclose(one, other, rel_tol=_TOLERANCE)


def size_is_scheduled(running: Iterable[LoopProgress]) -> bool:
    """By the counter of a running loop, or of one in a generator of the user's."""
    places = {(each.loop.file, each.loop.line) for each in running if each.loop}
    for item in gc.get_objects():
        frame = item.gi_frame if type(item) is GeneratorType else None
        if frame and origin_of(frame.f_code.co_filename) == "user":
            places.add((frame.f_code.co_filename, frame.f_lineno))
    return any(has_size_schedule(*place) for place in places)


def longer_line_is_ahead(steps: int) -> bool:
    """Whether a text file that the program has open begins with lines of one length only."""
    for item in gc.get_objects():
        with contextlib.suppress(OSError, ValueError, AttributeError):
            is_read = type(item) is io.TextIOWrapper and item.mode in ("r", "rt")
            if is_read and not item.closed and type(item.name) is str and os.path.isfile(item.name):
                with open(item.name, "rb") as file:
                    lengths = list(map(len, file.readlines(_MOST_BYTES_READ)))
                seen = set(lengths[:steps])
                if len(seen) == 1 and max(lengths) >= _MUCH_LONGER * seen.pop():
                    return True
    return False


def larger_item_is_ahead(shares_done: Iterable[float]) -> bool:
    """Whether a loop is on its way through a list whose items were alike so far, but are not all.

    `shares_done` are those of the running loops. They tell which lists a loop may be indexing.
    """
    return any(_grows_after(items, seen) for items, seen in _lists_in_progress(list(shares_done)))


def _lists_in_progress(shares: list[float]) -> Iterator[tuple[Sequence[Any], int]]:
    for item in gc.get_objects():
        if type(item) is _ITERATORS[0] or type(item) is _ITERATORS[1]:
            state: Any = item.__reduce__()
            _, (items,), *index = state
            if index:
                yield items, index[0] - 1
    frame: FrameType | None = sys._getframe()
    while frame:
        if origin_of(frame.f_code.co_filename) == "user":
            for value in (*variables_of(frame).values(), *frame.f_globals.values()):
                for share in shares if type(value) is list or type(value) is tuple else ():
                    if math.isclose(seen := share * len(value), round(seen)):
                        yield value, round(seen)
        frame = frame.f_back


def _grows_after(items: Sequence[Any], seen: int) -> bool:
    if len(items) < _FEWEST_ITEMS or not _FEWEST_SEEN <= seen < len(items):
        return False

    def figures(item: object) -> dict[str, int]:
        size = BatchSize(item)
        return dict(size.shapes if size.has_arrays else size.shapes + size.values)

    try:
        alike = figures(items[0])
        for each in map(figures, items[1 : min(seen, _MOST_LOOKED_AT)]):
            alike = {name: value for name, value in alike.items() if each.get(name) == value}
        ahead = map(figures, items[seen : seen + _MOST_LOOKED_AT] if alike else ())
        return any(each.get(name, 0) > value for each in ahead for name, value in alike.items())
    except Exception:  # an item of the program's that cannot be looked into
        return False
