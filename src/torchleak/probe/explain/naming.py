"""Chains of references in the user's own words, such as state['history'] -> list -> Tensor."""

from __future__ import annotations

import contextlib
import gc
import inspect
import re
from collections import deque
from itertools import compress, count, repeat
from operator import is_
from types import FunctionType, GeneratorType, GetSetDescriptorType, MemberDescriptorType
from typing import Any, Iterable, Iterator

from torchleak.probe.explain.graph import ObjectGraph
from torchleak.probe.objects import attribute, hidden_attributes, is_tensor

_LONGEST_KEY = 40
_MAY_BE_A_TOKEN = re.compile(r"(?=[a-z]*\d)[a-z\d]{16}|[\da-f]{8}-[\da-f]{4}-", re.IGNORECASE)
_LONGEST_NAME = 12
_LONGEST_TAIL = 6
_MODULE_TABLES = ("._modules", "._parameters", "._buffers")


def chain_to(graph: ObjectGraph, index: int, named_up_to: int | None = None) -> list[str]:
    """An expression for the object at `named_up_to`, its type, and the types on to `index`."""
    path = graph.path(index)
    split = len(path) if named_up_to is None else path.index(named_up_to) + 1
    root = graph.roots[path[0]]
    if split == 1:
        return [f"{root.prefix}*", *_types([graph.objects[i] for i in path[1:]])]
    named = [graph.objects[i] for i in path[1:split][:_LONGEST_NAME]]
    variable = next((k for k, v in list(root.variables.items()) if v is named[0]), "?")
    name = f"{root.prefix}{variable}{expression(named)}"
    if split - 1 > _LONGEST_NAME:
        name += "..."
    return [name, *_types([graph.objects[i] for i in path[split - 1 :]])]


def expression(objects: list[Any]) -> str:
    """What to write after the first object to get the last."""
    text = last = ""
    for parent, child in zip(objects, objects[1:]):
        key = _key_of(parent, child)
        if isinstance(key, str) and last in (".__dict__", *_MODULE_TABLES):
            text, last = text[: -len(last)], f"[{key}]" if key.isdigit() else f".{key}"
        else:
            last = _label(parent, child)
        text += last
    return text


def is_attribute_table(parent: object, child: object) -> bool:
    """A dictionary that the program does not see as one: an object's, or a module's layers."""
    if issubclass(type(parent), dict):
        table: Any = parent
        if any(dict.get(table, name[1:]) is child for name in _MODULE_TABLES):
            return True
    return _is_named(parent, child, "__dict__", *(name[1:] for name in _MODULE_TABLES))


def _is_named(parent: object, child: object, *names: str) -> bool:
    with contextlib.suppress(Exception):
        if issubclass(type(child), dict):
            return next((n for n, value in _attributes(parent) if value is child), "") in names
    return False


def type_name(item: object) -> str:
    kind = type(item)
    if issubclass(kind, type):
        return f"class {item.__name__}"  # type: ignore[attr-defined]
    if kind is FunctionType:
        return f"function {item.__name__}"  # type: ignore[attr-defined]
    return kind.__name__


def _types(objects: list[Any]) -> list[str]:
    names = [
        type_name(item)
        for before, item in zip([None, *objects], objects)
        if before is None or type(item) is not dict or not _is_named(before, item, "__dict__")
    ]
    return names if len(names) <= _LONGEST_TAIL else [*names[:3], "...", *names[-2:]]


def _key_of(parent: Any, child: object) -> object:
    is_dict = issubclass(type(parent), dict)
    return _beside(dict.keys(parent), dict.values(parent), child) if is_dict else None


def _beside(labels: Iterable[Any], values: Iterable[Any], wanted: object) -> Any:
    """In one call of C, with no copy: the collection may be huge, and another thread's."""
    with contextlib.suppress(RuntimeError):
        return next(compress(labels, map(is_, values, repeat(wanted))), None)
    return None


def _label(parent: Any, child: object) -> str:
    kind = type(parent)
    base: Any = next((each for each in (list, tuple, deque) if issubclass(kind, each)), None)
    if base and (position := _beside(count(), base.__iter__(parent), child)) is not None:
        fields = getattr(kind, "_fields", None)
        return f".{fields[position]}" if fields else f"[{position}]"
    key = _key_of(parent, child)
    if key is not None:
        plain = type(key) in (str, int, float, bool) and len(repr(key)) <= _LONGEST_KEY
        plain = plain and not (type(key) is str and _MAY_BE_A_TOKEN.search(key))
        return f"[{key!r}]" if plain else f"[<{type_name(key)}>]"
    with contextlib.suppress(Exception):
        for name, value in _attributes(parent):
            if value is child:
                return f".{name}"
    return f".<{type_name(child)}>"


def _attributes(item: Any) -> Iterator[tuple[str, object]]:
    """Stored values only: a property would run the workload's code."""
    if is_tensor(item):
        yield from hidden_attributes(item).items()
        yield "grad_fn", attribute(item, "grad_fn")
        return
    if issubclass(type(item), type):
        yield from (("__dict__", table) for table in gc.get_referents(vars(item)))
        yield "__mro__", item.__mro__
    elif type(item) is GeneratorType and item.gi_frame:
        yield from inspect.getgeneratorlocals(item).items()
    own = attribute(item, "__dict__")
    if type(own) is dict:
        yield "__dict__", own
        yield from list(own.items())
    for kind in type(item).__mro__:
        for name, descriptor in list(vars(kind).items()):
            if type(descriptor) in (MemberDescriptorType, GetSetDescriptorType):
                yield name, attribute(item, name)
