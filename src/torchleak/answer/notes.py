"""What a reader has to know beside the reason: what else was seen, and what was not."""

import os
from collections.abc import Iterator

from torchleak.answer.by_the_clock import is_by_the_clock, notes_by_the_clock
from torchleak.answer.reasons import (
    amount,
    describe_allowance,
    describe_overflow,
    describe_step,
    is_told_by_its_ending,
    option,
)
from torchleak.support.allocator_settings import with_expandable_segments
from torchleak.support.units import format_bytes
from torchleak.trace.counters import COUNTERS, Samples, live_bytes
from torchleak.trace.model import ProcessTrace, Series, Trace
from torchleak.verdict import thresholds as limit
from torchleak.verdict.copies import copy_rate
from torchleak.verdict.detectors import cached_bytes
from torchleak.verdict.holes import hole_rate, is_remedy, run_with_holes
from torchleak.verdict.model import Verdict
from torchleak.verdict.one_series import caught_errors
from torchleak.verdict.stages import current_stage
from torchleak.verdict.trend import keeps_rising, late_rate

MMAP_THRESHOLD = "MALLOC_MMAP_THRESHOLD_"
_OWN_HOST = ("heap", "mapped", "resident", "pinned")


def notes_on(trace: Trace, verdict: Verdict, counter: str | None) -> Iterator[str]:
    """`counter` is the one that the answer names."""
    process, series, observer = verdict.process, verdict.series, trace.policy.observer
    if process and is_by_the_clock(verdict):
        yield from (*notes_by_the_clock(verdict), *process.notes)
    elif process and series:
        yield from _about_steps(trace, verdict, process, series)
        yield from _about_other_findings(verdict, series)
        yield from _about_holes(process, series)
        if len(series.times) > limit.WARM_UP_STEPS + 1:
            if verdict.evidence != "holes":
                yield from _about_resident(series.samples, counter)
            yield from _about_device(verdict, series.samples, process)
            yield from _about_host(verdict, series.samples)
        yield from process.notes
    ending, is_checked = trace.ending, observer == "check"
    if ending.reason and not ending.exhaustion and not is_told_by_its_ending(trace, verdict):
        yield f"It ended early: {ending.reason}."
    has_run_out = ending.exhaustion and ending.exhaustion.resource != "descriptors"
    if is_checked and has_run_out and verdict.outcome != "leak":
        yield "`torchleak peak`, on the same program and device, shows what filled the memory."
    if is_checked and verdict.outcome in ("clean", "bounded"):
        unseen = format_bytes(verdict.detection_limit or 0)
        yield (
            f"This run could not have seen growth under {unseen} a step, a leak that starts after "
            f"step {verdict.steps:,}, or one that comes less than once in "
            f"{max(1, verdict.steps // 5):,} steps; --min-steps looks further."
        )


def _about_steps(
    trace: Trace, verdict: Verdict, process: ProcessTrace, series: Series
) -> Iterator[str]:
    if series.step_kind.source != "scenario":
        more = "; --step or --loop names another"
        if trace.policy.observer == "api":  # only a notebook's cell has its loops followed
            more = "" if series.step_kind.loop else ", inside the callable"
        yield f"A step is {describe_step(series.step_kind)}{more}."
    stage = current_stage(trace, process)
    loop = stage.loop if stage and process.stop != "ended" else None
    if loop and loop.before_loop:
        place = f"{os.path.basename(loop.file)}:{loop.line}"
        yield f"Not reached: the loops after the one at {place}; --loop LINE waits for one."
    elif loop and loop.has_sequel and series.step_kind.source == "loop":
        yield f"Not reached: the code after the loop on line {loop.line}; see --step."
    climb = verdict.build_up
    if climb and climb.overflows_in:
        if verdict.evidence != "epoch" and not trace.ending.exhaustion:
            yield f"No epoch ended, but {describe_overflow(trace, verdict)}."
    elif size := climb.size if climb else verdict.let_go:
        who = "; `torchleak explain` shows who holds it"
        who *= bool(climb) and trace.policy.observer == "check"
        yield f"About {format_bytes(size)} builds up in each pass and is then let go{who}."
    elif verdict.outcome == "leak" and series.passes == 1 and stage and stage.current_pass():
        advice = f"; raise {option(trace, 'budget')}, or shorten the epochs"
        yield (
            "No epoch ended, so memory that is let go at an epoch's end would look the same"
            f"{'' if trace.policy.observer == 'watch' else advice}."
        )
    for other in verdict.left_out:
        live, loop = live_bytes(other.samples), other.step_kind.loop
        if climb and climb.step_kind == other.step_kind:
            continue
        if len(live) > limit.MIN_STEPS and (gain := live[-1] - live[2]) >= limit.SIZEABLE:
            where = loop and f"in the loop at {os.path.basename(loop.file)}:{loop.line}"
            how = f"--loop {loop.line}" if loop else f"--step {other.step_kind.source}"
            yield (
                f"Memory grew by {format_bytes(gain)} {where or 'outside the training steps'}. "
                f"That is not counted, since it belongs to one phase of the run; {how} measures it."
            )


