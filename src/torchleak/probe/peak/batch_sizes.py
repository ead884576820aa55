"""Measures batches of any structure, and keeps those that are the largest in some way."""

from __future__ import annotations

from collections import Counter
from typing import Any, Mapping, NamedTuple

_DEEPEST = 6
_MOST_FIELDS = 4  # a longer list holds samples, and not the parts of one
_MOST_NUMBERS = 4096
_MOST_FEATURES = 64
_FIRST_FEW = 3
_MOST_KEPT = 6
_ELEMENTS = "elements"


class BatchSize:
    """`shapes` are sizes for certain. `values`, such as a length or a text, may become sizes."""

    def __init__(self, batch: object) -> None:
        self.shapes: Counter[str] = Counter()
        self.values: Counter[str] = Counter()
        self.has_arrays = False
        """Other than short vectors of integers."""
        self._add(batch, "", _DEEPEST)

    def _add(self, item: Any, path: str, depth: int) -> None:
        kind = type(item)
        if kind is int:
            self._add_value(item, path)
        elif isinstance(item, (str, bytes)):
            self._add_value(len(item), path)
        elif kind in (float, bool, type(None)) or not depth:
            return
        elif hasattr(kind, "shape") and hasattr(kind, "dtype"):
            self._add_array(item, path)
        elif isinstance(item, Mapping):
            for number, part in enumerate(item.values()):
                self._add(part, f"{path}.{number}", depth - 1)
        elif isinstance(item, (list, tuple)):
            self._add_sequence(item, path, depth)
        elif not callable(item):
            self._add(getattr(item, "__dict__", None), path, depth - 1)

    def _add_sequence(self, items: Any, path: str, depth: int) -> None:
        self._add_shape((len(items),), path)
        if len(items) > _MOST_FIELDS and type(items[0]) in (int, float):
            if type(items[0]) is int and len(items) <= _MOST_NUMBERS:
                self._add_value(max(n for n in items if type(n) is int), path)
            return
        for number, part in enumerate(items):
            self._add(part, f"{path}.{number if len(items) <= _MOST_FIELDS else '*'}", depth - 1)

    def _add_array(self, array: Any, path: str) -> None:
        if getattr(array, "is_nested", False):
            self._add_shape((array.numel(),), path)
            self.has_arrays = True
            return
        shape = tuple(map(int, array.shape))
        self._add_shape(shape, path)
        is_short = len(shape) <= 1 and sum(shape) <= _MOST_NUMBERS
        is_on_host = str(getattr(array, "device", "cpu")) == "cpu"
        if is_short and is_on_host and "int" in str(array.dtype):
            numbers = array.tolist() if shape else [array.tolist()]
            self._add_value(max(numbers, default=0), path, sum(numbers))
        else:
            self.has_arrays = True

    def _add_shape(self, shape: tuple[int, ...], path: str) -> None:
        elements = 1
        for dim, length in enumerate(shape):
            elements *= length
            self.shapes[f"{path}:{dim}"] = max(self.shapes[f"{path}:{dim}"], length)
        self.shapes[_ELEMENTS] += elements

    def _add_value(self, most: int, path: str, total: int | None = None) -> None:
        self.values[f"{path}:max"] = max(self.values[f"{path}:max"], most)
        self.values[f"{path}:sum"] += most if total is None else total


class Kept(NamedTuple):
    number: int
    batch: Any


class _Feature:
    def __init__(self, value: int, is_shape: bool) -> None:
        self.first, self.is_shape = value, is_shape
        self.best = (value, 0)
        self.kept: Kept | None = None
        self.differs_from: int | None = None
        """The number of the first batch in which it is not as in the first."""


class LargestBatches:
    def __init__(self) -> None:
        self.count = 0
        self._features: dict[str, _Feature] = {}
        self._has_arrays = False

    def add(self, batch: object) -> None:
        size = BatchSize(batch)
        self.count += 1
        self._has_arrays |= size.has_arrays
        kept = Kept(self.count, batch)
        for is_shape, figures in ((True, size.shapes), (False, size.values)):
            for name, value in figures.items():
                if name not in self._features and len(self._features) < _MOST_FEATURES:
                    self._features[name] = _Feature(value, is_shape)
                if feature := self._features.get(name):
                    if value != feature.first and feature.differs_from is None:
                        feature.differs_from = self.count
                    if (value, size.shapes[_ELEMENTS]) > feature.best or not feature.kept:
                        feature.best, feature.kept = (value, size.shapes[_ELEMENTS]), kept

    @property
    def shapes_vary(self) -> bool:
        return any(feature.is_shape for feature in self._varied().values())

    @property
    def can_explain_steps(self) -> bool:
        """Whether steps that differ in size may do so because of these batches."""
        return self.shapes_vary or (bool(self._varied()) and not self._has_arrays)

    def times_as_large_as(self, other: LargestBatches) -> float:
        """In elements. A longer input counts twice over, as it does in attention."""
        ratios = {
            name: feature.best[0] / other._features[name].best[0]
            for name, feature in self._features.items()
            if feature.is_shape and name in other._features and other._features[name].best[0]
        }
        lengths = (ratio for name, ratio in ratios.items() if not name.endswith((":0", _ELEMENTS)))
        return ratios.get(_ELEMENTS, 0.0) * max([1.0, *lengths])

    def largest(self, *, steps_vary: bool) -> list[Kept]:
        """The likeliest to need the most comes last.

        Values that vary from the start, while the steps do not, are labels or names.
        """
        ranked = sorted(self._varied().items(), key=lambda f: (f[0] == _ELEMENTS, f[1].is_shape))
        found: dict[int, Kept] = {}
        for _, feature in ranked:
            is_late = (feature.differs_from or 0) > _FIRST_FEW
            may_matter = is_late or (steps_vary and not self.shapes_vary)
            if feature.kept and (feature.is_shape or may_matter):
                found.pop(feature.kept.number, None)
                found[feature.kept.number] = feature.kept
        return list(found.values())[-_MOST_KEPT:]

    def _varied(self) -> dict[str, _Feature]:
        """A last batch that is merely short does not count."""
        return {
            name: feature
            for name, feature in self._features.items()
            if feature.differs_from
            and (feature.differs_from < self.count or feature.best[0] > feature.first)
        }
