"""Finds what keeps part-used segments from going back to the driver."""

from __future__ import annotations

from typing import NoReturn

from torchleak.probe.explain.device_trace import live_blocks, start_recording
from torchleak.probe.explain.graph import Graph
from torchleak.probe.explain.naming import chain_to
from torchleak.probe.explain.roots import find_roots
from torchleak.probe.explain.windows import python_frames
from torchleak.probe.failure import is_out_of_memory
from torchleak.probe.meter import collect
from torchleak.probe.objects import (
    inspecting,
    is_tensor,
    storages,
    tensor_kind,
)
from torchleak.probe.observers import Release, Setting
from torchleak.probe.sampler import Counter
from torchleak.protocol.findings import Pin, Pins, Tensors
from torchleak.protocol.messages import Progress, Stopped


class Inspector:
    def __init__(self, setting: Setting) -> None:
        self._channel, self._device = setting.channel, setting.device
        self._last_step: int = setting.task.marks[-1]
        start_recording(setting.channel)

    def tick(self, counter: Counter, release: Release | None = None) -> bool:
        if counter.step >= self._last_step:  # while the step's output is alive
            self._report()
        self._channel.send(Progress())
        if release:
            release()
        collect()
        self._device.empty_cache()
        return True

    def finish(self, stopped: Stopped) -> NoReturn:
        self._report()

    def notice(self, error: BaseException) -> None:
        if is_out_of_memory(error):
            self._report(error)

    def _report(self, error: BaseException | None = None) -> NoReturn:
        collect()
        self._device.empty_cache()
        with inspecting():
            graph = Graph(find_roots(error))
            tensors = {
                address: Tensors(*tensor_kind(item), 0, chain_to(graph, index))
                for index, item in reversed(list(enumerate(graph.objects)))
                if is_tensor(item)
                for address, _ in storages(item)
            }
        pins = []
        for total, blocks in live_blocks():
            used = sum(size for _, size, _ in blocks)
            for address, size, stack in blocks if used < total else ():
                stranded = (total - used) * size // used
                pins.append(Pin(python_frames(list(stack)), stranded, tensors.get(address)))
        self._channel.close(Pins(pins))
