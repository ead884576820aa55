"""The one table of counters: what each measures, and how much movement in it means something."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal, Mapping, Sequence

from torchleak.support.units import KIB, MIB

Resource = Literal["host", "device", "descriptors"]
Samples = Mapping[str, Sequence[int]]
"""Columns of readings: `step`, `pass`, the counters, and what the probe reads beside them."""


@dataclass(frozen=True)
class Scale:
    """What counts as movement."""

    floor: float
    """The least growth per step."""
    evidence: float
    """The least total growth, over the second half of a run, that can be called a leak."""
    short_run_factor: int = 1
    """How much more it takes in a run too short to outlast Python's many 128-entry caches."""


@dataclass(frozen=True)
class CounterSpec(Scale):
    uses_up: tuple[Resource, ...] = ("host",)
    is_bytes: bool = True
    is_collected: bool = False
    """A garbage collection can lower it, and `freed_<name>` says by how much."""
    is_optional: bool = False
    """While it reads zero it is not in use, and must not raise the detection limit."""
    includes: str | None = None
    """An exact counter whose memory this one sees too, in lumps."""


def _count(*uses_up: Resource) -> CounterSpec:
    return CounterSpec(1 / 250, 3, uses_up=uses_up, is_bytes=False)


COUNTERS = {
    # malloc's smallest block is 32 B, so the smallest leak on every step is twice this floor.
    # Warm-up trickles in by a few KiB in all, which the evidence has to exceed.
    "heap": CounterSpec(16, 8 * KIB, 4, is_collected=True),
    "mapped": CounterSpec(16, 8 * KIB, 4, is_collected=True),
    # Pages move in lumps, and for reasons of the allocator's own.
    "resident": CounterSpec(16 * KIB, 8 * MIB, includes="heap"),
    "children": CounterSpec(4 * KIB, 2 * MIB, is_optional=True),
    "device_allocated": CounterSpec(4, KIB, uses_up=("device",), is_collected=True),
    # Metal's driver, whose memory is the host's as well.
    "device_driver": CounterSpec(
        4 * KIB, 128 * KIB, uses_up=("device", "host"), includes="device_allocated"
    ),
    # From outside: tensors, cached blocks and kernels together, as nvidia-smi shows them.
    "device_used": CounterSpec(4 * KIB, 8 * MIB, uses_up=("device",)),
    # Pinned blocks are powers of two.
    "pinned": CounterSpec(4 * KIB, 8 * MIB, is_optional=True),
    "descriptors": _count("descriptors"),
    "threads": _count("host"),
    "processes": _count("host"),
    "python_objects": CounterSpec(0.25, 128, uses_up=(), is_bytes=False),
}
BYTE_COUNTERS = {name: spec for name, spec in COUNTERS.items() if spec.is_bytes}
HOST_BYTES = tuple(name for name, spec in BYTE_COUNTERS.items() if "host" in spec.uses_up)
COLLECTED = tuple(name for name, spec in COUNTERS.items() if spec.is_collected)
# CUDA's driver loads kernels as they are first used, and its figure leaves the tensors out.
_CUDA_DRIVER = replace(COUNTERS["pinned"], uses_up=("device",))


def counters_in(samples: Samples) -> dict[str, CounterSpec]:
    specs = {**COUNTERS, "device_driver": _CUDA_DRIVER} if "pinned" in samples else COUNTERS
    return {
        name: spec
        for name, spec in specs.items()
        if name in samples and (not spec.is_optional or any(samples[name]))
    }


def live_bytes(samples: Samples) -> list[int]:
    """At each reading, on the host and the device together."""
    columns = (samples[name] for name in BYTE_COUNTERS if name in samples)
    return [sum(values) for values in zip(*columns)]
