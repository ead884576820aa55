"""What a sweep is asked for, and how much of it is still to be measured."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from torchleak.history.entries import Place, comparable
from torchleak.measuring.archive import Archive
from torchleak.measuring.conditions import is_of_this_system
from torchleak.measuring.devices import why_absent
from torchleak.measuring.request import Request
from torchleak.measuring.results import unsupported
from torchleak.records.machine import operating_system
from torchleak.records.model import Entry, Key, Record, Timing, best, of_latest_builds
from torchleak.records.privacy import anonymous
from torchleak.releases.builds import Build
from torchleak.releases.table import available_versions, newest, version_key
from torchleak.targets.catalogue import IMPORT_TORCH, catalogue, catalogued
from torchleak.targets.target import DEVICES, Target

# Far enough apart to differ in their leaks, and all on Python 3.11.
_EARLIER_DEFAULTS = ("2.1.2", "2.8.0")

T = TypeVar("T", bound=str | Build)


@dataclass(frozen=True)
class Scope:
    targets: Sequence[Target]
    devices: Sequence[str] = ()
    """Empty means all that are there."""
    verdicts: bool = True
    timings: bool = True
    time_all: bool = False
    again: bool = False
    is_bare_run: bool = False
    """Only each scenario's first case is timed, and briefly. Known leaks are only confirmed."""
    taken: frozenset[tuple[Key, str]] = frozenset()
    """The key and date of what this sweep took in an earlier attempt. `again` spares those."""

    def has_taken(self, entry: Entry) -> bool:
        return (entry.key, entry.date) in self.taken


@dataclass(frozen=True)
class HostFacts:
    """What the computer that measures says of itself, for one release."""

    system: str
    absent: dict[str, str | None]
    """For each device, why it is not there."""


@dataclass(frozen=True)
class SweepProgress:
    """A measurement that has just been stored, and its place among its release's."""

    release: str
    number: int
    total: int
    entry: Entry


@dataclass
class Plan:
    """One release's share. Results move from the `to_` lists to `entries` as they come."""

    torch: str | Build
    machine: str
    to_judge: list[Request] = field(default_factory=list)
    to_time: list[Request] = field(default_factory=list)
    lacking_peaks: dict[Key, Timing] = field(default_factory=dict)
    """The stored timings of those `to_time` whose time stands."""
    entries: list[Entry] = field(default_factory=list)
    known_failures: set[tuple[type, Key, str]] = field(default_factory=set)
    reused: int = 0
    measured: int = 0
    measured_earlier: int = 0
    """The part of `measured` that an earlier attempt took."""
    failure: str | None = None
    """Why the release could not be installed."""
    unfinished: str | None = None
    """Why its job on a cluster was given up."""

    @property
    def release(self) -> str:
        return str(self.torch)

    @property
    def devices_needed(self) -> list[str]:
        wanted = {request.device for request in (*self.to_judge, *self.to_time)}
        return [device for device in DEVICES if device in wanted]

    @property
    def records(self) -> list[Record]:
        return [entry for entry in self.entries if isinstance(entry, Record)]

    @property
    def timings(self) -> list[Timing]:
        return [entry for entry in self.entries if isinstance(entry, Timing)]

    def add(self, entry: Entry) -> SweepProgress:
        self.entries.append(entry)
        self.measured += 1
        total = self.measured_earlier + len(self.to_judge) + len(self.to_time)
        return SweepProgress(self.release, self.measured, total, entry)

    def reuse(self, entry: Entry, scope: Scope) -> None:
        self.entries.append(entry)
        if scope.has_taken(entry):
            self.measured += 1
            self.measured_earlier += 1
        else:
            self.reused += 1

    def should_store(self, entry: Entry) -> bool:
        """A failure is tried again on every run, but stored once."""
        return _signature(entry) not in self.known_failures


def default_releases() -> list[str]:
    earlier = [version for version in _EARLIER_DEFAULTS if version in available_versions()]
    return list(dict.fromkeys([*earlier, newest()]))


