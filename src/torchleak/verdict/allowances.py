"""Subtracts growth that has a harmless cause from a series. What remains is unexplained."""

from __future__ import annotations

from bisect import bisect_right
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Iterator, Sequence

from torchleak.trace.counters import COUNTERS, CounterSpec, counters_in
from torchleak.trace.model import Census, ProcessTrace, Series, Trace, Weighed
from torchleak.trace.steps import TICKS_PER_SECOND
from torchleak.verdict import thresholds as limit
from torchleak.verdict.model import Allowance
from torchleak.verdict.trend import late_rate


@dataclass
class Unexplained:
    samples: dict[str, Sequence[int]]
    scales: dict[str, CounterSpec]
    """With floors that are raised by the error of what was subtracted."""
    allowances: list[Allowance] = field(default_factory=list)
    too_large: list[Allowance] = field(default_factory=list)
    subtracted: dict[str, float] = field(default_factory=dict)
    """From each counter's growth over the whole series."""

    def subtract(self, counter: str, amounts: Sequence[float], error: float) -> None:
        """`error` is in bytes a step."""
        if counter in self.scales:
            column = self.samples[counter]
            self.samples[counter] = [value - round(part) for value, part in zip(column, amounts)]
            self.subtracted[counter] = self.subtracted.get(counter, 0) + amounts[-1] - amounts[0]
            self.raise_floor(counter, error)

    def raise_floor(self, counter: str, floor: float) -> None:
        self.scales[counter] = replace(
            self.scales[counter], floor=max(self.scales[counter].floor, floor)
        )


def find_unexplained(trace: Trace, process: ProcessTrace, series: Series) -> Unexplained:
    rest = Unexplained(dict(series.samples), counters_in(series.samples))
    if not series.step_kind.is_repeated:
        rest.scales.pop("python_objects", None)  # a count cannot tell a leak from a program's log
    if series.step_kind.is_by_the_clock:
        for name, spec in rest.scales.items():
            slowest = limit.SLOWEST_BYTES if spec.is_bytes else limit.SLOWEST_COUNT
            rest.scales[name] = replace(spec, floor=slowest / TICKS_PER_SECOND)
    if trace.policy.observer == "watch":
        _subtract_ordinary(rest, series)
    _subtract_weighed(rest, trace, process, series)
    _subtract_segment_records(rest)
    return rest


def censuses_for(process: ProcessTrace, series: Series) -> list[Census]:
    """Those of the steps that were last weighed in the same outermost loop."""
    near = [c for c in process.censuses if c.step_kind.outermost == series.step_kind.outermost]
    return [census for census in near if census.step_kind == near[-1].step_kind]


def _subtract_weighed(
    rest: Unexplained, trace: Trace, process: ProcessTrace, series: Series
) -> None:
    censuses = censuses_for(process, series)
    weighed_in = process.series_of(censuses[-1].step_kind) if len(censuses) > 1 else None
    if weighed_in is None:
        return
    steps = weighed_in.samples["step"]
    places = [steps[max(0, bisect_right(weighed_in.times, time) - 1)] for time in series.times]
    per_own_step = (places[-1] - places[0]) / max(1, series.steps)
    cap = trace.policy.memory_cap
    largest = limit.PLATEAU_OVER_CAP * cap if cap else trace.machine_bytes
    for history in _histories(censuses):
        owner = history[-1][1]
        if owner.cause == "gathered":
            continue
        for counter in owner.amounts.keys() & rest.scales.keys():
            curve = _OwnersCurve(history, counter)
            most = {"log": limit.LOG_BYTES, "records": limit.RECORD_BYTES}.get(owner.cause)
            if not curve.is_worth_subtracting or (most and curve.rate > most):
                continue
            is_full = curve.is_full or 0 < curve.full <= curve.at(places[-1])
            rate = 0.0 if is_full else curve.rate * per_own_step
            allowance = Allowance(owner.cause, counter, rate, owner.name, owner.limit, curve.full)
            if owner.limit and (trace.ending.exhaustion or 0 < largest < curve.full):
                rest.too_large += [allowance] * (not is_full)
                continue
            amounts = list(map(curve.at, places))
            error = curve.error * per_own_step
            if is_full:  # its weight can be off by only so much in all, however long the run is
                error *= min(1, 2 * curve.full / max(1, curve.rate * places[-1]))
            if weighed_in is not series:
                error += limit.BORROWED_RATE_ERROR * rate
            rest.allowances.append(allowance)
            rest.subtract(counter, amounts, error)
            for name, spec in rest.scales.items():
                if spec.includes == counter:
                    rest.subtract(name, amounts, limit.COARSE_ERROR * rate)


def _histories(censuses: list[Census]) -> Iterator[list[tuple[int, Weighed]]]:
    """For each owner that two censuses saw: the step and its weight at each of them."""
    for key in dict.fromkeys(key for census in censuses for key in census.owners):
        history = [(c.step, c.owners[key]) for c in censuses if key in c.owners]
        # A container that has gone has let go of its entries. Logs are not always weighed.
        if len(history) > 1 and (key in censuses[-1].owners or not history[-1][1].limit):
            yield history


