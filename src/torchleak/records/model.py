"""The stored form of a measurement. A change that old readers would misread raises FORMAT."""

import math
from collections.abc import Iterable
from operator import attrgetter, itemgetter
from statistics import median
from typing import Annotated, Any, Literal, NamedTuple, TypeVar

import msgspec

from torchleak.support.estimate import Estimate
from torchleak.trace.outcomes import CONCLUSIVE, Outcome

FORMAT = 1
TIMING_METHOD = 2
"""Timed in turns with an anchor. `history.entries.converted` reads the earlier method."""

# A line with a figure outside these is read as damaged.
_MOST = 1 << 53
Amount = Annotated[int, msgspec.Meta(ge=0, le=_MOST)]
Difference = Annotated[int, msgspec.Meta(ge=-_MOST, le=_MOST)]
Rate = Annotated[float, msgspec.Meta(ge=0, le=_MOST)]


class Key(NamedTuple):
    """Two records with one key measured the same thing."""

    scenario: str
    variant: str | None
    device: str
    torch: str | None
    workload: str
    method: int
    settings: str
    size: str


_KEY_FIELDS = attrgetter(*Key._fields)


class Entry(msgspec.Struct, kw_only=True, frozen=True, omit_defaults=True, tag_field="kind"):
    format: int
    method: int
    scenario: str
    variant: str | None
    size: str
    device: str
    torch: str | None
    workload: str
    date: str
    settings: str = ""
    """Empty for the standard conditions; otherwise a digest of what differed."""
    python: str | None = None
    numpy: str | None = None
    build: str | None = None
    build_id: str = ""
    """Of a build that is no official release."""
    os: str = ""
    reason: str = ""

    @property
    def key(self) -> Key:
        return Key._make(_KEY_FIELDS(self))

    @property
    def is_standard(self) -> bool:
        """Under the standard conditions, and of a torch that can be told from every other."""
        return not self.settings and (self.build != "external" or bool(self.build_id))

    @property
    def has_value(self) -> bool:
        raise NotImplementedError


class Record(Entry, kw_only=True, frozen=True, tag="verdict"):
    verdict: Outcome
    steps: Amount = 0
    bytes_per_step: Amount | None = None
    counter: str | None = None
    detection_limit_bytes: Amount | None = None
    stranded_bytes: Amount | None = None
    plateau_bytes: Difference | None = None
    resident_bytes_per_step: Amount | None = None
    peak_host_bytes: Difference | None = None
    peak_device_bytes: Difference | None = None
    growth: dict[str, Rate] = {}
    """Per step, for every counter that still grew at the end."""
    curve: list[tuple[Amount | Rate, Difference]] = []
    """At most 32 points of (step, growth of `counter` since the first step).

    For a process that was followed from outside, a second stands in for the step.
    """
    notes: list[str] = []
    details: dict[str, Any] = {}
    conditions: str = ""
    """For a user's program: a digest of its environment variables, inputs and system."""
    modules: list[str] = []
    """The paths that it read, listed or looked for, whose contents are part of that digest."""

    @property
    def has_value(self) -> bool:
        return self.verdict in CONCLUSIVE

    @property
    def is_settled(self) -> bool:
        """Whether measuring again would only repeat it. A failure may have been the machine's."""
        return self.has_value or (
            self.verdict == "unsupported" and bool(self.details.get("lacks_api"))
        )


