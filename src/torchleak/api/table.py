"""Readings that are kept in the very heap that they measure."""

import time
from array import array
from collections.abc import Mapping
from itertools import compress

from torchleak.trace.model import Series
from torchleak.trace.steps import StepKind


class Table:
    """Allocated once, or the meter itself would leak."""

    def __init__(self, rows: int) -> None:
        self._rows, self._count = rows, 0
        self._columns: dict[str, array[int]] = {}
        self._numbers: dict[StepKind, int] = {}
        self._kinds, self._times = bytearray(rows), array("d", [0]) * rows

    @property
    def is_full(self) -> bool:
        return self._count == self._rows

    def add(self, step_kind: StepKind, reading: Mapping[str, int]) -> None:
        for name, value in reading.items():
            if name not in self._columns:  # a GPU may come into use late
                self._columns[name] = array("q", [0]) * self._rows
            self._columns[name][self._count] = value
        self._kinds[self._count] = self._numbers.setdefault(step_kind, len(self._numbers))
        self._times[self._count] = time.monotonic()
        self._count += 1

    def series(self) -> list[Series]:
        """Copies, which must be gone by the next reading."""
        kinds, found = self._kinds[: self._count], []
        for step_kind, number in self._numbers.items():
            is_own = [each == number for each in kinds]
            samples = {name: [*compress(column, is_own)] for name, column in self._columns.items()}
            found.append(Series(step_kind, samples, [*compress(self._times, is_own)]))
        return found
