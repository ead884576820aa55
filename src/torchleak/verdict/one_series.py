"""Judges one series: subtracts what is harmless, and runs every detector on the rest."""

from __future__ import annotations

from dataclasses import replace
from typing import Iterable, Iterator

from torchleak.trace.counters import BYTE_COUNTERS, COUNTERS, live_bytes
from torchleak.trace.model import ProcessTrace, Series, Trace
from torchleak.trace.steps import TICKS_PER_SECOND
from torchleak.verdict import detectors
from torchleak.verdict import thresholds as limit
from torchleak.verdict.allowances import Unexplained, find_unexplained
from torchleak.verdict.copies import copy_rate, is_too_early_to_project
from torchleak.verdict.holes import find_holes
from torchleak.verdict.model import Allowance, Doubt, Fault, Plateau, Verdict
from torchleak.verdict.passes import (
    Kept,
    find_troughs,
    kept_between,
    kept_in_jumps,
    kept_in_troughs,
    select,
    usual_fall,
    without_a_last_jump,
)
from torchleak.verdict.trend import Shape, assess, late_gain, late_rate


def judge_series(trace: Trace, process: ProcessTrace, series: Series) -> Verdict:
    exhaustion = trace.ending.exhaustion
    verdict = Verdict(steps=series.steps, process=process, series=series, samples=series.samples)
    is_outer_loop = series.steps < limit.MIN_STEPS and _holds_other_steps(process, series)
    fewest = limit.WARM_UP_STEPS if exhaustion or is_outer_loop else limit.MIN_STEPS
    if min(series.steps, len(series.times) - 1) < fewest:
        shortfall = detectors.find_shortfall(series.step_kind, exhaustion) if exhaustion else ()
        return replace(verdict, faults=tuple(shortfall), doubts=(Doubt("few_steps"),))

    rest = find_unexplained(trace, process, series)
    troughs = find_troughs(rest.samples)
    kept = _what_is_kept(trace, process, series, rest, troughs, is_outer_loop)
    faults = [
        *_find_growth(process, series, rest, kept),
        *detectors.find_cycles(series),
        *detectors.find_stranded(series, exhaustion),
        *find_holes(process, series),
    ]
    doubts = list(_find_doubts(series, rest, kept))
    if trace.policy.tolerate and not exhaustion:
        most = trace.policy.tolerate / (TICKS_PER_SECOND if series.step_kind.is_by_the_clock else 1)
        faults, doubts = _beyond_tolerance(most, faults, doubts, rest, kept)
    if process.stop != "ended" and is_too_early_to_project(series.samples):
        copying = late_rate(series.samples["step"], series.samples["copied"])
        doubts.append(Doubt("rising", "children", copying))
    faults = gravest_first(faults)
    shown_by = kept.get(faults[0].counter) if faults else max(kept.values(), key=_has_rows)
    unseen = [each.trend.limit for name, each in kept.items() if name in BYTE_COUNTERS]
    return replace(
        verdict,
        faults=tuple(faults),
        doubts=tuple(doubts),
        plateau=detectors.find_growing_cache(series.samples) or _find_plateau(rest, kept),
        allowances=tuple(sorted(rest.allowances, key=lambda each: -each.rate)),
        detection_limit=max([*unseen, *(a.rate for a in rest.allowances if a.cause == "trickle")]),
        stranded=detectors.stranded_bytes(series.samples),
        let_go=usual_fall(live_bytes(series.samples), troughs),
        too_large=tuple(rest.too_large),
        samples=select(series.samples, shown_by.rows if shown_by else ()),
        unexplained=rest.samples,
    )


def gravest_first(faults: Iterable[Fault]) -> list[Fault]:
    """Holes go before the faults in the heap that they dwarf, since those are only their cause."""
    ordered = sorted(faults, key=lambda fault: fault.order)
    holes = [fault for fault in ordered if fault.evidence == "holes"][:1]
    others = [fault for fault in ordered if fault not in holes]
    is_dwarfed = (
        f.counter == "heap" and limit.HOLES_OVER_LIVE * f.rate < holes[0].rate for f in others
    )
    return [*holes, *others] if holes and all(is_dwarfed) else ordered


def _has_rows(kept: Kept) -> bool:
    return bool(kept.rows)


def _holds_other_steps(process: ProcessTrace, series: Series) -> bool:
    return series.step_kind.source == "loop" and any(
        other.steps >= 2 * limit.MIN_STEPS
        and series.step_kind.loop in [*other.step_kind.loop.outwards()]
        for other in process.series
        if other.step_kind.loop
    )


