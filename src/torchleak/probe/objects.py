"""Walks and weighs Python's objects without running any of the program's code.

`check`, `explain` and `peak` all look at objects through this module. It never imports torch.
"""

from __future__ import annotations

import contextlib
import gc
import mmap
import sys
import warnings
from collections import Counter
from functools import lru_cache
from itertools import compress
from operator import not_
from types import FunctionType, MethodDescriptorType
from typing import Any, Callable, Iterable, Iterator, NamedTuple

from torchleak.probe.internals import without_torch_overrides

LRU_CACHE = type(lru_cache(1)(id))
_HIDDEN_ATTRIBUTES = ("_base", "_backward_hooks", "_post_accumulate_grad_hooks", "__dict__")
_TENSOR_BYTES, _VIEW_BYTES = 400, 500  # their structures in C++
_MALLOC_SLACK = 16  # it hands out a larger block rather than leave a scrap
_ROUNDED_TO = {"heap": 16, "mapped": mmap.PAGESIZE, "device_allocated": 512}
_SPARSE_PARTS = {
    "torch.sparse_coo": ("_indices", "_values"),
    "torch.sparse_csr": ("crow_indices", "col_indices", "values"),
    "torch.sparse_csc": ("ccol_indices", "row_indices", "values"),
}


class TensorKind(NamedTuple):
    shape: tuple[int | None, ...]
    dtype: str
    device: str
    grad_fn: str | None


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextlib.contextmanager
def inspecting() -> Iterator[None]:
    """Turns off collections, warnings and tensor subclasses' overrides. Unfreezes every object."""
    with collector_paused(), warnings.catch_warnings(), without_torch_overrides():
        gc.unfreeze()
        warnings.simplefilter("ignore")
        yield


def all_objects() -> list[Any]:
    """What the collector tracks, and the numbers, strings and untracked containers inside that."""
    tracked = gc.get_objects()
    reached = gc.get_referents(*tracked)
    reached += gc.get_referents(*compress(reached, map(not_, map(gc.is_tracked, reached))))
    by_id = dict(zip(map(id, tracked), tracked))
    by_id.update(zip(map(id, reached), reached))
    return list(by_id.values())


def references(item: Any) -> list[Any]:
    """What an object keeps alive, in an order that appending to it does not disturb."""
    kind = type(item)
    if kind is dict or kind is FunctionType:  # the commonest, so first
        return gc.get_referents(item)
    if kind is list or kind is tuple:  # which the collector lists backwards
        return list(item)
    if is_tensor(item):
        return [*hidden_attributes(item).values(), *gc.get_referents(item)]
    numpy = sys.modules.get("numpy")
    if numpy and kind is numpy.ndarray:
        return [item.base, *(item.flat if item.dtype == object else ())]
    return gc.get_referents(item)


def hidden_attributes(tensor: Any) -> dict[str, Any]:
    """What a tensor keeps alive, but hides from the collector while C++ also refers to it."""
    has_grad = attribute(tensor, "is_leaf") or attribute(tensor, "retains_grad")  # others warn
    grad = attribute(tensor, "grad") if has_grad else None
    return {"grad": grad, **{name: attribute(tensor, name) for name in _HIDDEN_ATTRIBUTES}}


def attribute(item: object, name: str) -> Any:
    """Bypasses the class's `__getattr__`. None where the object has no such attribute."""
    try:
        return object.__getattribute__(item, name)
    except Exception:
        return None


def malloc_bytes(size: int) -> int:
    """What a request takes from the heap, with malloc's header and rounding."""
    return max(32, (size + 23) & ~15)


def shallow_bytes(item: object) -> int:
    """The heap block of the object itself, without what it refers to."""
    try:
        kind = type(item)
        if type(type.__getattribute__(kind, "__sizeof__")) is MethodDescriptorType:
            return malloc_bytes(sys.getsizeof(item))
        methods = (vars(base).get("__sizeof__") for base in kind.__mro__)
        return malloc_bytes(next(m for m in methods if type(m) is MethodDescriptorType)(item))
    except Exception:
        return 0


