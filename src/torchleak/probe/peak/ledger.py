"""A device's blocks on one clock, which counts allocations and frees."""

from __future__ import annotations

import math
import re
import sys
import threading
from bisect import bisect_right
from collections import Counter, defaultdict
from functools import lru_cache
from itertools import takewhile
from types import FrameType
from typing import Any, Iterable, Iterator, NamedTuple, Tuple

import torch

from torchleak.probe.internals import next_node_number, without_torch_overrides
from torchleak.probe.observers import Setting
from torchleak.probe.origin import frame_at, origin_of
from torchleak.probe.peak.purposes import Purpose
from torchleak.protocol.findings import Frame
from torchleak.protocol.peak import Doubt, Phase

ALIVE = sys.maxsize
BACKWARD_HOOK = "backward_with_phases"
"""The name of the probe's function around a backward pass."""
TORCH = tuple(map(int, re.findall(r"\d+", str(torch.__version__))[:2]))
Call = Tuple[str, str, int]
"""A function, its file and a line."""
# A block may have several roles: a weight is also saved for backward. The later in this list wins.
_ROLES = (None, "output", "activations", "buffers", "optimizer", "gradients", "parameters")
_NODES_REMEMBERED = 100_000
# A tensor with padded rows still gives its block a shape.
_LEAST_SHARE_OF_A_BLOCK = 0.9


class Context(NamedTuple):
    """What the program is doing."""

    phase: Phase = "setup"
    module: str | None = None
    site: Frame | None = None
    """For a thread with no line of the user's, such as a device's backward pass."""
    operator: str | None = None
    """The node of autograd's graph that is running."""
    forward_site: Frame | None = None
    """The line that made that node."""


class TensorLabel(NamedTuple):
    address: int
    shape: tuple[int, ...] | None
    """None for a block that was seen only through views, such as a bucket of gradients."""
    size: int
    dtype: Any
    role: str | None
    module: str | None
    device: int


class Block:
    __slots__ = ("born", "context", "died", "label", "purpose", "site", "size")

    def __init__(self, size: int, born: int, site: Frame | None, context: Context) -> None:
        self.size, self.born, self.died = size, born, ALIVE
        self.site, self.context = site, context
        self.label: TensorLabel | None = None
        self.purpose: Purpose | None = None

    @property
    def role(self) -> str | None:
        return self.label.role if self.label else None

    def note(self, label: TensorLabel) -> None:
        """Any view gives the block its role. Only a tensor that fills it gives its shape."""
        known = self.label
        if not _LEAST_SHARE_OF_A_BLOCK * self.size <= label.size <= self.size:
            label = label._replace(shape=None)
        if known is None:
            self.label = label
            return
        outranks = _ROLES.index(label.role) > _ROLES.index(known.role)
        first, second = (label, known) if outranks else (known, label)
        if label.role == known.role and label.shape is None and label.module != known.module:
            first = first._replace(module=None)  # several modules share it
        if first.shape is None and second.shape is not None:
            first = first._replace(shape=second.shape, dtype=second.dtype)
        self.label = first


class DeniedRequest(NamedTuple):
    block: Block
    """It was never allocated."""
    allocated: int
    reserved: int
    free: int


class ForwardSites:
    """The line that made each node of autograd's graph. torch numbers the nodes in order."""

    def __init__(self) -> None:
        self._next_number = next_node_number.get()
        self._thread = threading.get_ident()  # each has numbers of its own
        self._ends: list[int] = []
        self._sites: list[Frame | None] = []

    def note(self) -> None:
        """The nodes that were made since the last call belong to the line that is running."""
        if self._next_number and threading.get_ident() == self._thread:
            number = self._next_number()
            if not self._ends or number > self._ends[-1]:
                if len(self._ends) > 2 * _NODES_REMEMBERED:
                    del self._ends[:_NODES_REMEMBERED], self._sites[:_NODES_REMEMBERED]
                self._ends.append(number)
                self._sites.append(site_of(calls_from(sys._getframe())))

    def of(self, node: Any) -> Frame | None:
        if not self._ends or threading.get_ident() != self._thread:
            return None
        # The nodes of Python's functions have no number before torch 2.2.
        index = bisect_right(self._ends, getattr(node, "_sequence_nr", lambda: ALIVE)())
        return self._sites[index] if index < len(self._sites) else None


class Ledger:
    """Subclasses fill it. Where a device gives only totals, it has no blocks."""

    device_type = "cpu"
    index = 0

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
        self.peak = 0
        """`peak` is the device's own figure, which has the rounding that `highest` lacks."""
        self.reserved: int | None = None
        self.device_size: int | None = None
        self.has_expandable_segments = False
        self.marks: dict[str, list[int]] = defaultdict(list)
        """The times at which each kind of thing happened, such as the end of a step."""
        self.forward_sites = ForwardSites()
        self._made: Counter[Phase] = Counter()
        self._largest = 0

    def parts(self) -> list[Ledger]:
        """One for each device in use. These have the blocks and the totals."""
        return [self]

    def fullest(self) -> Ledger:
        return max(self.parts(), key=lambda part: (bool(part.denial), max(part.peak, part.highest)))

    def mark(self, name: str) -> None:
        self.marks[name].append(self.now())

    def bytes_made(self) -> Counter[Phase]:
        """All that was ever allocated in each phase."""
        return sum((part._made for part in self.parts()), Counter())

    def take_largest_block(self) -> int:
        """The size of the largest since the last call."""
        largest = max(part._largest for part in self.parts())
        for part in self.parts():
            part._largest = 0
        return largest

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
                    is_fake = type(local).__name__ == "FakeTensor"  # its address gives a warning
                    if not is_fake and (device := local.device).type == self.device_type:
                        address, shape = self._address(local), tuple(map(int, local.shape))
                        size, dtype = math.prod(shape) * local.element_size(), local.dtype
                        labels.append(
                            TensorLabel(address, shape, size, dtype, role, module, device.index)
                        )
                except Exception:  # None, or a sparse or nested tensor
                    continue
        if labels:
            self.apply(labels)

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

    def apply(self, labels: list[TensorLabel]) -> None:
        for label in labels:
            if block := self.live.get(label.address):
                block.note(label)

    def _allocate(self, address: int, size: int, site: Frame | None, context: Context) -> None:
        self._end(address)
        self.clock += 1
        block = self.live[address] = Block(size, self.clock, site, context)
        self.blocks.append(block)
        self.level += size
        self._made[context.phase] += size
        self._largest = max(self._largest, size)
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
            return _frame(call)
        if origin == "library" and otherwise is None:
            otherwise = _frame(call)
    return otherwise


def site_in(context: Context, innermost_first: Iterable[Call]) -> Frame | None:
    """In backward it is the forward line, unless a line of the user's runs inside the node."""
    if context.forward_site is None:
        return site_of(innermost_first, context.site)
    inside = takewhile(lambda call: call[0] != BACKWARD_HOOK, innermost_first)
    return site_of(inside, context.forward_site)


@lru_cache(maxsize=None)
def _frame(call: Call) -> Frame:
    return frame_at(*call)