class Timing(Entry, kw_only=True, frozen=True, tag="timing"):
    """Taken without the probe's allocator settings, which slow a step down."""

    seconds: list[Rate] = []
    """Per step, one for each turn: its ratio to the anchor's turn, times `anchor_seconds`."""
    interval: tuple[Rate, Rate] | None = None
    """Of their median, at 95%."""
    unsteady: bool = False
    anchor: str | None = None
    anchor_seconds: Rate = 0.0
    """What the anchor took when the series began."""
    peak_resident_bytes: Difference | None = None
    """Of the whole process, without mapped files."""
    resident_at_import_bytes: Amount | None = None
    """The part of it that the imports took. Without this, it counted mapped files too."""
    resident_noise: float = 0.01
    """As a share. Freed blocks are given back at once, but malloc's free lists vary."""
    peak_work_bytes: Amount | None = None
    """The device's peak; on cpu, of what the workload itself allocates."""
    peak_work_noise_bytes: Amount = 0
    lack: Literal["api", "device"] | None = None
    """What was missing, where that is why there is no value."""

    @staticmethod
    def fields_of(time: Estimate) -> dict[str, Any]:
        low, high, *samples = (float(f"{s:.4g}") for s in (time.low, time.high, *time.samples))
        return {"seconds": samples, "interval": (low, high), "unsteady": not time.is_steady}

    @property
    def time(self) -> Estimate | None:
        if not (self.seconds and self.interval):
            return None
        samples = tuple(self.seconds)
        return Estimate(median(samples), *self.interval, not self.unsteady, samples)

    @property
    def work_peak(self) -> Estimate | None:
        peak = self.peak_work_bytes
        return None if peak is None else Estimate.around(peak, self.peak_work_noise_bytes)

    @property
    def resident_peak(self) -> Estimate | None:
        peak, share = self.peak_resident_bytes or 0, self.resident_noise
        noise = round(peak * share) if math.isfinite(share) else share
        return Estimate.around(peak, noise) if peak else None

    @property
    def added_resident_peak(self) -> Estimate | None:
        """Above the imports, if their part was stored. It has the whole process's noise."""
        whole, imports = self.resident_peak, self.resident_at_import_bytes
        if whole is None or imports is None:
            return whole
        return Estimate.around(whole.value - imports, whole.high - whole.value)

    @property
    def counts_mapped_files(self) -> bool:
        """Its resident peak then followed the page cache, and compares with none that does not."""
        return self.peak_resident_bytes is not None and self.resident_at_import_bytes is None

    @property
    def peak(self) -> Estimate | None:
        """The work's own, which the process's would hide. The import does no work."""
        return self.work_peak or self.resident_peak

    @property
    def has_value(self) -> bool:
        peaks = self.peak_resident_bytes, self.peak_work_bytes
        return bool(self.seconds) or peaks != (None, None)

    @property
    def is_settled(self) -> bool:
        """Whether `run` need not take it again, as it must one that is on no anchor's scale."""
        is_on_scale = self.anchor_seconds or self.device == "nullcuda"  # which has no time
        return bool(self.has_value and is_on_scale) or self.lack == "api"

    @property
    def is_skipped(self) -> bool:
        """Whether something was missing, rather than that something failed."""
        return not self.build or self.lack is not None


E = TypeVar("E", bound=Entry)
_Name = TypeVar("_Name")


def best(entries: Iterable[Entry], kind: type[E]) -> dict[Key, E]:
    """The newest entry for each key, except that a skip or a failure never hides a value."""
    chosen: dict[Key, E] = {}
    for entry in entries:
        if isinstance(entry, kind):
            rival = chosen.get(entry.key)
            if rival is None or (entry.has_value, entry.date) >= (rival.has_value, rival.date):
                chosen[entry.key] = entry
    return chosen


def latest_builds(dated: Iterable[tuple[Any, _Name, str]]) -> dict[_Name, str]:
    """From each measurement's date, name and build: the build that a name stands for.

    It is the one that was measured last, and of equal dates the one that is given last.
    """
    of_builds = sorted((each for each in dated if each[2]), key=itemgetter(0))
    return {name: build_id for _, name, build_id in of_builds}


def of_latest_builds(entries: Iterable[E]) -> list[E]:
    """Where several builds have one version, only the one that was measured last counts."""
    entries = list(entries)
    latest = latest_builds((e.date, (e.torch, e.settings), e.build_id) for e in entries)
    return [e for e in entries if e.build_id == latest.get((e.torch, e.settings), "")]
