"""The asv benchmarks that the catalogue implies, and where in a record each finds its value."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

from torchleak.measuring.request import Request
from torchleak.records.model import TIMING_METHOD, Entry, Record, Timing
from torchleak.support.estimate import RESIDENT_NOISE, Estimate
from torchleak.targets.catalogue import IMPORT_TORCH, catalogue
from torchleak.targets.target import DEVICES, Target
from torchleak.trace.outcomes import METHOD

_GPUS = tuple(device for device in DEVICES if device != "cpu")
_COMPUTING = tuple(device for device in DEVICES if device != "nullcuda")


Value = Estimate | float | None


@dataclass(frozen=True)
class Figure:
    name: str
    title: str
    kind: type[Record] | type[Timing]
    read: Callable[[Any], Value]
    devices: tuple[str, ...] = DEVICES

    @property
    def asv_type(self) -> str:
        prefix = self.name.partition("_")[0]
        return "peakmemory" if prefix == "peakmem" else prefix

    @property
    def metric(self) -> str:
        """The `Variant.figure` whose faults it shows."""
        return "time" if self.asv_type == "time" else "peak" if "peak" in self.name else "leak"


def host_peak(record: Record) -> Estimate | None:
    """A verdict's peak is read from resident memory, and has its noise."""
    peak = record.peak_host_bytes
    return None if peak is None else Estimate.around(peak, RESIDENT_NOISE)


def _timed(name: str, title: str, read: Callable[[Timing], Value]) -> Figure:
    return Figure(name, title, Timing, read, _COMPUTING)


_TIME, _RESIDENT = attrgetter("time"), attrgetter("resident_peak")
_LEAKED, _DEVICE_PEAK, _STRANDED = map(
    attrgetter, ("bytes_per_step", "peak_device_bytes", "stranded_bytes")
)
_SCENARIO_FIGURES = (
    Figure("track_leaked_bytes_per_step", "bytes leaked per step", Record, _LEAKED),
    Figure("track_peak_host_bytes", "host peak above baseline", Record, host_peak),
    Figure("track_peak_device_bytes", "device peak above baseline", Record, _DEVICE_PEAK, _GPUS),
    Figure("track_stranded_bytes", "stranded bytes", Record, _STRANDED, _GPUS),
    _timed("time_step", "time per step", _TIME),
    _timed("peakmem_steps", "resident peak above the imports", attrgetter("added_resident_peak")),
    Figure("track_peak_work_bytes", "peak of the work", Timing, attrgetter("work_peak")),
)
_IMPORT_FIGURES = (
    _timed("time_import", "time", _TIME),
    _timed("peakmem_import", "resident memory", _RESIDENT),
)
FIGURE_NAMES = tuple(figure.name for figure in (*_SCENARIO_FIGURES, *_IMPORT_FIGURES))


@dataclass(frozen=True)
class Benchmark:
    target: Target
    figure: Figure

    @property
    def name(self) -> str:
        # asv reads whatever follows a dash as the index of a parameter.
        return f"{self.target.name.replace('-', '_')}.{self.figure.name}"

    @property
    def version(self) -> str:
        if self.figure.kind is Timing:
            return f"{self.target.version}.{TIMING_METHOD}.{self.target.timing_size}".rstrip(".")
        return f"{self.target.version}.{METHOD}"

    @property
    def devices(self) -> list[str]:
        target, is_timed = self.target, self.figure.kind is Timing
        devices = filter(target.role_on, self.figure.devices)
        return [device for device in devices if not is_timed or target.has_timings_on(device)]

    @property
    def axes(self) -> dict[str, list[str]]:
        """The same on every machine and release, since asv passes parameters by position."""
        if self.target is IMPORT_TORCH:
            return {}
        variants = {"variant": list(self.target.variants)} if self.target.variants else {}
        return {**variants, "device": self.devices}

    def request(self, *values: str) -> Request:
        chosen = dict(zip(self.axes, values, strict=True))
        return Request(self.target, chosen.get("device", "cpu"), chosen.get("variant"))

    def requests(self) -> list[Request]:
        return [self.request(*values) for values in itertools.product(*self.axes.values())]

    def describe(self) -> dict[str, Any]:
        """Its entry in benchmarks.json."""
        return {
            "name": self.name,
            "pretty_name": f"{self.target.name}: {self.figure.title}",
            "code": f"{self.target.title}\n\n{self._command()}".strip(),
            "type": self.figure.asv_type,
            "unit": "seconds" if self.figure.asv_type == "time" else "bytes",
            "version": self.version,
            "param_names": list(self.axes),
            "params": [list(map(repr, values)) for values in self.axes.values()],
        }

    def value(self, entry: Entry | None) -> Value:
        """In asv's terms: NaN was skipped, and None failed."""
        if entry is not None and entry.has_value:
            return math.nan if (found := self.figure.read(entry)) is None else found
        return value_without_figure(entry)

    def shows(self, entry: Entry) -> bool:
        """Whether this entry of its scenario is a point on its graph."""
        fits = isinstance(entry, self.figure.kind) and entry.device in self.devices
        return fits and entry.has_value and self.figure.read(entry) is not None

    def _command(self) -> str:
        if self.figure.kind is Timing:
            return f"torchleak run --scenario {self.target.name} --timings-only"
        return f"torchleak check {self.target.name}"


def value_without_figure(entry: Entry | None) -> float | None:
    if isinstance(entry, Record) and entry.verdict == "error":
        return None
    return None if isinstance(entry, Timing) and not entry.is_skipped else float("nan")


def benchmarks_of(target: Target) -> list[Benchmark]:
    figures = _IMPORT_FIGURES if target is IMPORT_TORCH else _SCENARIO_FIGURES
    return [benchmark for figure in figures if (benchmark := Benchmark(target, figure)).devices]


def benchmarks() -> list[Benchmark]:
    return [each for target in (*catalogue(), IMPORT_TORCH) for each in benchmarks_of(target)]