def _about_other_findings(verdict: Verdict, series: Series) -> Iterator[str]:
    for fault in verdict.faults[1:]:
        if fault.counter in COUNTERS and COUNTERS[fault.counter].includes in verdict.growth:
            continue  # the same memory, seen in lumps
        size = amount(fault.counter, fault.rate) if fault.rate else format_bytes(fault.size)
        step = (
            "a step"
            if fault.step_kind == series.step_kind
            else f"in {describe_step(fault.step_kind)}"
        )
        yield f"Also: {fault.kind} in {fault.counter}, {size} {step if fault.rate else 'stranded'}."
    for allowance in verdict.too_large:
        yield f"The {describe_allowance(verdict, allowance)}, which does not fit."
    if verdict.outcome != "clean":
        for allowance in verdict.allowances:
            is_told = allowance.cause in ("log", "tolerated") or (
                allowance.limit and verdict.faults
            )
            if is_told and allowance.is_notable:
                yield f"Not counted: {describe_allowance(verdict, allowance)}."


def _about_holes(process: ProcessTrace, series: Series) -> Iterator[str]:
    if not (found := run_with_holes(process, series)):
        return
    rate = hole_rate(found.samples)
    if remedy := next((run for run in process.plain_runs if is_remedy(run, rate)), None):
        left = late_rate(remedy.samples["step"], remedy.samples["rss"])
        tried = (
            f"Start the program with {MMAP_THRESHOLD}={remedy.mmap_threshold}: measured so, "
            f"resident memory grew by {format_bytes(left)} a step. Large allocations are slower "
            "with it."
        )
    else:
        tried = f"Setting {MMAP_THRESHOLD} was tried, and did not help."
    yield (
        f"{tried} To be rid of both the holes and the growth, keep no small tensor from each step: "
        "write results into one that is allocated up front."
    )


def _about_resident(samples: Samples, counter: str | None) -> Iterator[str]:
    steps, resident = samples["step"], samples.get("rss")
    if not resident or counter == "resident":
        return
    own = [name for name in _OWN_HOST if name in samples]
    start = min(len(steps) - 1, limit.WEIGHED_STEP + 1)  # past the dip that weighing a step causes
    gains = {name: min(samples[name][-3:]) - samples[name][start] for name in (*own, "rss")}
    amounts: dict[str, float]
    if keeps_rising(steps, resident, limit.RESIDENT):
        amounts = {name: late_rate(steps, samples[name]) for name in own}
        grown = late_rate(steps, resident)
        said = f"Resident memory grows by {format_bytes(grown)} a step"
    elif gains["rss"] >= limit.NOTABLE:
        amounts, grown = {name: gains[name] for name in own}, gains["rss"]
        said = f"Resident memory grew by {format_bytes(grown)}"
    else:
        return
    if amounts.get(counter or "", 0) >= grown / 2:
        return
    largest = max(amounts, key=amounts.__getitem__)
    if amounts[largest] >= grown / 2:
        yield f"{said}, which the host's {largest} counter accounts for."
    else:
        yield (
            f"{said}, which live memory does not account for: it is room that malloc keeps, or "
            "pages of an earlier allocation that are only now being used."
        )


def _about_host(verdict: Verdict, samples: Samples) -> Iterator[str]:
    if verdict.outcome == "leak" and samples.get("collector_off", [0])[-1]:
        yield (
            "The program has turned the cycle collector off, as gc.disable() does, so reference "
            "cycles count as growth."
        )
    copied, workers = max(samples.get("copied", [0])), max(1, *samples.get("processes", [0]))
    if copy_rate(samples) or copied >= limit.NOTABLE * workers:
        yield (
            f"Forked workers have copied {format_bytes(copied)} of their parent's memory "
            "(copy-on-write): reading a Python object writes its reference count, so each worker "
            "ends with its own copy of the dataset. Keep the data in a tensor, a numpy array that "
            "is not of dtype object, or an Arrow table, in place of a list or dict."
        )


def _about_device(verdict: Verdict, samples: Samples, process: ProcessTrace) -> Iterator[str]:
    if refusals := caught_errors(process):
        yield f"Out-of-memory errors on the device that the program caught: {refusals:,}."
    if "pinned" not in samples:
        return
    if "pinned" in verdict.growth:
        yield f"Pinned host memory grows by {format_bytes(verdict.growth['pinned'])} a step."
    elif samples["pinned"][-1] >= limit.NOTABLE:
        yield (
            f"{format_bytes(samples['pinned'][-1])} of host memory is pinned. PyTorch caches "
            "pinned blocks, and torch.cuda.empty_cache() does not give them back."
        )
    if "device_driver" in verdict.growth:
        yield (
            "This memory is taken outside PyTorch's allocator, by an extension or a library such "
            "as NCCL or cuDNN: nvidia-smi shows it, and torch.cuda.memory_allocated() does not."
        )
    cached = cached_bytes(samples) if "device_reserved" in samples else [0]
    at = cached.index(max(cached))
    if cached[at] - cached[min(limit.WARM_UP_STEPS, at)] >= limit.STRANDED_BYTES:
        kept = samples["stranded"][at] + samples["pooled"][at]
        setting = with_expandable_segments(str(process.details.get("allocator_settings", "")))
        yield (
            f"Reserved memory grew to {format_bytes(samples['device_reserved'][at])}, with "
            f"{format_bytes(samples['held'][at])} in tensors. The allocator can give back "
            f"{format_bytes(max(0, cached[at] - kept))} of it, on torch.cuda.empty_cache() or when "
            f"the device is full{', as has happened' if samples['flushes'][-1] else ''}."
            + (f" {setting} lets blocks of any size be reused." if setting else "")
        )
