"""A quick look at what a script has left alive, to tell whether a closer one is worth the run."""

from __future__ import annotations

import torch

from torchleak.probe.devices import Device
from torchleak.probe.internals import without_torch_overrides
from torchleak.probe.objects import counter_of, live_tensors, storages
from torchleak.support.units import MIB, format_bytes

_MUCH = 64 * MIB


def notes_on_leftovers(device: Device) -> tuple[str, ...]:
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
