"""How much an iterator has left, asked only of Python's own iterators inside it."""

from __future__ import annotations

import gc
import itertools
from types import FrameType, GeneratorType, WrapperDescriptorType
from typing import Any, Iterable

from torchleak.probe.origin import origin_of

_LISTS: list[Any] = [[], (), {}, {}.values(), {}.items()]
_OTHERS: list[Any] = [range(0), set(), "", "é", b"", itertools.repeat(0, 0), reversed([])]
_OVER_A_LIST = {type(iter(each)) for each in _LISTS}
_COUNTED = {type(iter(each)) for each in (*_LISTS, *_OTHERS)}
_WRAPPERS = {enumerate, zip, map, tuple}  # zip and map keep their sources in a tuple
_DEEPEST = 8


class _Indexed:
    def __getitem__(self, index: int) -> None:
        raise IndexError


_BY_INDEX = type(iter(_Indexed()))


def left_in_a_list(iterator: Any) -> int | None:
    """None unless it runs directly over a list, a tuple or a dictionary."""
    return int(iterator.__length_hint__()) if _is_one_of(iterator, _OVER_A_LIST) else None


def items_left(iterator: Any, depth: int = 0) -> int | None:
    """Not always steps: a DataLoader's are its samples."""
    kind = type(iterator)
    if _is_one_of(iterator, _COUNTED) or (kind is _BY_INDEX and _has_native_length(iterator)):
        try:
            return int(iterator.__length_hint__())
        except TypeError:  # `repeat` without an end
            return None
    if depth >= _DEEPEST:
        return None
    if _is_one_of(iterator, _WRAPPERS) and (depth or kind is not tuple):
        # The last tuple is the one that enumerate and zip hand out.
        parts = gc.get_referents(iterator)
        return min(_counts(parts[:1] if kind in (enumerate, zip) else parts, depth), default=None)
    if kind is GeneratorType and origin_of(iterator.gi_code.co_filename) == "library":
        parts = gc.get_referents(iterator)  # a progress bar's, or a sampler's
        parts += gc.get_referents(*(part for part in parts if type(part) is FrameType))
    elif any(
        base.__name__ == "_BaseDataLoaderIter" for base in type.__getattribute__(kind, "__mro__")
    ):
        parts = list(object.__getattribute__(iterator, "__dict__").values())
    else:
        return None
    return max(_counts((part for part in parts if type(part) is not tuple), depth), default=None)


def _counts(parts: Iterable[object], depth: int) -> list[int]:
    return [count for part in parts if (count := items_left(part, depth + 1)) is not None]


def _is_one_of(item: object, kinds: Iterable[type]) -> bool:
    """By identity: comparing or hashing a class can run its metaclass's code."""
    return any(type(item) is kind for kind in kinds)


def _has_native_length(iterator: object) -> bool:
    """As a NumPy array has."""
    kinds = [type(sequence) for sequence in gc.get_referents(iterator)]
    lengths = (vars(kind).get("__len__") for kind in kinds)
    return any(type(length) is WrapperDescriptorType for length in lengths)
