"""Finds the few huge entries of a large collection, which a sample would miss.

Entries are tested a chunk at a time, by loops in C: many times quicker than the walk.
"""

from __future__ import annotations

import contextlib
import gc
import resource
import sys
from itertools import compress, islice, repeat
from operator import eq
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any, Callable, Container, Iterator

from torchleak.probe.explain.graph import LEAF_TYPES
from torchleak.probe.explain.samples import collection_type
from torchleak.probe.objects import is_tensor
from torchleak.support.units import MIB

NEVER_DATA = LEAF_TYPES | {id(kind) for kind in (type, FunctionType, BuiltinFunctionType)}
_LEAST_BYTES, _LEAST_REFERENCES, _BYTES_PER_ELEMENT = 4 * MIB, 65_536, 4
_CHUNK, _DEPTH, _MOST_FOUND = 1024, 4, 32
_SHARE_OF_THE_TIME = 0.2
_OWN_THREAD = getattr(resource, "RUSAGE_THREAD", resource.RUSAGE_SELF)


class OutsizedSearch:
    def __init__(self, spent: Callable[[], float], most_bytes: int) -> None:
        """Touching an object copies its page if a fork shares it. `most_bytes` bounds that."""
        self._spent = spent
        self._walked: Container[int] = ()
        self._pages_left = most_bytes // resource.getpagesize()
        self._found: set[int] = set()
        self.time_taken = 0.0
        """As a share of the look's."""
        self.is_whole = True

    def find(self, collection: Any, walked: Container[int]) -> list[Any]:
        """`walked` has the ids of the objects that count elsewhere."""
        self._walked, kind = walked, collection_type(collection)
        entries = iter(dict.values(collection)) if kind is dict else kind.__iter__(collection)
        found: list[Any] = []
        while self.time_taken < _SHARE_OF_THE_TIME and self._pages_left > 0:
            began, faults = self._spent(), _page_faults()
            try:
                chunk = list(islice(entries, _CHUNK))
            except RuntimeError:  # another thread has just changed it
                break
            if not chunk:
                return found
            found += islice(self._among(chunk, began), _MOST_FOUND - len(found))
            self.time_taken = min(_SHARE_OF_THE_TIME, self.time_taken + self._spent() - began)
            self._pages_left -= _page_faults() - faults
            if len(found) == _MOST_FOUND:
                break
        self.is_whole = False
        return found

    def _among(self, entries: list[Any], began: float) -> Iterator[Any]:
        is_in_time = self.time_taken + self._spent() - began < _SHARE_OF_THE_TIME
        if not (is_in_time and (large := self._large_within(entries))):
            return
        if half := len(entries) // 2:
            yield from self._among(entries[:half], began)
            yield from self._among(entries[half:], began)
        else:
            self._found.update(map(id, large))  # other entries may refer to the same
            yield entries[0]

    def _large_within(self, level: list[Any]) -> list[Any]:
        """Objects near these that are large, or that together have very many references."""
        for depth in range(_DEPTH):
            below: list[Any] = []
            for group in _by_type(level):
                sizes = _data_sizes(group)
                if sizes is not None:
                    if max(sizes) >= _LEAST_BYTES:
                        large = [*compress(group, map(_LEAST_BYTES.__le__, sizes))]
                        if new := self._new(large):
                            return new
                elif _may_lead_to_data(group[0]) and (group := self._new(group)):
                    kind = collection_type(group[0])
                    if kind and sum(map(kind.__len__, group)) >= _LEAST_REFERENCES:
                        return group
                    below += gc.get_referents(*group) if depth + 1 < _DEPTH else ()
            level = below
        return []

    def _new(self, objects: list[Any]) -> list[Any]:
        """Each once, since every entry may refer to the same one."""
        walked, found, by_id = self._walked, self._found, dict(zip(map(id, objects), objects))
        return [each for key, each in by_id.items() if key not in walked and key not in found]


def _by_type(objects: list[Any]) -> Iterator[list[Any]]:
    kinds = list(map(id, map(type, objects)))  # a type's own hash may be the program's code
    for kind in set(kinds):
        yield list(compress(objects, map(eq, kinds, repeat(kind))))


def _data_sizes(alike: list[Any]) -> list[int] | None:
    """Rough bytes, of objects of one type. None for a type that has no data of its own."""
    kind, numpy = type(alike[0]), sys.modules.get("numpy")
    if kind is bytes or kind is str or kind is bytearray:
        return list(map(len, alike))
    if numpy and issubclass(kind, numpy.ndarray):
        return list(map(numpy.ndarray.nbytes.__get__, alike))
    if is_tensor(alike[0]):
        with contextlib.suppress(Exception):
            return [_BYTES_PER_ELEMENT * n for n in map(sys.modules["torch"].Tensor.numel, alike)]
    return None


def _may_lead_to_data(item: object) -> bool:
    return id(type(item)) not in NEVER_DATA and not issubclass(type(item), (type, ModuleType))


def _page_faults() -> int:
    return resource.getrusage(_OWN_THREAD).ru_minflt
