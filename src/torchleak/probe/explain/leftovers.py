"""A quick look at what a script has left alive, to tell whether a closer one is worth the run."""

from __future__ import annotations

import contextlib
import gc
import os
import sys
from types import FrameType

import torch

from torchleak.probe.devices import Device
from torchleak.probe.host import Host
from torchleak.probe.internals import without_torch_overrides
from torchleak.probe.objects import counter_of, live_tensors, storages
from torchleak.probe.origin import origin_of
from torchleak.probe.program import compiler
from torchleak.support.units import KIB, MIB, format_bytes

_MUCH, _MUCH_GARBAGE = 64 * MIB, 8 * MIB
# Imports and compilations leave many small objects, which set the collector off by their number.
_ORDINARY_PER_OBJECT = KIB
_OLDEST = 2


class FirstCollections:
    """Weighs the collections of a program's set-up and first steps, which no verdict rests on."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self._before = self._most = 0
        self._place: str | None = None
        compiler.hide(FirstCollections._on_collection)
        compiler.never_compile(self, "_weigh")
        gc.callbacks.append(self._on_collection)

    def stop(self) -> None:
        with contextlib.suppress(ValueError):
            gc.callbacks.remove(self._on_collection)

    def notes(self, *, has_ended: bool) -> tuple[str, ...]:
        """`has_ended`: the whole script had run before any step was seen."""
        if not self._most:
            return ()
        place = self._place or ("end" if has_ended else "LINE")
        which = ", with a line just after that call," * (place == "LINE")
        return (
            f"A first call left {format_bytes(self._most)} in reference cycles, held until the "
            f"collector ran; `torchleak explain --at {place}`{which} shows who holds it.",
        )

    def _on_collection(self, phase: str, info: dict[str, int]) -> None:
        # What dies young was not held for long, and those collections are many.
        if info["generation"] == _OLDEST or not gc.isenabled():
            with contextlib.suppress(Exception):
                self._weigh(phase, info["collected"], sys._getframe(1))

    def _weigh(self, phase: str, objects: int, caller: FrameType) -> None:
        memory = self._host.memory()
        level = memory.get("heap", memory.get("resident", 0))
        level += torch.cuda.memory_allocated() if has_started_cuda() else 0
        if phase == "start":
            self._before = level
            return
        freed = self._before - level
        if freed > self._most and freed - objects * _ORDINARY_PER_OBJECT >= _MUCH_GARBAGE:
            self._most, self._place = freed, _point_of(caller)


_watching: list[FirstCollections] = []


def watch_first_collections(host: Host) -> None:
    _watching.append(FirstCollections(host))


def notes_on_first_collections(*, has_ended: bool, is_last: bool) -> tuple[str, ...]:
    notes = tuple(note for each in _watching for note in each.notes(has_ended=has_ended))
    while is_last and _watching:
        _watching.pop().stop()
    return notes


def _point_of(frame: FrameType) -> str | None:
    """As `--at` takes it. None unless the user's own line set the collector off."""
    file = frame.f_code.co_filename
    if origin_of(file) != "user" or not os.path.isfile(file):
        return None
    is_script = frame.f_globals.get("__name__") == "__main__" and not frame.f_globals.get(
        "__spec__"
    )
    return str(frame.f_lineno) if is_script else f"{file}:{frame.f_lineno}"


def notes_on_leftovers(device: Device) -> tuple[str, ...]:
    gc.unfreeze()
    alive = live_tensors()
    with without_torch_overrides():
        on_host = (item for item in alive if not counter_of(item).startswith("device"))
        blocks = dict(block for item in on_host for block in storages(item))
    held = max(sum(blocks.values()), pinned_bytes() or 0) + device.read().get("device_allocated", 0)
    if held < _MUCH:
        return ()
    return (
        f"The script ends holding {format_bytes(held)}; `torchleak explain --at end`, or "
        "`--at LINE`, shows who holds it.",
    )


def has_started_cuda() -> bool:
    return hasattr(torch, "cuda") and bool(torch.cuda.is_initialized())


def pinned_bytes() -> int | None:
    """In use or cached. None where the release does not say."""
    if not has_started_cuda() or not hasattr(torch.cuda, "host_memory_stats"):
        return None
    stats = torch.cuda.host_memory_stats()
    # Which of the two includes the cache differs between releases.
    return int(max(stats.get(f"{name}_bytes.current", 0) for name in ("reserved", "allocated")))
