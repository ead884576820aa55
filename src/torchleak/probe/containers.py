"""Finds containers that cannot grow for ever: those with a declared limit, and datasets' caches."""

from __future__ import annotations

import gc
import sys
from collections import deque
from types import FrameType, FunctionType, ModuleType
from typing import Any, Iterator, Literal

from torchleak.probe.internals import variables_of
from torchleak.probe.objects import LRU_CACHE, attribute, owned_objects, weigh
from torchleak.probe.origin import origin_of
from torchleak.probe.program.lengths import items_left
from torchleak.trace.model import Weighed

_MOST_CONTAINERS, _MOST_IN_A_STEP = 16, 1000


def limited_containers(inside: set[int]) -> Iterator[tuple[str, Weighed]]:
    """The heaviest, each under its address. The addresses of what they own are put `inside`."""
    loading = getattr(sys.modules.get("torch.utils.data.dataloader"), "_BaseDataLoaderIter", ())
    weighed: dict[str, Weighed] = {}

    def add(item: Any, cause: Literal["limited", "dataset"], name: str, *fill: int) -> None:
        length, limit = fill
        if 0 < length <= limit:
            amounts, error = weigh(owned := owned_objects(item))
            inside.update(map(id, owned))
            weighed[f"{id(item):x}"] = Weighed(cause, amounts, error, name, length, limit)

    kinds = (deque, LRU_CACHE, loading)
    for item in [item for item in gc.get_objects() if issubclass(type(item), kinds)]:
        if type(item) is deque:
            add(item, "limited", "a deque", len(item), item.maxlen or 0)
        elif type(item) is LRU_CACHE:
            _, _, limit, length = item.cache_info()
            name = f"the cache of {attribute(item, '__name__') or 'a function'}()"
            add(item, "limited", name, length, limit or 0)
        elif issubclass(type(item), loading) and (size := _items_in_a_pass(item)):
            for cache, length in _caches_of(attribute(item, "_dataset"), size):
                add(cache, "dataset", "the dataset's cache", length, size)
    heaviest = sorted(weighed.items(), key=lambda pair: -sum(pair[1].amounts.values()))
    return iter(heaviest[:_MOST_CONTAINERS])


def gathered_in_variables(steps: int, weighed: set[int]) -> Weighed:
    """The lists and dicts that the program's running functions name, directly or as attributes."""
    named: list[Any] = []
    frame: FrameType | None = sys._getframe()
    while frame:
        if origin_of(frame.f_code.co_filename) == "user":
            named += (*variables_of(frame).values(), *frame.f_globals.values())
        frame = frame.f_back
    instances = (each for each in named if not issubclass(type(each), (ModuleType, type)))
    named += [v for each in instances for v in (attribute(each, "__dict__") or {}).values()]
    found = {id(each): each for each in named if issubclass(type(each), (list, dict, deque))}
    # One that is far longer than the loop was there before it, and would be slow to weigh.
    filled = (c for c in found.values() if len(gc.get_referents(c)) <= _MOST_IN_A_STEP * steps)
    return Weighed(
        "gathered",
        weigh([item for c in filled if id(c) not in weighed for item in owned_objects(c)])[0],
    )


def _items_in_a_pass(loading: Any) -> int:
    """Read off a DataLoader's iterator, since the dataset's own `__len__` must not be called."""
    left, batches = items_left(loading), attribute(loading, "_num_yielded")
    batching = attribute(loading, "_index_sampler")
    shared_by_ranks = attribute(attribute(batching, "sampler"), "total_size")
    if left is None or batches is None:
        return 0
    return int(shared_by_ranks or left + batches * (attribute(batching, "batch_size") or 1))


def _caches_of(dataset: Any, size: int) -> Iterator[tuple[Any, int]]:
    """What it holds that has one place for each item, and how many of the places are filled."""
    owners, held = [dataset], []
    for owner in owners:  # a Subset, or any other wrapper, has the real one as `dataset`
        if (inner := attribute(owner, "dataset")) is not None and len(owners) < 8:
            owners.append(inner)
        held += _held_by(owner)
    lists = [each for each in held if type(each) is list]
    listed = {key for each in lists for key in each if type(key) in (int, str)}

    def names_an_item(key: Any) -> bool:
        if type(key) is tuple:  # a method's arguments
            rest = [part for part in key if not any(part is owner for owner in owners)]
            return len(rest) == 1 and names_an_item(rest[0])
        return type(key) in (int, str) and (key in listed or (type(key) is int and 0 <= key < size))

    for each in lists:
        if len(each) >= size and (empty := sum(entry is None for entry in each)):
            yield each, len(each) - empty
    for each in held:
        if type(each) is dict and each and all(map(names_an_item, each)):
            yield each, len(each)


def _held_by(dataset: Any) -> list[Any]:
    """Its attributes and its classes', the globals that its methods name, and their memos."""
    held = [*(attribute(dataset, "__dict__") or {}).values()]
    for base in type.__dict__["__mro__"].__get__(type(dataset)):
        held += vars(base).values()
    for method in [each for each in held if type(each) is FunctionType]:
        held += map(method.__globals__.get, method.__code__.co_names)
    return held + gc.get_referents(*(each for each in held if type(each) is LRU_CACHE))
