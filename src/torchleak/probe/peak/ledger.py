"""A device's blocks on one clock, which counts allocations and frees."""

from __future__ import annotations

import re
import sys
from functools import lru_cache
from types import FrameType
from typing import Any, Iterable, Iterator, NamedTuple, Tuple

import torch

from torchleak.probe.internals import without_torch_overrides
from torchleak.probe.observers import Setting
from torchleak.probe.origin import origin_of
from torchleak.protocol.findings import Frame
from torchleak.protocol.peak import Doubt, Phase

ALIVE = sys.maxsize
TORCH = tuple(map(int, re.findall(r"\d+", str(torch.__version__))[:2]))
Call = Tuple[str, str, int]
"""A function, its file and a line."""
# A block may have several roles: a weight is also saved for backward. The later in this list wins.
_ROLES = (None, "output", "activations", "buffers", "optimizer", "gradients", "parameters")


class Context(NamedTuple):
    """What the program is doing."""

    phase: Phase = "setup"
    module: str | None = None
    site: Frame | None = None
    """For a thread with no line of the user's, such as a device's backward pass."""


class TensorLabel(NamedTuple):
    address: int
    shape: tuple[int, ...]
    dtype: Any
    role: str | None
    module: str | None


class Block:
    __slots__ = ("born", "context", "died", "label", "site", "size")

    def __init__(self, size: int, born: int, site: Frame | None, context: Context) -> None:
        self.size, self.born, self.died = size, born, ALIVE
        self.site, self.context = site, context
        self.label: TensorLabel | None = None

    @property
    def role(self) -> str | None:
        return self.label.role if self.label else None


class DeniedRequest(NamedTuple):
    block: Block
    """It was never allocated."""
    allocated: int
    reserved: int
    free: int


class Ledger:
    """Subclasses fill it. Where a device gives only totals, it has no blocks."""

    device_type = "cpu"

    def __init__(self) -> None:
        self.blocks: list[Block] = []
        self.live: dict[int, Block] = {}
        self.clock = self.level = self.highest = 0
        self.top: Block | None = None
        """The block whose allocation reached the peak."""
        self.phases: dict[Phase, int] = {}
        self.context = Context()
        self.denial: DeniedRequest | None = None
        self.pinned: list[tuple[int, Block, int]] = []
        """Part-used segments: the free bytes, the largest live block, and the size."""
        self.doubts: set[Doubt] = set()
        self.snapshot: dict[str, Any] | None = None
        self.peak = self.other_devices = 0
        """`peak` is the device's own figure, which has the rounding that `highest` lacks."""
        self.reserved: int | None = None
        self.device_size: int | None = None
        self.has_expandable_segments = False

    def now(self) -> int:
        return self.clock

    def enter(self, context: Context) -> None:
        self.context = context

    def catch_up(self) -> None:
        """Brings the blocks and the totals up to date."""

    def after_step(self, setting: Setting) -> None:
        """Called when the step's output has been dropped."""

    def label(self, tensors: Iterable[Any], role: str | None = None) -> None:
        self.label_owned(((tensor, None) for tensor in tensors), role)

    def label_owned(self, tensors: Iterable[tuple[Any, str | None]], role: str | None) -> None:
        """Notes the shape and role of each tensor's block, and the module that owns it."""
        labels = []
        with without_torch_overrides():
            for tensor, module in tensors:
                try:
                    local = getattr(tensor, "_local_tensor", tensor)  # a DTensor's own shard
                    if local.device.type == self.device_type:
                        shape = tuple(map(int, local.shape))
                        labels.append(
                            TensorLabel(self._address(local), shape, local.dtype, role, module)
                        )
                except Exception:  # None, or a sparse, nested or fake tensor
                    continue
        if labels:
            self._apply(labels)

    def forget_all_but(self, spans: Iterable[tuple[int, int]]) -> None:
        spans = list(spans)
        self.blocks = [
            block
            for block in self.blocks
            if any(block.born <= end and block.died > start for start, end in spans)
        ]

    def _address(self, tensor: Any) -> int:
        # Without a storage object, whose reference would keep autograd from reusing a buffer.
        return int(tensor.data_ptr() - tensor.storage_offset() * tensor.element_size())

    def _apply(self, labels: list[TensorLabel]) -> None:
        for label in labels:
            block = self.live.get(label.address)
            if block and (not block.label or _ROLES.index(label.role) > _ROLES.index(block.role)):
                block.label = label

    def _allocate(self, address: int, size: int, site: Frame | None, context: Context) -> None:
        self._end(address)
        self.clock += 1
        block = self.live[address] = Block(size, self.clock, site, context)
        self.blocks.append(block)
        self.level += size
        if self.level > self.highest:
            self.highest, self.top = self.level, block
        if self.level > self.phases.get(context.phase, 0):
            self.phases[context.phase] = self.level

    def _free(self, address: int) -> None:
        self.clock += 1
        self._end(address)

    def _end(self, address: int) -> None:
        block = self.live.pop(address, None)
        if block:
            block.died = self.clock
            self.level -= block.size


def calls_from(frame: FrameType | None) -> Iterator[Call]:
    while frame:
        yield frame.f_code.co_name, frame.f_code.co_filename, frame.f_lineno
        frame = frame.f_back


def site_of(innermost_first: Iterable[Call], otherwise: Frame | None = None) -> Frame | None:
    """The innermost of the user's lines; failing that and `otherwise`, a library's."""
    for call in innermost_first:
        origin = origin_of(call[1])
        if origin == "user":
            return _frame(call, origin)
        if origin == "library" and otherwise is None:
            otherwise = _frame(call, origin)
    return otherwise


@lru_cache(maxsize=None)
def _frame(call: Call, origin: Any) -> Frame:
    return Frame(*call, origin)