def _what_is_kept(
    trace: Trace,
    process: ProcessTrace,
    series: Series,
    rest: Unexplained,
    troughs: list[int],
    is_outer_loop: bool,
) -> dict[str, Kept]:
    steps, kept = series.samples["step"], {}
    # A run that was seen to its own end has had all of its jumps.
    goes_on = process.stop != "ended" and trace.policy.observer != "watch"
    for name, scale in rest.scales.items():
        values = rest.samples[name]
        if is_outer_loop:
            kept[name] = kept_between(steps, values, scale, range(1, len(steps)))
            continue
        found = kept_in_troughs(steps, values, scale, troughs)
        if found is None:
            found = Kept(assess(steps, values, scale))
            if found.trend.shape is not Shape.GROWING and not series.step_kind.is_repeated:
                found = kept_in_jumps(steps, values, scale, goes_on=goes_on) or found
                if process.stop == "ended" and trace.ending.how == "well":
                    found = without_a_last_jump(found, values)
        kept[name] = found
    # Each thread reserves a stack that it barely touches.
    if "threads" in kept and "mapped" in kept:
        threads, mapped = kept["threads"].trend.shape, kept["mapped"].trend.shape
        if threads is not Shape.FLAT and (threads, mapped) != (Shape.SETTLED, Shape.GROWING):
            del kept["mapped"]
    return kept


def _find_growth(
    process: ProcessTrace, series: Series, rest: Unexplained, kept: dict[str, Kept]
) -> list[Fault]:
    samples, step_kind = series.samples, series.step_kind
    found = {
        name: Fault("leak", name, each.evidence, step_kind, each.trend.rate, 0, each.trend.limit)
        for name, each in kept.items()
        if each.trend.shape is Shape.GROWING
    }
    if copying := copy_rate(samples):
        rate = copying + (found["children"].rate if "children" in found else 0)
        floor = COUNTERS["children"].floor
        found["children"] = Fault("leak", "children", "copies", step_kind, rate, 0, floor)
    # Growth that ends because the device is full has not stopped.
    if end := detectors.readings_until_full(samples, caught_errors(process)):
        for name, scale in rest.scales.items():
            trend = assess(samples["step"][:end], rest.samples[name][:end], scale)
            if "device" in scale.uses_up and trend.shape is Shape.GROWING:
                found[name] = Fault(
                    "leak", name, "device_filled", step_kind, trend.rate, 0, trend.limit
                )
    faults = sorted(found.values(), key=lambda f: (f.counter not in BYTE_COUNTERS, -f.rate))
    if faults and detectors.is_uncollected_garbage(samples, faults[0].counter, faults[0].rate):
        return [replace(fault, kind="cycle", evidence="collector_off") for fault in faults]
    return faults


def caught_errors(process: ProcessTrace) -> int:
    """A step that is refused its memory may never end, so any series may have the last count."""
    return max(series.samples.get("refusals", [0])[-1] for series in process.series)


def _find_doubts(series: Series, rest: Unexplained, kept: dict[str, Kept]) -> Iterator[Doubt]:
    for name in _largest_first(kept, Shape.UNSURE):
        each = kept[name]
        if each.evidence != "steady":
            yield Doubt("jump" if each.evidence == "jumps" else "few_passes", name, each.last_gain)
            continue
        shown = select(rest.samples, each.rows)
        rate = late_gain(shown["step"], shown[name]) / (shown["step"][-1] / 2)
        is_trickle = name == "heap" and rate <= limit.TRICKLE_BYTES
        if is_trickle and series.steps >= limit.TRICKLE_STEPS and not series.step_kind.is_repeated:
            rest.allowances.append(Allowance("trickle", name, max(0, rate)))
        else:
            yield Doubt("rising", name, each.trend.rate)


def _beyond_tolerance(
    most: float, faults: list[Fault], doubts: list[Doubt], rest: Unexplained, kept: dict[str, Kept]
) -> tuple[list[Fault], list[Doubt]]:
    """Descriptors, threads and stranded memory are no bytes a step, so nothing covers them."""

    def covers(counter: str, rate: float) -> bool:
        if counter == "python_objects":
            return rate * limit.LARGEST_POOLED_OBJECT <= most
        return counter in BYTE_COUNTERS and 0 < round(rate) <= most

    passed = [f for f in faults if covers(f.counter, f.rate) and f.evidence != "device_filled"]
    rates = {doubt: kept[doubt.counter or ""].trend.rate for doubt in doubts}
    settled = [doubt for doubt in doubts if covers(doubt.counter or "", rates[doubt])]
    rest.allowances += [Allowance("tolerated", f.counter, f.rate, otherwise=f.kind) for f in passed]
    rest.allowances += [
        Allowance("tolerated", d.counter or "", rates[d], otherwise="unsure") for d in settled
    ]
    return [f for f in faults if f not in passed], [d for d in doubts if d not in settled]


def _find_plateau(rest: Unexplained, kept: dict[str, Kept]) -> Plateau | None:
    sizes = {
        name: kept[name].trend.gained
        for name in _largest_first(kept, Shape.SETTLED)
        if kept[name].trend.gained > limit.SPARE_CAPACITY * rest.subtracted.get(name, 0)
    }
    for allowance in rest.allowances:
        if allowance.full_bytes:
            sizes[allowance.counter] = sizes.get(allowance.counter, 0) + allowance.full_bytes
    counter = max(sizes, key=lambda name: (name in BYTE_COUNTERS, sizes[name]), default=None)
    return Plateau(counter, sizes[counter]) if counter else None


def _largest_first(kept: dict[str, Kept], shape: Shape) -> list[str]:
    """Any counter of bytes goes before a count."""
    names = (name for name, each in kept.items() if each.trend.shape is shape)
    return sorted(names, key=lambda name: (name not in BYTE_COUNTERS, -kept[name].trend.rate))
