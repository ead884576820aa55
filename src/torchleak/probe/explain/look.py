"""What is alive in a process that goes on afterwards. It frees nothing, and keeps nothing."""

from __future__ import annotations

import contextlib
import gc
import os
import sys
import time
from typing import Callable, Iterator, NamedTuple

from torchleak.probe import allocator
from torchleak.probe.explain.bounded_graph import BoundedGraph
from torchleak.probe.explain.keepers import find_keepers
from torchleak.probe.explain.parts import DEVICE, find_parts
from torchleak.probe.explain.roots import Root, Roots
from torchleak.probe.gpu_use import gpu_use
from torchleak.probe.internals import without_torch_overrides
from torchleak.probe.observers import identify_process
from torchleak.protocol.findings import LiveHolder
from torchleak.protocol.looks import Look

_NEVER = 2**31 - 1


class Bounds(NamedTuple):
    most_objects: int
    spent: Callable[[], float]
    """The share of its time that is used up."""
    is_still: bool
    """A backward pass that is under way is known to be waiting."""


def take_look(
    roots: Roots,
    bounds: Bounds,
    adapt: Callable[[LiveHolder, list[tuple[Root, str]]], None] | None = None,
) -> Look:
    """`adapt` gets each holder with the variables that keep it alive, its own first."""
    began = time.monotonic()
    device_name = gpu_use.find() or "cpu"
    counters = _device_counters(device_name)
    holders = []
    with _without_collections(), without_torch_overrides():
        graph = BoundedGraph(roots, bounds.most_objects, bounds.spent, is_still=bounds.is_still)
        graph.weigh(DEVICE)
        parts, sampled = find_parts(graph), graph.sampled()
        keepers = find_keepers(graph, [part.index for part in parts])
        for part in parts:
            own, *others = keepers[part.index]
            for holder in filter(lambda holder: holder.bytes, part.holders()):
                holder.is_estimate = part.index in sampled
                names = (f"{root.prefix}{name}" for root, name in others)
                holder.also_held_by = tuple(name for name in dict.fromkeys(names) if name != own[1])
                if holder.counter == DEVICE and counters:
                    holder.bytes = min(holder.bytes, counters[DEVICE])
                if adapt:
                    adapt(holder, [own, *others])
                holders.append(holder)
        cut_short, has_all_outsized = tuple(graph.cut_short), graph.search.is_whole
        del graph  # or its many tables would set off a collection
    return Look(
        os.getpid(),
        identify_process(),
        str(getattr(sys.modules.get("torch"), "__version__", "")),
        device_name,
        counters,
        holders,
        cut_short=cut_short,
        has_all_outsized=has_all_outsized,
        time=began,
        seconds=time.monotonic() - began,
    )


@contextlib.contextmanager
def _without_collections() -> Iterator[None]:
    """They would run finalisers. Unlike `gc.disable`, this shows if the program sets its own."""
    before = gc.get_threshold()
    gc.set_threshold(_NEVER)
    try:
        yield
    finally:
        if gc.get_threshold()[0] == _NEVER:
            gc.set_threshold(before[0])


def _device_counters(name: str) -> dict[str, int]:
    """Only the allocator is asked: a call to the driver would give this thread a context."""
    if name == "mps":
        mps = sys.modules["torch.mps"]
        sizes = mps.current_allocated_memory(), mps.driver_allocated_memory()
        return dict(zip((DEVICE, "device_reserved"), sizes))
    if name != "cuda":
        return {}
    gpus = allocator.gpus_with_memory(sys.modules["torch.cuda"]).values()
    return {
        f"device_{kind}": sum(each[f"{kind}_bytes"]["all"]["current"] for each in gpus)
        for kind in ("allocated", "reserved")
    }
