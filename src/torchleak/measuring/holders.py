"""What is worth saying of the holders that one look has found, and of how they have grown."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from torchleak.protocol.findings import LiveHolder
from torchleak.protocol.looks import LEAST_OF_A_LIBRARY, LEAST_ON_HOST, Look
from torchleak.support.units import KIB, MIB

_DEVICE = "device_allocated"
_MOST_LISTED = 30
_LEAST_GROWTH = 4 * KIB
_ERROR_OF_A_SAMPLE = 0.1
_NOT_PYTHONS = {
    "cublas": "cuBLAS workspaces",
    "pinned_cache": "the pinned memory cache",
    "allocator_cache": "the allocator's cache",
    "native": "no Python owner",
}
_ADVICE = {
    "cycle": "It waits only for the cycle collector: gc.collect() frees it.",
    "cublas": "One is kept for each thread and stream that multiplies matrices, by design; "
    "CUBLAS_WORKSPACE_CONFIG sets their size.",
    "pinned_cache": "Page-locked host blocks are kept for reuse; torch._C._host_emptyCache() "
    "gives them back.",
    "allocator_cache": "It is reserved but free, and torch reuses it; empty_cache() gives back "
    "the segments that nothing pins.",
    "native": "C++ keeps it, as an extension, a CUDA graph or a compiled model may; the sites "
    "show where it was allocated.",
}
_NOT_REACHED = "not reached from a variable"
_MAY_BE_UNREACHED = (
    "It may be cuBLAS's workspace, a running operator's, garbage that gc.collect() frees, or C++'s."
)
_CUT_SHORT = "The look reached its limit of time or objects, so sizes are lower bounds."
_NOT_SEARCHED = "A sampled collection was not searched to its end, so a huge entry may be missing."


def limits_reached(look: Look) -> list[str]:
    if not look.is_whole:
        return [_CUT_SHORT]
    return [] if look.has_all_outsized else [_NOT_SEARCHED]


def with_torchs_own(holders: Iterable[LiveHolder], device: Mapping[str, int]) -> list[LiveHolder]:
    """With what the device has beyond them, and with names and advice for torch's caches."""
    found = list(holders)
    named = sum(each.bytes for each in found if each.counter == _DEVICE)
    if (rest := device.get(_DEVICE, 0) - named) >= MIB:
        found.append(LiveHolder("native", _DEVICE, rest))
    return [
        replace(
            each,
            chain=(_NOT_PYTHONS[each.kind],) if each.kind in _NOT_PYTHONS else each.chain,
            advice=_ADVICE.get(each.kind, each.advice),
        )
        for each in found
    ]


def is_sizeable(counter: str, size: int) -> bool:
    return size >= (1 if counter.startswith("device") else LEAST_ON_HOST)


def worth_listing(holders: Iterable[LiveHolder]) -> list[LiveHolder]:
    sizeable = (each for each in holders if is_sizeable(each.counter, each.bytes))
    return sorted(sizeable, key=lambda each: -each.bytes)


def holders_seen(look: Look, earlier: Look | None = None) -> list[LiveHolder]:
    """The largest, and those that have grown most since the `earlier` look. Largest first."""
    holders = _all_of(look)
    if earlier:
        _note_growth(holders, _all_of(earlier), (*earlier.cut_short, *look.cut_short))
        _doubt_new_entries(holders, earlier)
    listed = [each for each in worth_listing(holders) if not _is_a_librarys_table(each)]
    kept = {id(each) for each in (*listed[:_MOST_LISTED], *grown(listed)[:_MOST_LISTED])}
    return [each for each in listed if id(each) in kept]


def grown(holders: Sequence[LiveHolder]) -> list[LiveHolder]:
    """Most first. The allocator's cache comes and goes."""
    found = (h for h in holders if (h.grown_bytes or 0) > 0 and h.kind != "allocator_cache")
    return sorted(found, key=lambda holder: -(holder.grown_bytes or 0))


def _all_of(look: Look) -> list[LiveHolder]:
    cached = look.device.get("device_reserved", 0) - look.device.get(_DEVICE, 0)
    cache = LiveHolder("allocator_cache", "device_reserved", cached)
    holders = with_torchs_own([*look.holders, cache], look.device)
    for each in holders:
        if each.kind == "native":  # nothing was let go of, so its owner is not known
            each.chain, each.advice = (_NOT_REACHED,), _MAY_BE_UNREACHED
    return holders


def _note_growth(holders: list[LiveHolder], earlier: list[LiveHolder], cut: Sequence[str]) -> None:
    """Of several under one name, as in threads that run one function, the largest gets it all."""
    now, before = _by_name(holders), _by_name(earlier)
    gone = [each.bytes for key, each in before.items() if key not in now]
    for holder in sorted(holders, key=lambda each: -each.bytes):
        if whole := now.pop(key := _key(holder), None):
            has_moved = any(abs(size - whole.bytes) < _ERROR_OF_A_SAMPLE * size for size in gone)
            if key in before or not has_moved:
                is_whole = not cut if holder.kind == "native" else holder.kind not in cut
                holder.grown_bytes = _growth(before.get(key), whole, is_whole)


def _doubt_new_entries(holders: list[LiveHolder], earlier: Look) -> None:
    """An outsized entry that the earlier look did not reach may have been there all along."""
    sampled = tuple(each.chain[0] for each in earlier.holders if each.is_estimate)
    for each in () if earlier.has_all_outsized else holders:
        if each.grown_bytes == each.bytes and each.chain[0].startswith(sampled):
            each.grown_bytes = None


def _by_name(holders: Iterable[LiveHolder]) -> dict[tuple[str, ...], LiveHolder]:
    found: dict[tuple[str, ...], LiveHolder] = {}
    for each in holders:
        other = found.get(key := _key(each))
        found[key] = replace(each, bytes=each.bytes + other.bytes, entries=None) if other else each
    return found


def _key(holder: LiveHolder) -> tuple[str, ...]:
    """A function's variable is the same on whichever thread it runs."""
    return holder.counter, holder.scope.partition("()")[0], *holder.chain[:1]


def _growth(before: LiveHolder | None, now: LiveHolder, is_whole: bool) -> int | None:
    """Where sizes are not exact, the entries still are."""
    if before is None:
        return now.bytes if is_whole else None
    growth = now.bytes - before.bytes
    is_estimate = now.is_estimate or before.is_estimate
    if not is_whole or (is_estimate and abs(growth) < _ERROR_OF_A_SAMPLE * now.bytes):
        if not (now.entries and before.entries):
            return 0 if is_whole else None
        growth = round(now.bytes * (1 - before.entries / now.entries))
    return growth if abs(growth) >= _LEAST_GROWTH else 0


def _is_a_librarys_table(holder: LiveHolder) -> bool:
    is_small = holder.counter != _DEVICE and holder.bytes < LEAST_OF_A_LIBRARY
    return holder.kind == "library" and is_small and (holder.grown_bytes or 0) < LEAST_ON_HOST
