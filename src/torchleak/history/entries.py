"""Which stored entries are current, and which timings can be set against each other."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping

from msgspec.structs import replace

from torchleak.history.observation import Metric, Observation
from torchleak.records.model import TIMING_METHOD, Entry, Timing, best, of_latest_builds
from torchleak.releases.builds import is_named_rightly
from torchleak.targets.target import DEVICES, Target
from torchleak.trace.outcomes import METHOD

Place = tuple[str, str | None, str, str | None]
"""How a Key begins: scenario, variant, device and release."""


def converted(entry: Entry, targets: Mapping[str, Target]) -> Entry:
    """A timing by method 1 in today's form: one without an anchor, whose noise is unknown.

    That method timed one release after another, at the verdict's size.
    """
    target = targets.get(entry.scenario)
    is_old = isinstance(entry, Timing) and entry.method == 1
    if not (is_old and target and entry.size == target.default_size(entry.device)):
        return entry
    noise = {"interval": (0.0, math.inf), "resident_noise": math.inf}
    return replace(entry, method=TIMING_METHOD, size=target.timed_size(entry.device), **noise)


def why_left_out(entry: Entry, targets: Mapping[str, Target]) -> str | None:
    """None if it belongs in the history of today's catalogue."""
    if not (entry.is_standard and is_named_rightly(entry.torch or "", entry.build_id)):
        return "not of an official release or a known build, under the standard settings"
    is_timing = isinstance(entry, Timing)
    if entry.method != (TIMING_METHOD if is_timing else METHOD):
        return "stale, from another measuring method"
    target, device = targets.get(entry.scenario), entry.device
    if target and entry.workload != target.version:
        return "stale, from another version of their scenario"
    if target and entry.size != (target.timed_size if is_timing else target.default_size)(device):
        return "stale, from another size of their scenario"
    is_known = target and entry.variant in (target.variants or [None]) and device in DEVICES
    if not (target and is_known and target.role_on(device)):
        return "of a scenario, variant or device that the catalogue lacks"
    return None


def comparable(entries: Iterable[Entry], targets: Mapping[str, Target]) -> list[Timing]:
    """One machine's, with at most one for each release of a series, and each series on one scale.

    A scenario's timings without an anchor stand only until it has one with an anchor, and its
    resident peaks that count mapped files only until it has one that does not.
    """
    current = (converted(entry, targets) for entry in of_latest_builds(entries))
    timings = [t for t in current if isinstance(t, Timing) and not why_left_out(t, targets)]
    anchored = {timing.scenario for timing in timings if timing.anchor_seconds}
    chosen: list[Timing] = []
    for members in by_series(timings):
        scale = first_on_scale(members)
        if members[0].scenario in anchored:
            members = [t for t in members if not t.time or (scale and t.anchor == scale.anchor)]
        chosen += best((_rescaled(timing, scale) for timing in members), Timing).values()
    retaken = {t.scenario for t in chosen if t.resident_at_import_bytes is not None}
    return [
        replace(t, peak_resident_bytes=None)
        if t.counts_mapped_files and t.scenario in retaken
        else t
        for t in chosen
    ]


def first_on_scale(series: Iterable[Timing]) -> Timing | None:
    """The timing whose `anchor` and `anchor_seconds` are the scale of the whole series.

    It is the first against the anchor that the most releases have; of equal anchors, the latest.
    """
    timings = sorted((t for t in series if t.anchor and t.time), key=lambda timing: timing.date)
    releases = Counter(anchor for anchor, _ in {(t.anchor, t.torch) for t in timings})
    anchor = max((t.anchor for t in reversed(timings)), key=releases.__getitem__, default=None)
    return next((timing for timing in timings if timing.anchor == anchor), None)


def cost_timeline(series: Iterable[Timing], metric: Metric) -> dict[str, Observation]:
    """Each is `inconclusive` until it is held against another."""
    read = ((t.torch, t.time if metric == "time" else t.peak) for t in series)
    return {
        release: Observation("inconclusive", release=release, metric=metric, estimate=estimate)
        for release, estimate in read
        if release and estimate and estimate.has_known_noise
    }


def by_series(timings: Iterable[Timing]) -> Iterable[list[Timing]]:
    series = defaultdict(list)
    for timing in timings:
        series[timing.key[:3]].append(timing)
    return series.values()


def _rescaled(timing: Timing, scale: Timing | None) -> Timing:
    """Shards that were merged each began a scale of their own."""
    if not scale or not timing.time or timing.anchor_seconds == scale.anchor_seconds:
        return timing
    time = timing.time.scaled(scale.anchor_seconds / timing.anchor_seconds)
    return replace(timing, **Timing.fields_of(time), anchor_seconds=scale.anchor_seconds)
