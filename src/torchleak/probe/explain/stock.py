"""What is alive at one moment, and who holds it: Python's variables, and torch's own caches."""

from __future__ import annotations

import gc
import os
from functools import partial

from torchleak.probe.channel import Channel
from torchleak.probe.devices import Device, open_device
from torchleak.probe.explain.cycles import Garbage
from torchleak.probe.explain.device_trace import live_stacks, record_stacks
from torchleak.probe.explain.graph import ObjectGraph
from torchleak.probe.explain.host_trace import MemrayCapture, MemrayMissing
from torchleak.probe.explain.keeping import LineWatch
from torchleak.probe.explain.leftovers import has_started_cuda, pinned_bytes
from torchleak.probe.explain.letting_go import FreedBytes, Suspect, disarm_finalisers, let_go
from torchleak.probe.explain.parts import DEVICE, HOST, find_parts
from torchleak.probe.explain.roots import Root, find_roots
from torchleak.probe.failure import summarise
from torchleak.probe.gpu_use import gpu_use
from torchleak.probe.internals import clear_cublas_workspaces
from torchleak.probe.objects import counter_of, inspecting, is_tensor, storages
from torchleak.probe.observers import identify_process
from torchleak.protocol.findings import Alive, LiveHolder, LiveStack
from torchleak.protocol.messages import Progress
from torchleak.support.units import MIB

_LEAST_GARBAGE = MIB  # every import leaves some
_MOST_TRIALS = 10


class InventoryTaker:
    """Allocations are recorded from the moment that it is made."""

    def __init__(self, device_name: str, channel: Channel) -> None:
        self._device_name, self._pid = device_name, os.getpid()
        self._missing: list[str] = []
        self._has_device_stacks = device_name not in ("cpu", "mps") and record_stacks()
        self._capture: MemrayCapture | None = None
        try:
            self._capture = MemrayCapture(channel, only_totals=True)
            self._capture.start()
        except MemrayMissing as why:
            self._missing.append(f"The sites of host memory are missing: {why}.")

    def report(self, channel: Channel, error: BaseException | None) -> None:
        name = (gpu_use.find() or "cpu") if self._device_name == "auto" else self._device_name
        stacks = self._host_stacks(name)
        in_use = name == "mps" or (name != "cpu" and has_started_cuda())
        device = open_device(name, tried=True) if in_use else Device()
        try:
            device.synchronize()
        except RuntimeError as broken:  # after a device-side assert, every call raises it again
            self._missing.append(f"The device is missing: {summarise(broken)}")
            device, in_use = Device(), False
        counters, cached = device.read(), device.read_stranded().get("stranded", 0)
        if name == "mps" or (name != "cpu" and not self._has_device_stacks):
            self._missing.append("The sites on the device are missing: it records no stacks.")
        elif in_use:
            stacks += [LiveStack(DEVICE, frames, [size]) for frames, size in live_stacks().items()]
        channel.send(Progress())

        meter = FreedBytes(device)
        holders = _garbage(meter)
        with inspecting():
            variables, roots, pinned = _variables(error)
        holders += [holder for holder, _ in variables]
        holders.append(LiveHolder("allocator_cache", "device_reserved", cached))
        if in_use and name != "mps":
            holders += self._kept_by_cuda(device, pinned)
        if counters:
            counters["device_reserved"] = counters[DEVICE] + cached
        raised = summarise(error) if error and not isinstance(error, SystemExit) else None
        found = Alive(
            identify_process(), holders, stacks, counters, raised, self._missing, device.notes()
        )
        channel.send(found)

        LineWatch().hold_other_threads()
        disarm_finalisers()
        _weigh_by_letting_go(variables, roots, meter, channel)
        channel.send(found)

    def _host_stacks(self, device_name: str) -> list[LiveStack]:
        if self._capture is None:
            return []
        if os.getpid() != self._pid:
            self._missing.append("The sites of host memory are missing: a fork is not traced.")
            return []
        # A driver maps host addresses for device memory.
        return self._capture.live_stacks(
            with_mappings=device_name == "cpu" and not has_started_cuda()
        )

    def _kept_by_cuda(self, device: Device, pinned_in_use: int) -> list[LiveHolder]:
        before = device.read()[DEVICE]
        if clear_cublas_workspaces.get():
            clear_cublas_workspaces()
        holders = [LiveHolder("cublas", DEVICE, before - device.read()[DEVICE])]
        if (taken := pinned_bytes()) is None:
            self._missing.append("The pinned cache is missing: torch shows it from 2.7.")
            return holders
        return [*holders, LiveHolder("pinned_cache", "pinned", max(0, taken - pinned_in_use))]


def _garbage(meter: FreedBytes) -> list[LiveHolder]:
    """It is collected here, so that what follows sees only what is really held."""
    before = meter.glance()
    with inspecting():
        cycles = Garbage(HOST).cycles(span=1)
    chain = (cycles[0].loop, *cycles[0].holds[1:]) if cycles else ()
    gc.garbage.clear()
    after = meter.read()
    return [
        LiveHolder("cycle", counter, freed, chain, released=True)
        for counter, least in ((HOST, _LEAST_GARBAGE), (DEVICE, 1))
        if (freed := before.get(counter, 0) - after.get(counter, 0)) >= least
    ]


def _variables(
    error: BaseException | None,
) -> tuple[list[tuple[LiveHolder, Suspect]], list[Root], int]:
    """The variables that hold much, the roots, and the pinned bytes that are in use."""
    graph = ObjectGraph(find_roots(error))
    graph.weigh(DEVICE)
    found = []
    for part in find_parts(graph):
        if part.is_users or part.is_sizeable_for_a_library:
            suspect = Suspect([graph.objects[step] for step in graph.path(part.index)])
            found += [(holder, suspect) for holder in part.holders()]
    return found, list(graph.roots.values()), _pinned_in_use(graph) if has_started_cuda() else 0


def _pinned_in_use(graph: ObjectGraph) -> int:
    on_host = (t for t in graph.objects if is_tensor(t) and counter_of(t) == HOST)
    blocks = {block for t in on_host for block in storages(t) if t.is_pinned()}
    return sum(1 << (size - 1).bit_length() for _, size in blocks)  # as the allocator rounds them


def _weigh_by_letting_go(
    variables: list[tuple[LiveHolder, Suspect]],
    roots: list[Root],
    meter: FreedBytes,
    channel: Channel,
) -> None:
    """An autograd graph's saved tensors can be weighed in no other way."""
    trials: dict[Suspect, list[LiveHolder]] = {}
    for holder, suspect in variables:
        trials.setdefault(suspect, []).append(holder)
    by_size = sorted(trials, key=lambda suspect: -sum(each.bytes for each in trials[suspect]))
    graphs = [suspect for suspect in by_size if trials[suspect][0].has_graph][:_MOST_TRIALS]
    others = [suspect for suspect in by_size[:_MOST_TRIALS] if suspect not in graphs]
    # Memory with several holders comes free with the one that shows most of it.
    for suspect in (*reversed(graphs), *reversed(others)):
        freed = meter.freed_by(partial(let_go, [suspect], roots))
        for holder in trials[suspect]:
            amount = freed.get(holder.counter, 0)
            holder.released = amount > 0.8 * holder.bytes
            holder.bytes = max(holder.bytes, amount)
        channel.send(Progress())
