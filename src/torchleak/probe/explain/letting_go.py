"""Lets go of a suspect and reads what comes free: the one way to weigh what lies behind it in C++.

This breaks the workload's state, so it is the last thing that a process does, and none of the
workload's code runs afterwards.
"""

from __future__ import annotations

import contextlib
import gc
import weakref
from collections import OrderedDict, deque
from types import CellType, FunctionType
from typing import Any, Callable

import torch

from torchleak.probe.devices import Device
from torchleak.probe.explain.roots import Root
from torchleak.probe.host import open_host
from torchleak.probe.internals import clear_variables_holding, without_torch_overrides
from torchleak.probe.meter import collect
from torchleak.probe.objects import LRU_CACHE, attribute, is_tensor
from torchleak.probe.origin import origin_of

_CONTAINERS = (OrderedDict, dict, list, set, deque, bytearray)
_kept_alive: list[object] = []


class FreedBytes:
    def __init__(self, device: Device) -> None:
        self._host, self._device = open_host(), device
        self._host.calibrate()

    def freed_by(self, action: Callable[[], object]) -> dict[str, int]:
        before = self.read()
        action()
        after = self.read()
        return {name: max(0, before[name] - after[name]) for name in before}

    def read(self) -> dict[str, int]:
        collect()
        self._device.synchronize()
        self._device.empty_cache()
        return self.glance()

    def glance(self) -> dict[str, int]:
        """Without a collection, so garbage counts."""
        counters = self._host.read()
        self._device.correct(counters)
        return {**counters, **self._device.read()}


class Suspect:
    """An object to let go of, with the path by which it was reached."""

    def __init__(self, path: list[Any]) -> None:
        self._item = path.pop()
        self._wrapper = self._item  # a tuple cannot be changed, so it goes whole
        while path and issubclass(type(path[-1]), tuple):
            self._wrapper = path.pop()
        self._parent = path[-1] if path else None

    def let_go(self, roots: list[Root]) -> None:
        item, wrapper, parent = self._item, self._wrapper, self._parent
        vars(self).clear()
        if parent is None or _empty(item):
            return
        for held in {id(item): item, id(wrapper): wrapper}.values():
            for referrer in [parent, *gc.get_referrers(held)]:
                with contextlib.suppress(Exception):
                    _forget(referrer, held)
            for root in roots:
                if root.frame:
                    clear_variables_holding(root.frame, held)


def disarm_finalisers() -> None:
    """A finaliser might write a file. Where it cannot be removed, its object is kept alive."""
    everything = gc.get_objects()
    kinds = {id(type(item)): type(item) for item in everything}
    armed = {key for key, kind in kinds.items() if not _disarm(kind)}
    for item in everything:
        if id(type(item)) in armed:
            _kept_alive.append(item)
        elif issubclass(type(item), weakref.ref) and not _is_bookkeeping(item.__callback__):
            _kept_alive.append(weakref.ref.__call__(item))


def _disarm(kind: type) -> bool:
    """False for a built-in type with a finaliser, such as a generator or a file."""
    if any("__del__" in vars(base) for base in kind.__mro__):
        try:
            type.__setattr__(kind, "__del__", lambda self: None)
        except TypeError:
            return False
    return True


def _is_bookkeeping(callback: Any) -> bool:
    """Such as a weak dictionary's, which only forgets an entry."""
    if type(callback) is FunctionType:
        return origin_of(callback.__code__.co_filename) != "user"
    return callback is None


def let_go(suspects: list[Suspect], roots: list[Root]) -> None:
    for suspect in suspects:
        with contextlib.suppress(Exception), without_torch_overrides():
            suspect.let_go(roots)


def _empty(item: Any) -> bool:
    if is_tensor(item):
        if item.grad_fn is not None and item._base is None:
            torch.Tensor.detach_(item)
        return False
    if type(item) is LRU_CACHE:
        item.cache_clear()
        return True
    # The built-in method, never a subclass's: that might clear a file or a database as well.
    base: Any = next((kind for kind in _CONTAINERS if issubclass(type(item), kind)), None)
    if base:
        base.clear(item)
    return base is not None


def detach_view(view: Any) -> None:
    """It cannot be detached in place, but takes its history afresh once its base has changed."""
    base = attribute(view, "_base")
    with contextlib.suppress(RuntimeError), without_torch_overrides():
        if base is not None and not base.requires_grad:
            base.as_strided((0,), (1,)).zero_()  # a new version, with no byte written
            attribute(view, "grad_fn")


def _forget(referrer: Any, item: object) -> None:
    kind = type(referrer)
    if kind is CellType:
        referrer.cell_contents = None
    elif is_tensor(referrer):
        if attribute(referrer, "grad") is item:
            referrer.grad = None
    elif kind is list or kind is deque:
        for position in [i for i, entry in enumerate(referrer) if entry is item]:
            referrer[position] = None
    else:
        table = referrer if issubclass(kind, dict) else attribute(referrer, "__dict__")
        if issubclass(type(table), dict):
            for key in [key for key, value in dict.items(table) if value is item]:
                dict.__setitem__(table, key, None)
