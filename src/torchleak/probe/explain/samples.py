"""Some entries of a large collection, taken without touching the rest."""

from __future__ import annotations

import random
from collections import deque
from itertools import islice
from typing import Any

_KINDS = {id(kind): kind for kind in (list, tuple, dict, set, frozenset, deque)}
_RUN = 32  # neighbours tend to lie in the same pages


def count_entries(item: object) -> int | None:
    """None for what is no built-in collection."""
    kind = collection_type(item)
    return int(kind.__len__(item)) if kind else None


def sample_of(item: Any, count: int) -> list[Any]:
    """In random order. Where entries cannot be had by position, they are the oldest and newest."""
    kind, chance = collection_type(item), random.Random(0)
    if kind is list or kind is tuple:
        starts = range(0, kind.__len__(item), _RUN)
        chosen = chance.sample(starts, min(len(starts), count // _RUN))
        found = [each for at in chosen for each in kind.__getitem__(item, slice(at, at + _RUN))]
    elif kind is dict:
        views = dict.keys(item), dict.values(item)
        found = [e for v in views for end in (iter, reversed) for e in _first(end(v), count // 4)]
    elif kind is deque:
        found = _first(deque.__iter__(item), count // 2)
        found += _first(deque.__reversed__(item), count // 2)
    else:
        found = _first(kind.__iter__(item), count)
    chance.shuffle(found)
    return found


def _first(entries: Any, count: int) -> list[Any]:
    try:
        return list(islice(entries, count))
    except RuntimeError:  # another thread has just changed it
        return []


def collection_type(item: object) -> Any:
    """The built-in one that it derives from, whose methods run none of the program's code."""
    for base in type.__dict__["__mro__"].__get__(type(item)):
        if id(base) in _KINDS:
            return base
    return None
