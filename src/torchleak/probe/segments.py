"""The CUDA caching allocator's segments, small enough to keep in a record."""

from __future__ import annotations

import itertools
from typing import Any

from torchleak.probe import allocator
from torchleak.protocol.messages import Segment

MAX_SEGMENTS = 24
MAX_BLOCKS = 48


def allocator_segments() -> list[Segment]:
    """The segments as they are now, those with the most free space first.

    Past the limits, neighbouring blocks are summed, and so are the last segments.
    """
    import torch

    has_segments = allocator.backend(torch.cuda) == "native"
    return summarise_segments(torch.cuda.memory_snapshot()) if has_segments else []


def summarise_segments(snapshot: list[dict[str, Any]]) -> list[Segment]:
    segments = [_entry(_blocks(segment), count=1) for segment in snapshot]
    segments.sort(key=lambda segment: (segment.allocated - segment.size, -segment.size))
    if len(segments) > MAX_SEGMENTS:
        rest = segments[MAX_SEGMENTS - 1 :]
        total = _summed([[segment.size, segment.allocated] for segment in rest])
        segments[MAX_SEGMENTS - 1 :] = [_entry([total], count=len(rest))]
    return segments


def _blocks(segment: dict[str, Any]) -> list[list[int]]:
    blocks = [
        [block["size"], block["size"] if block["state"] == "active_allocated" else 0]
        for block in segment["blocks"]
    ]
    if len(blocks) > MAX_BLOCKS:
        runs = itertools.groupby(blocks, key=lambda block: block[1] > 0)
        blocks = [_summed(list(run)) for _, run in runs]
    stride = max(1, -(-len(blocks) // MAX_BLOCKS))
    return [_summed(blocks[start : start + stride]) for start in range(0, len(blocks), stride)]


def _summed(blocks: list[list[int]]) -> list[int]:
    return [sum(size for size, _ in blocks), sum(allocated for _, allocated in blocks)]


def _entry(blocks: list[list[int]], count: int) -> Segment:
    size, allocated = _summed(blocks)
    return Segment(size, allocated, count, blocks)