def default_anchor(torches: Sequence[str | Build]) -> str:
    """Chosen before sharding, so that shards agree. The middle one has most APIs, old and new.

    It is always an official release, which can be had again when the next one is timed.
    """
    if releases := [each for each in torches if isinstance(each, str)]:
        return releases[len(releases) // 2]
    earlier = [v for v in available_versions() if version_key(v) <= version_key(str(torches[0]))]
    return earlier[-1] if earlier else newest()


def shard_of(releases: Sequence[T], index: int, count: int) -> list[T]:
    """Every `count`th release, counting from 1, so that every shard gets old releases and new."""
    return list(releases[index - 1 :: count])


def choose_targets(names: Sequence[str]) -> list[Target]:
    if not names:
        return [*catalogue(), IMPORT_TORCH]
    return [
        IMPORT_TORCH if name == IMPORT_TORCH.name else catalogued(name)
        for name in dict.fromkeys(names)
    ]


def this_host(release: str | Build) -> HostFacts:
    return HostFacts(
        operating_system(), {device: why_absent(device, release) for device in DEVICES}
    )


def plan_releases(
    archive: Archive,
    releases: Sequence[T],
    scope: Scope,
    host_for: Callable[[T], HostFacts] = this_host,
) -> list[Plan]:
    """Installs nothing."""
    timings = timings_on_scale(archive, scope)
    return [_plan_release(archive, r, scope, host_for(r), timings) for r in releases]


def timings_on_scale(archive: Archive, scope: Scope) -> dict[Place, Timing]:
    """The stored timings that are on their series' scale."""
    stored = archive.history.load(archive.machine) if scope.timings else []
    timings = comparable(stored, {target.name: target for target in scope.targets})
    return {timing.key[:4]: timing for timing in timings}


def _plan_release(
    archive: Archive,
    torch: str | Build,
    scope: Scope,
    host: HostFacts,
    timings: Mapping[Place, Timing],
) -> Plan:
    def counts(entry: Entry) -> bool:
        may_reuse = not scope.again or scope.has_taken(entry)
        return may_reuse and is_of_this_system(entry, host.system) and entry.build_id == build_id

    release, build_id = str(torch), torch.id if isinstance(torch, Build) else ""
    plan = Plan(torch, archive.machine)
    stored = list(filter(counts, of_latest_builds(archive.resumable(release))))
    records = best(stored, Record)
    plan.known_failures = {_signature(entry) for entry in stored if not entry.has_value}
    absent = {device: host.absent[device] for device in scope.devices or DEVICES}
    for request in _requests(scope.targets, absent):
        key, target = request.key(release), request.target
        judged = scope.verdicts and target is not IMPORT_TORCH
        timed = scope.timings and target.has_timings_on(request.device)
        timed &= target.is_timed_by_default or scope.time_all
        timed &= not scope.is_bare_run or request.variant == target.default_variant
        if reason := absent[request.device]:
            if judged and scope.devices:
                plan.entries.append(unsupported(request, release, reason).record)
            continue
        if judged:
            if key in records and records[key].is_settled:
                plan.reuse(records[key], scope)
            else:
                plan.to_judge.append(request)
        if timed:
            timing = None if key.settings else timings.get(key[:4])
            if timing and timing.is_settled and counts(timing):
                if not timing.seconds or timing.resident_at_import_bytes is not None:
                    plan.reuse(timing, scope)
                    continue
                plan.lacking_peaks[key] = timing
            plan.to_time.append(request)
    # The import goes first: it leaves the bytecode that the other timings should start from.
    plan.to_time.sort(key=lambda request: request.target is not IMPORT_TORCH)
    return plan


def _signature(entry: Entry) -> tuple[type, Key, str]:
    return type(entry), entry.key, anonymous(entry).reason


def _requests(targets: Sequence[Target], devices: Iterable[str]) -> Iterator[Request]:
    for device in devices:
        for target in targets:
            if target.role_on(device):
                yield from (
                    Request(target, device, variant) for variant in target.variants or [None]
                )
