"""Reads every counter at one moment, after collecting garbage."""

from __future__ import annotations

import gc
import sys
import time
from typing import Callable

from torchleak.probe.devices import Device
from torchleak.probe.host import Host
from torchleak.probe.resident import Resident
from torchleak.trace.counters import COLLECTED

# A program that has turned the collector off is left without it, once these have shown its garbage.
_COLLECTIONS_AGAINST_ITS_WILL = 24

_clear_python_caches = getattr(sys, "_clear_internal_caches", None) or sys._clear_type_cache


def collect() -> int:
    """The number of objects that were garbage."""
    _clear_caches()
    objects = 0
    # Finalisers can release what only a further pass frees.
    for _ in range(3):
        found = gc.collect()
        objects += found
        if not found:
            break
    _clear_caches()
    return objects


def _clear_caches() -> None:
    _clear_python_caches()
    # A DataLoader's batches each leave a dead entry here, swept only every 128: over fewer steps
    # than that, a perfect leak.
    shared = getattr(sys.modules.get("torch.multiprocessing.reductions"), "shared_cache", None)
    if shared and hasattr(shared, "lock"):
        # Not free_dead_references(): some releases take the lock inside it, others before it.
        with shared.lock:
            for handle, storage in list(shared.items()):
                if storage.expired():
                    del shared[handle]


class Meter:
    def __init__(
        self, host: Host, device: Device, on_stranded: Callable[[int], None] = lambda stranded: None
    ) -> None:
        self.host, self.device, self._on_stranded = host, device, on_stranded
        self.garbage_objects = 0
        self.collection_seconds = 0.0
        self._resident = Resident()
        self._has_no_threshold = gc.get_threshold()[0] == 0  # before the sampler sets its own
        self._readings_without_collector = 0
        self._freed = dict.fromkeys(self._collectable(), 0)

    def read(self, release: Callable[[], object] | None = None) -> dict[str, int]:
        """`release` drops what the step returned; stranded bytes are read before it is called.

        Without it the step is a program's, which keeps its device's cache as it would unmeasured.
        `freed_` counters are totals, since the meter was made.
        """
        is_off = self._has_no_threshold or not gc.isenabled()
        self._readings_without_collector = (self._readings_without_collector + 1) * is_off
        self.device.synchronize()
        if self.device.caches:  # the program may have come to it only now
            self._freed.setdefault("device_allocated", 0)
        alive = {}
        if release and self.device.caches:
            # Garbage must not pass for a live tensor that pins a segment, nor go uncounted.
            self._collect()
            self.device.empty_cache()
            alive = self._announced(self.device.read_stranded())
        if release:
            release()
        self._collect()
        if release or not self.device.can_weigh_cache:
            self.device.empty_cache()
        host = self.host.read()
        self.device.correct(host)
        if not release:  # after the heap is read, since its figures fill Python's free lists
            alive = self._announced(self.device.read_cache())
        return {
            **host,
            **self._resident.read(
                self.host.resident(), host["processes"] > 0, self.host.measured_apart
            ),
            **self.device.read(),
            **self.device.read_beyond_tensors(),
            **alive,
            **{f"freed_{name}": amount for name, amount in self._freed.items()},
            "collector_off": int(is_off),
        }

    def glance(self) -> int:
        """The bytes in use, garbage included, at a small part of a reading's cost."""
        return sum(self._collectable().values())

    def _announced(self, alive: dict[str, int]) -> dict[str, int]:
        if alive:
            self._on_stranded(alive["stranded"])
        return alive

    def _collect(self) -> None:
        _clear_caches()
        if self._readings_without_collector > _COLLECTIONS_AGAINST_ITS_WILL:
            return
        before, started = self._collectable(), time.thread_time()
        objects = collect()
        self.garbage_objects += objects
        self.collection_seconds = time.thread_time() - started
        # With no garbage, all that a collection frees is Python's free lists.
        for name, amount in self._collectable().items() if objects else ():
            self._freed[name] += max(0, before[name] - amount)

    def _collectable(self) -> dict[str, int]:
        counters = self.host.memory()
        self.device.correct(counters)
        counters.update(self.device.read())
        return {name: counters[name] for name in COLLECTED if name in counters}
