"""What an autograd node has saved, without its unpack hook: a checkpoint's runs the model."""

from __future__ import annotations

import sys
from typing import Any, Iterator

from torchleak.probe.internals import saved_tensor_class
from torchleak.probe.objects import attribute, is_tensor

_RAW = "_raw_saved_"


class _HookCalled(Exception):
    pass


def saved_tensors(node: object) -> Iterator[Any]:
    shows_packed = hasattr(saved_tensor_class.get(), "data")
    kind = type(node)
    names = [name for base in kind.__mro__ for name in vars(base) if name.startswith(_RAW)]
    for name in names:
        if shows_packed:
            found = [attribute(raw, "data") for raw in _each(attribute(node, name))]
        else:
            is_custom = name == "_raw_saved_tensors" and "saved_tensors" in dir(kind)
            found = _each(_unpacked(node, "saved_tensors" if is_custom else name[len("_raw") :]))
        yield from filter(is_tensor, found)


def _each(value: Any) -> list[Any]:
    return list(value) if type(value) is tuple else [value]


def _unpacked(node: object, name: str) -> Any:
    """None where there is a hook: this thread's profiler refuses it before its first line."""
    profiler = sys.getprofile()
    try:
        sys.setprofile(_refuse_calls)
        return object.__getattribute__(node, name)
    except Exception:  # also where it has been freed, or changed in place
        return None
    finally:
        sys.setprofile(profiler)


def _refuse_calls(frame: object, event: str, argument: object) -> None:
    if event == "call":
        raise _HookCalled
