"""Live device memory per stack, from the snapshots of PyTorch's CUDA allocator."""

from __future__ import annotations

from collections import defaultdict
from typing import Iterator, Tuple

from torchleak.probe.channel import Channel
from torchleak.probe.explain.host_trace import keep_backward_on_this_thread
from torchleak.probe.explain.windows import Windows, python_frames
from torchleak.probe.observers import Setting
from torchleak.protocol.findings import Frame, LiveStack, Trace
from torchleak.protocol.messages import Failed

Stack = Tuple[Tuple[str, str, int], ...]


class Inspector(Windows):
    def __init__(self, setting: Setting) -> None:
        super().__init__(setting)
        start_recording(setting.channel)
        self._live: list[dict[tuple[Frame, ...], int]] = []

    def mark(self) -> None:
        self._live.append(live_stacks())

    def report(self) -> Trace:
        stacks = [
            LiveStack("device_allocated", stack, [live.get(stack, 0) for live in self._live])
            for stack in dict.fromkeys(stack for live in self._live for stack in live)
        ]
        return Trace(self.marks, stacks)


def live_stacks() -> dict[tuple[Frame, ...], int]:
    live: dict[tuple[Frame, ...], int] = defaultdict(int)
    for _, blocks in live_blocks():
        for _, size, stack in blocks:
            live[python_frames(list(stack))] += size
    return live


def record_stacks(task: object = None) -> bool:
    """False before torch 1.13, whose allocator cannot."""
    import torch

    memory = getattr(getattr(torch, "cuda", None), "memory", None)
    record = getattr(memory, "_record_memory_history", None)
    if record is None:
        return False
    # Recording starts CUDA, so it waits until the program has.
    if torch.__version__ < (2, 1):
        torch.cuda._lazy_call(lambda: record(True))
    else:
        torch.cuda._lazy_call(lambda: record("state", context="state", stacks="python"))
    keep_backward_on_this_thread()
    return True


def start_recording(channel: Channel) -> None:
    if not record_stacks():
        channel.close(Failed("the allocator records no stacks before torch 1.13"))


def live_blocks() -> Iterator[tuple[int, list[tuple[int, int, Stack]]]]:
    """Each segment's size, and the address, size and stack of its live blocks."""
    import torch

    for segment in torch.cuda.memory_snapshot():
        address, blocks = segment["address"], []
        for block in segment["blocks"]:
            if block["state"] == "active_allocated":
                source = (block.get("history") or [block])[0]  # `history` until 2.0
                stack = tuple(
                    (frame["name"], frame["filename"], frame["line"])
                    for frame in source.get("frames", ())
                )
                blocks.append((address, block["size"], stack))
            address += block["size"]
        yield segment["total_size"], blocks
