"""Live device memory per stack, from the snapshots of PyTorch's CUDA allocator."""

from __future__ import annotations

from collections import defaultdict
from typing import Iterator, NoReturn

import torch

from torchleak.probe import allocator
from torchleak.probe.explain.graph import ObjectGraph
from torchleak.probe.explain.host_trace import keep_backward_on_this_thread
from torchleak.probe.explain.inspector import MarkedInspector, python_frames
from torchleak.probe.explain.naming import chain_to
from torchleak.probe.explain.roots import find_roots
from torchleak.probe.failure import is_out_of_memory
from torchleak.probe.internals import record_memory_history, when_cuda_starts
from torchleak.probe.meter import collect
from torchleak.probe.objects import inspecting, is_tensor, storages, tensor_kind
from torchleak.probe.observers import Observer, Release, Setting
from torchleak.probe.sampler import StepCounter
from torchleak.protocol.findings import AllocationTrace, Frame, LiveStack, Pins, Tensors
from torchleak.protocol.messages import Failed, Stopped

_NO_STACKS = Failed("the allocator records no stacks before torch 1.13, or under cudaMallocAsync")


class DeviceTracer(MarkedInspector):
    def __init__(self, setting: Setting) -> None:
        super().__init__(setting)
        if not record_stacks():
            self.channel.close(_NO_STACKS)
        self._live: list[dict[tuple[Frame, ...], int]] = []

    def mark(self) -> None:
        self._live.append(live_stacks())

    def report(self) -> AllocationTrace:
        stacks = [
            LiveStack("device_allocated", stack, [live.get(stack, 0) for live in self._live])
            for stack in dict.fromkeys(stack for live in self._live for stack in live)
        ]
        return AllocationTrace(self.marks, stacks)


class PinInspector(Observer):
    """Finds the tensors that keep part-used segments from going back to the driver."""

    def __init__(self, setting: Setting) -> None:
        super().__init__(setting)
        self._last_step: int = setting.task.marks[-1]
        if not record_stacks():
            self.channel.close(_NO_STACKS)

    def tick(self, counter: StepCounter, release: Release | None = None) -> bool:
        if counter.step >= self._last_step:  # while the step's output is alive
            self._report()
        super().tick(counter, release)
        collect()
        self.device.empty_cache()
        return True

    def finish(self, stopped: Stopped) -> NoReturn:
        self._report()

    def notice(self, error: BaseException) -> None:
        if is_out_of_memory(error):
            self._report(error)

    def _report(self, error: BaseException | None = None) -> NoReturn:
        collect()
        self.device.empty_cache()
        with inspecting():
            graph = ObjectGraph(find_roots(error))
            tensors = {  # backwards, so that the shortest chain to shared data wins
                address: Tensors(*tensor_kind(item), 0, chain_to(graph, index))
                for index, item in reversed(list(enumerate(graph.objects)))
                if is_tensor(item)
                for address, _ in storages(item)
            }
        pins = Pins([], [])
        for address, _, stranded, frames in _live_blocks():
            if stranded:
                pins.stacks.append(LiveStack("device_reserved", frames, [stranded]))
                pins.tensors.extend([(stranded, tensors[address])] if address in tensors else [])
        self.channel.close(pins)


def live_stacks() -> dict[tuple[Frame, ...], int]:
    live: dict[tuple[Frame, ...], int] = defaultdict(int)
    for _, size, _, frames in _live_blocks():
        live[frames] += size
    return live


def record_stacks(task: object = None) -> bool:
    """False where the allocator cannot. Recording would start CUDA, so it waits for the program."""
    if record_memory_history.get() is None or allocator.backend(torch.cuda) != "native":
        return False
    if torch.__version__ < (2, 1):
        when_cuda_starts(lambda: record_memory_history(True))
    else:
        when_cuda_starts(lambda: record_memory_history("state", context="state", stacks="python"))
    keep_backward_on_this_thread()
    return True


def _live_blocks() -> Iterator[tuple[int, int, int, tuple[Frame, ...]]]:
    """Each block's address, its size, its share of its segment's free bytes, and its stack."""
    for segment in torch.cuda.memory_snapshot():
        address, used = segment["address"], segment["allocated_size"]
        for block in segment["blocks"]:
            if block["state"] == "active_allocated":
                source = (block.get("history") or [block])[0]  # `history` until 2.0
                calls = [(f["name"], f["filename"], f["line"]) for f in source.get("frames", ())]
                stranded = (segment["total_size"] - used) * block["size"] // used
                yield address, block["size"], stranded, python_frames(calls)
            address += block["size"]