def owned_objects(container: object) -> list[Any]:
    """It, and all that nothing else refers to and that would be freed with it."""
    item: Any = object()
    own_references = sys.getrefcount(item)
    pending, owned = gc.get_referents(container), [container]
    seen: Counter[int] = Counter()
    while pending:
        item = pending.pop()
        seen[id(item)] += 1
        if seen[id(item)] == sys.getrefcount(item) - own_references:
            pending += gc.get_referents(item) if is_tensor(item) else references(item)
            owned.append(item)
    return owned


def weigh(objects: list[Any]) -> tuple[dict[str, int], int]:
    """Their bytes by counter, tensors' data included; and how far that may be off."""
    tensors = list(filter(is_tensor, objects))
    in_cpp = sum(_TENSOR_BYTES + _VIEW_BYTES * (attribute(t, "_base") is not None) for t in tensors)
    amounts = {"heap": sum(map(shallow_bytes, objects)) + in_cpp}
    data = {at: (counter_of(t), size) for t in tensors for at, size in storages(t)}
    for counter, size in data.values():
        amounts[counter] = amounts.get(counter, 0) + size + -size % _ROUNDED_TO[counter]
    return amounts, in_cpp + _MALLOC_SLACK * len(objects)


def is_tensor(item: object) -> bool:
    # isinstance would ask a proxy for its `__class__`, which runs the program's code.
    return issubclass(type(item), getattr(sys.modules.get("torch"), "Tensor", ()))


def live_tensors() -> list[Any]:
    """Includes a tensor that only C++ keeps alive, if it ever had a Python object."""
    tensor = getattr(sys.modules.get("torch"), "Tensor", ())
    return [item for item in gc.get_objects() if issubclass(type(item), tensor)]


def tensors_in(value: Any, depth: int = 3) -> Iterator[Any]:
    """The tensors in nested tuples, lists and dicts, such as a model's result."""
    if is_tensor(value):
        yield value
    elif depth and isinstance(value, (tuple, list, dict)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(item, depth - 1)


def tensor_kind(tensor: Any) -> TensorKind:
    node = attribute(tensor, "grad_fn")
    shape = attribute(tensor, "shape") or ()
    return TensorKind(
        tuple(length if type(length) is int else None for length in shape),
        str(attribute(tensor, "dtype")).rpartition(".")[2],
        str(attribute(tensor, "device")),
        None if node is None else type(node).__name__,
    )


def storages(tensor: Any) -> list[tuple[int, int]]:
    """The address and size of each block of data. Meta, fake and wrapper tensors have none."""
    try:
        names = _SPARSE_PARTS.get(str(tensor.layout))
        parts = [getattr(tensor.detach(), name)() for name in names] if names else [tensor]
        blocks = [getattr(part, "untyped_storage", part.storage)() for part in parts]
        real = (b for b in blocks if b.device.type != "meta" and b.data_ptr())  # a fake one warns
        return [(block.data_ptr(), block.size() * block.element_size()) for block in real]
    except Exception:
        return []


def counter_of(tensor: Any) -> str:
    """The counter that sees this tensor's data."""
    if attribute(attribute(tensor, "device"), "type") != "cpu":
        return "device_allocated"
    try:
        return "mapped" if tensor.is_shared() else "heap"
    except Exception:
        return "heap"


def walk_autograd(tensors: Iterable[Any], visit: Callable[[Any, list[Any]], bool]) -> None:
    """Calls `visit(node, inputs)` from each tensor's node back, for as long as it returns True."""
    with without_torch_overrides():
        pending = [attribute(tensor, "grad_fn") for tensor in tensors]
    while pending:
        if (node := pending.pop()) is not None:
            inputs = [earlier for earlier, _ in attribute(node, "next_functions") or ()]
            if visit(node, inputs):
                pending += inputs
