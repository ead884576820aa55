"""What is to be measured: a scenario of the catalogue, a scenario file, a script or a command."""

import linecache
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from torchleak.protocol.findings import Frame
from torchleak.protocol.jobs import Step

DEVICES = ("cpu", "cuda", "mps", "nullcuda")
SIZES = ("quick", "report")
_LONGEST_LINE = 160


@dataclass(frozen=True)
class Variant:
    role: str = "case"
    """`case`, `control` or `workaround`; or `model`, which is everyday work and no fault."""
    about: str = ""
    injected: bool = False
    """The scenario plants the fault itself, so no release is to blame."""
    figure: Literal["leak", "peak", "time"] = "leak"
    """Where a case's fault shows: in its verdict, or in a cost that some releases have raised."""
    belongs_to: tuple[str, ...] = ()
    """The cases that a control or a workaround is for. Empty means all."""
    warning: str = ""
    """What can go wrong for someone who copies it."""
    workaround: str = ""
    """Of a case: what `explain` advises for a program with that leak, where no variant shows it."""


@dataclass(frozen=True)
class Target:
    name: str
    path: Path
    kind: Literal["scenario", "script", "command"]
    source: str
    """Python text whose line numbers are those of the user's file."""
    version: str
    """Changes with the workload, not with its comments, layout or descriptions."""
    catalogued: bool = False
    doc: str = ""
    variants: Mapping[str, Variant] = field(default_factory=dict)
    sizes: Mapping[str, Any] = field(default_factory=dict)
    devices: Mapping[str, str] = field(default_factory=dict)
    """Device -> `home` or `control`. Empty means that it applies anywhere."""
    upstream: Mapping[str, Any] = field(default_factory=dict)
    report_size_on: tuple[str, ...] = ()
    timed: bool = False
    """It declares TIMED, as the five reports do."""
    timing_size: str = ""
    """A digest of its TIMING_SIZE, if it has one: the size at which time and peak are taken."""
    preload: tuple[str, ...] = ()
    """Slow imports that are made before the baseline is read, and shared between measurements."""
    arguments: tuple[str, ...] = ()
    """For a command, all of its words."""
    requirements: tuple[str, ...] = ()
    environment: Mapping[str, str] = field(default_factory=dict)
    """Variables that a scenario file sets, which must be in force before torch is imported."""
    step: Step = field(default_factory=Step)
    notes: tuple[str, ...] = ()

    @property
    def title(self) -> str:
        return self.doc.partition("\n")[0]

    @property
    def default_variant(self) -> str | None:
        return next(iter(self.variants), None)

    @property
    def is_model(self) -> bool:
        """Everyday work, which is there for its time and peak and comes from no report."""
        return any(variant.role == "model" for variant in self.variants.values())

    @property
    def is_timed_by_default(self) -> bool:
        has_cost = any(variant.figure != "leak" for variant in self.variants.values())
        return self.timed or self.is_model or has_cost

    def has_timings_on(self, device: str) -> bool:
        """On nullcuda a timing is only a peak, so it is taken only where the peak is the point."""
        raises_peak = any(variant.figure == "peak" for variant in self.variants.values())
        return device != "nullcuda" or self.is_model or raises_peak

    def source_line(self, frame: Frame) -> str:
        """Of any file. The target's own lines may differ from those on disk, as a notebook's do."""
        file, line = frame.file, frame.line
        own = self.source.split("\n")[line - 1 : line]
        text = "".join(own) if file == str(self.path) else linecache.getline(file, line)
        return (frame.source or text).strip()[:_LONGEST_LINE]

    def role_on(self, device: str) -> str | None:
        """`home`, `control`, or None where the target does not apply."""
        if not self.devices:
            return "home"
        return self.devices.get(device) or self.devices.get(torch_device(device))

    def default_size(self, device: str) -> str:
        return "report" if torch_device(device) in self.report_size_on else "quick"

    def timed_size(self, device: str) -> str:
        """As a timing's record names it."""
        is_own = self.uses_timing_size(device)
        return f"timing-{self.timing_size}" if is_own else self.default_size(device)

    def uses_timing_size(self, device: str) -> bool:
        """A model keeps its real size on a GPU."""
        is_real = self.is_model and self.default_size(device) == "report"
        return bool(self.timing_size) and not is_real


def torch_device(device: str) -> str:
    return "cuda" if device == "nullcuda" else device
