"""A census of a job that goes on afterwards: bounded in objects and in time, and harmless."""

from __future__ import annotations

import sys
from collections import defaultdict
from typing import Any, Callable, Iterable, Iterator

from torchleak.probe.explain.graph import ObjectGraph
from torchleak.probe.explain.outsized import NEVER_DATA, OutsizedSearch
from torchleak.probe.explain.roots import Root, Roots
from torchleak.probe.explain.samples import count_entries, sample_of
from torchleak.probe.explain.saved import saved_tensors
from torchleak.probe.objects import references

# In the order of the walk, each with the share of its objects and time by which it must end. A
# framework's running functions may be all that leads to the user's model.
_ENDS_OF_ROUNDS = {"user": 0.5, "user's modules": 0.7, "library's functions": 0.9, "library": 1.0}
_WALKED_ANYWAY = 5000
_TIME_FOR_THE_WALK, _TIME_WITH_WEIGHING = 0.5, 0.85
# One collection gets this share of the objects that are left. A larger one is sampled.
_SHARE_OF_A_COLLECTION, _LEAST_SAMPLE = 1 / 16, 256
_EVERYONE = ("user", "library")
_OUTLIERS = 0.02
_MOST_REFERRERS = 16
_BYTES_COPIED_PER_OBJECT = 128
_RUNS_BACKWARD = ("_engine_run_backward", "backward", "grad")


class BoundedGraph(ObjectGraph):
    _ROUNDS = tuple(_ENDS_OF_ROUNDS)

    def __init__(
        self, found: Roots, most_objects: int, spent: Callable[[], float], *, is_still: bool
    ) -> None:
        """`spent` gives the share of its time that is used up. `is_still`: autograd is waiting."""
        self._most, self._spent, self._is_still = most_objects, spent, is_still
        self._first: dict[str, int] = {}
        self._samples: dict[int, tuple[int, float]] = {}
        self.referrers: defaultdict[int, set[int]] = defaultdict(set)
        """For an object, others than its parent that refer to it or to its data."""
        self.cut_short: set[str] = set()
        """Whose objects were not all weighed: the `user`'s, or a `library`'s."""
        self.search = OutsizedSearch(spent, most_objects * _BYTES_COPIED_PER_OBJECT)
        self._outsized: dict[int, list[Any]] = {}
        super().__init__(found)

    def outsized_entries(self) -> dict[int, list[int]]:
        """Without those whose bulk others refer to as well."""
        found: dict[int, list[int]] = {}
        for index, entries in self._outsized.items():
            own = (self.indices.get(id(entry), -1) for entry in entries)
            found[index] = [
                each
                for each in own
                if each in self.tree.children[index]
                and self.referrers.get(self.heaviest_within(each), set()) <= {index}
            ]
        return found

    def sampled(self) -> set[int]:
        """The objects whose weight is an estimate."""
        found = {-1}
        for index in self._samples:
            while index not in found:
                found.add(index)
                index = self.tree.parents[index]
        return found

    def _round_of(self, root: Root) -> str:
        if root.origin == "user":
            return "user's modules" if root.prefix else "user"
        return "library's functions" if root.frame else "library"

    def _may_go_on(self, name: str) -> bool:
        used = 1 - self._objects_left() / self._most
        if len(self.objects) - self._first.setdefault(name, len(self.objects)) > _WALKED_ANYWAY:
            used = max(used, (self._spent() - self.search.time_taken) / _TIME_FOR_THE_WALK)
        if not (may := used < _ENDS_OF_ROUNDS[name]):
            self.cut_short.update(("library",) if name == "library" else _EVERYONE)
        return may

    def _objects_left(self) -> int:
        return self._most - max(0, len(self.objects) - self._first_of_user)

    def _may_claim(self, nodes: int) -> bool:
        may = nodes < self._most // 2 and self._spent() < _TIME_WITH_WEIGHING
        self.cut_short.update(() if may else _EVERYONE)
        return may

    def _to_walk(self, index: int) -> tuple[int, Iterable[tuple[int, Any]]]:
        item = self.objects[index]
        count, found = (count_entries(item) or 0) * (2 if issubclass(type(item), dict) else 1), None
        if count <= _LEAST_SAMPLE or index in self.roots:
            count = len(found := references(item))
        if count > _LEAST_SAMPLE and index not in self.roots:
            allowed = max(_LEAST_SAMPLE, int(self._objects_left() * _SHARE_OF_A_COLLECTION))
            if count > allowed:
                return count, self._sample(index, item if found is None else found, allowed, count)
        found = references(item) if found is None else found
        return len(found), self._new_among(index, found, len(found)) if found else ()

    def _sample(self, index: int, entries: Any, size: int, whole: int) -> Iterator[tuple[int, Any]]:
        """The outsized entries come first, so that they do not stand for any others."""
        self._outsized[index] = outsized = self.search.find(entries, self.indices)
        yield from enumerate(outsized)
        yield from self._new_among(index, sample_of(entries, size), whole)

    def _new_among(self, index: int, found: list[Any], whole: int) -> Iterator[tuple[int, Any]]:
        half = len(found) // 2 if len(found) < whole else -1
        for position, item in enumerate(found):
            if position == half:
                # What the entries share has been met by now, so the later ones stand for the rest.
                self._samples[index] = len(self.objects), (whole - len(found)) / (len(found) - half)
            if id(type(item)) not in NEVER_DATA and id(item) in self.indices:
                self._met_again(index, self.indices[id(item)])
            else:
                yield position, item

    def _met_again(self, index: int, other: int) -> None:
        """Only where the user's code holds it: libraries refer to each other without end."""
        if self._first_of_user <= other < self._first.get("library", sys.maxsize):
            referrers = self.referrers[other]
            if len(referrers) < _MOST_REFERRERS or index in self.roots:
                referrers.add(index)

    def _sum_up(self, column: list[int], end: int, start: int) -> None:
        for index in sorted(self._samples, reverse=True):
            super()._sum_up(column, end, index + 1)
            end, (later, unseen) = index + 1, self._samples[index]
            weights = sorted(column[later : self.tree.children[index].stop])
            usual = weights[-1 - int(len(weights) * _OUTLIERS)] if weights else 0
            column[index] += int(unseen * sum(min(weight, usual) for weight in weights))
        super()._sum_up(column, end, start)

    def _saved_by(self, claims: Iterable[tuple[int, object]]) -> Iterator[tuple[int, Any]]:
        for owner, node in claims:
            if not self._may_claim(0) or not (self._is_still or _is_backward_absent()):
                self.cut_short.update(_EVERYONE)
                return
            yield from ((owner, tensor) for tensor in saved_tensors(node))


def _is_backward_absent() -> bool:
    """It frees saved tensors without the GIL, so they cannot be read beside it."""
    return not any(f.f_code.co_name in _RUNS_BACKWARD for f in sys._current_frames().values())
