"""What `explain` finds. The field names are those of its JSON."""

from typing import Any, Literal

import msgspec

from torchleak.protocol.findings import Cycle, Frame, LiveHolder, Tensors

Kind = Literal["user", "library", "cycle", "native", "mixed", "fragmentation", "none", "unknown"]


class Stack(msgspec.Struct, frozen=True):
    frames: tuple[Frame, ...]
    """Outermost first."""
    size: float
    """Bytes a step; for fragmentation, bytes stranded."""


class AllocationSite(msgspec.Struct, kw_only=True):
    file: str
    line: int
    function: str
    source: str
    in_user_code: bool
    counter: str
    stack: tuple[Frame, ...]
    """The one that keeps most, outermost first."""


class LeakSite(AllocationSite, kw_only=True):
    bytes_per_step: int = 0
    stranded_bytes: int | None = None
    share: float
    """Of what the untraced run measured in this counter."""


class LiveSite(AllocationSite, kw_only=True):
    bytes: int


class LeakHolder(msgspec.Struct, kw_only=True):
    kind: Literal["user", "library"]
    scope: str
    chain: list[str]
    file: str | None = None
    line: int | None = None
    """Of the statement that keeps the memory, where it was seen to."""
    source: str | None = None
    alike: int
    """Further holders that are counted with this one, such as the same table in other layers."""
    bytes_per_step: int
    share: float
    released: bool
    """Whether letting go of it gave the memory back."""
    graph_nodes_per_step: float
    same_graph: list[str]
    """Other variables with the same autograd graph behind them."""


class Conclusion(msgspec.Struct):
    kind: Kind
    summary: str
    evidence: list[str] = []
    shares: dict[str, float] = {}


class Remedy(msgspec.Struct):
    mistake: str
    advice: str


class KnownLeak(msgspec.Struct):
    scenario: str
    title: str
    fixed: str | None
    """The first later release that was measured without it."""
    workaround: str
    later_fault: str | None = None
    """What the same work has from `fixed` on, such as `a cycle on 2.6.0 to 2.16.0`."""


class Explanation(msgspec.Struct, kw_only=True):
    conclusion: Conclusion
    process: dict[str, Any] | None = None
    """The one that was looked into, as the verdict's `processes` has it."""
    sites: list[LeakSite] = []
    explained_share: float | None = None
    tensors: list[Tensors] = []
    holders: list[LeakHolder] = []
    cycles: list[Cycle] = []
    known: list[KnownLeak] = []
    remedies: list[Remedy] = []
    missing: list[str] = []
    """What could not be found out, and why."""
    stacks: list[Stack] = []
    """For the flame graph; not in the JSON."""


class Inventory(msgspec.Struct, kw_only=True):
    """What is alive at one point."""

    scenario: str
    device: str
    torch: str | None
    file: str | None
    line: int | None
    """None at the program's end."""
    raised: str | None
    process: dict[str, Any]
    device_allocated_bytes: int | None
    device_reserved_bytes: int | None
    holders: list[LiveHolder]
    sites: list[LiveSite]
    notes: list[str]
    missing: list[str]


class RunningInventory(Inventory, kw_only=True):
    """What is alive now, in a process that goes on."""

    seconds_since_last_look: float | None