class _OwnersCurve:
    """What one owner holds at any step: straight between censuses, and level once it is full."""

    def __init__(self, history: list[tuple[int, Weighed]], counter: str) -> None:
        owners = [owner for _, owner in history]
        steps = [float(step) for step, _ in history]
        # What is let go later, such as a log of one epoch, was never a part of what stays.
        held = list(accumulate((o.amounts.get(counter, 0) for o in reversed(owners)), min))[::-1]
        last = owners[-1]
        if last.limit:  # a limit on entries says nothing of an entry that itself grows
            gains = zip(held, held[1:], owners, owners[1:])
            rises = ((now - was) * (new.length > old.length) for was, now, old, new in gains)
            held = list(accumulate(rises, initial=held[0]))
        self.is_full = 0 < last.limit <= last.length
        self.full = round(held[-1] / last.length * last.limit) if last.limit else 0
        if self.is_full:
            filled = next(i for i, owner in enumerate(owners) if owner.length >= last.limit)
            steps, held = steps[: filled + 1], held[: filled + 1]
            if filled > 1 and (pace := _slope(steps, held, filled - 1)):
                steps[-1] = min(steps[-1], steps[-2] + max(1, (held[-1] - held[-2]) / pace))
        self._steps, self._held = steps, held
        self.rate = _slope(steps, held, len(steps) - 1)
        is_dormant = last.limit and held[-1] - held[0] < COUNTERS[counter].evidence
        self.is_worth_subtracting = held[-1] > held[0] and not is_dormant
        # A rate that has just risen rose somewhere between two censuses, and may be higher still.
        speeding_up = self.rate - _slope(steps, held, len(steps) - 2) if len(steps) > 2 else 0.0
        weighing = self.rate * last.error / max(1, sum(last.amounts.values()))
        if last.cause == "records":
            weighing = self.rate * limit.RECORD_ERROR
        self.error = max(speeding_up, weighing * (counter != "device_allocated"))

    def at(self, step: float) -> float:
        index = min(max(1, bisect_right(self._steps, step)), len(self._steps) - 1)
        slope = _slope(self._steps, self._held, index)
        amount = self._held[index] + slope * (step - self._steps[index])
        return min(amount, self.full) if self.full else amount


def _slope(steps: Sequence[float], held: Sequence[int], end: int) -> float:
    return (held[end] - held[end - 1]) / max(1, steps[end] - steps[end - 1]) if end else 0.0


def _subtract_segment_records(rest: Unexplained) -> None:
    """Each segment that the device's allocator caches costs a little heap."""
    steps, segments = rest.samples["step"], rest.samples.get("segments")
    if not segments or len(steps) <= limit.MIN_STEPS or "heap" not in rest.scales:
        return
    rate = limit.HEAP_PER_SEGMENT * late_rate(steps, segments)
    heap, most = rest.samples["heap"], list(accumulate(segments, max))
    new = most[-1] - most[limit.WARM_UP_STEPS]
    gained = min(heap[-3:]) - heap[limit.WARM_UP_STEPS]
    if new and gained > 0:
        each = min(limit.HEAP_PER_SEGMENT, gained / new)
        rest.subtract("heap", [each * count for count in most], rate)
        rest.allowances.append(Allowance("segments", "heap", rate * each / limit.HEAP_PER_SEGMENT))


def _subtract_ordinary(rest: Unexplained, series: Series) -> None:
    """`watch` cannot weigh logs or collect garbage, so it allows what healthy programs gain."""
    steps, objects = series.samples["step"], series.samples.get("python_objects")
    half = max(0, bisect_right(steps, steps[-1] / 2) - 1)
    # The lowest of the last few readings, where there are enough.
    end = len(steps) - max(1, min(3, (len(steps) - half) // 4))
    late_steps = steps[end] - steps[half]
    if len(steps) < 3 or late_steps <= 0:
        return
    late_objects = max(0, min(objects[end:]) - min(objects[half:])) if objects else None
    for name, spec in rest.scales.items():
        column, fall = series.samples[name], series.deepest_falls.get(name, 0)
        allowed = max(limit.FALL_MARGIN * fall, _usual_gain(name, late_steps, late_objects))
        floor = min(column[half:])
        gain = min(column[end:]) - floor
        if gain <= allowed:
            has_warmed_up = floor - column[limit.WARM_UP_STEPS] > 2 * allowed
            rest.samples[name] = [min(value, floor) if has_warmed_up else 0 for value in column]
            if spec.is_bytes and gain > spec.floor * late_steps:
                rest.raise_floor(name, gain / late_steps)
                rest.allowances.append(Allowance("ordinary", name, gain / late_steps))


def _usual_gain(counter: str, steps: int, objects: int | None) -> float:
    """The most that a healthy program gains in that many steps, which left that many objects."""
    if not COUNTERS[counter].is_bytes:
        return limit.USUAL_HANDLES
    if counter != "heap":
        return 0 if "device" in COUNTERS[counter].uses_up else limit.USUAL_PAGES
    most_logged = limit.USUAL_LOG_BYTES * steps
    if objects is None:  # under PYTHONMALLOC=malloc
        return max(limit.USUAL_HEAP, most_logged)
    logs = min(most_logged, limit.BYTES_PER_LOGGED_OBJECT * (steps + objects))
    garbage = min(limit.MOST_UNCOLLECTED, limit.BYTES_PER_UNCOLLECTED_OBJECT * objects)
    return max(limit.USUAL_HEAP, min(limit.WARNING_BYTES, most_logged), logs, garbage)
