"""A peak, in words and tables that the terminal and the page share."""

import os
from collections.abc import Iterator
from dataclasses import dataclass

from torchleak.measuring.peak_rule import LEAST_STEPS
from torchleak.peak.advice import EXPANDABLE, advise, pinned_segments
from torchleak.peak.largest import PLACEHOLDER, LargestSearch
from torchleak.peak.model import Peak, add_up, categories, highest_in_step
from torchleak.protocol.findings import Frame
from torchleak.protocol.peak import BlockGroup, Doubt, Moment, Phase, Profile
from torchleak.report.finding import run_name
from torchleak.report.lines import Lines, line
from torchleak.support.units import format_bytes

_ROWS_IN_A_TERMINAL = 6
_LONGEST_SOURCE = 100
CATEGORY_NAMES = {
    "parameters": "parameters",
    "gradients": "gradients",
    "optimizer": "optimizer's state",
    "activations": "activations, kept for backward",
    "temporaries": "temporaries, freed within the step",
    "other": "other: inputs, outputs, buffers, workspaces, rounding",
}
_PHASES: dict[Phase | None, str] = {
    "setup": "before any model is called",
    "forward": "in the forward pass",
    "backward": "in the backward pass",
    "optimizer": "in the optimizer's step",
    "evaluation": "in an evaluation pass",
    "step": "outside any model, backward pass or optimizer",
    None: "",
}
_DOUBTS: dict[Doubt, str] = {
    "read_back": "the program read values back from nullcuda and got zeros, so any branch or shape "
    "that follows from them is not real. Values that are only logged do no harm",
    "cudnn": "on a GPU, cuDNN would run its convolutions or RNNs, with other temporary memory than "
    "PyTorch's own kernels took here",
    "unimplemented": "it made calls that nullcuda does not implement, and they failed",
    "tensors_only": "on cpu it counts the tensors that operators return, and not a kernel's own "
    "scratch memory, Python's objects or the libraries",
    "sampled": "mps gives only totals, and they are read as each module begins and ends",
    "resident": "before torch 2.2, cpu gives only a total: how far resident memory rose after the "
    "import",
    "events_lost": "the allocator's history has gaps: the total is right, its parts may not be",
}


@dataclass(frozen=True)
class SizeRow:
    size: int
    text: str
    code: str = ""


def heading(peak: Peak) -> str:
    request = peak.request
    return run_name(request.target.name, request.variant, request.device, peak.torch)


def place(site: Frame | None) -> str:
    return f"{os.path.basename(site.file)}:{site.line}" if site else "no line of Python"


def headline(peak: Peak) -> str:
    if peak.profile is None:
        return "does not fit" if peak.fits is False else "error"
    size = f"peak {format_bytes(peak.profile.peak.allocated)}"
    if peak.is_error:
        return f"error, with the {size} so far"
    capacity = f" in {format_bytes(peak.room.capacity)}" if peak.room.capacity else ""
    fate = {True: f": fits{capacity}", False: f": does not fit{capacity}", None: ""}[peak.fits]
    return size + fate


def search_headline(search: LargestSearch) -> str:
    if search.largest is None:
        return f"no {PLACEHOLDER} from {search.low} to {search.high} fits"
    if search.largest == search.high:
        return f"largest {search.largest}: the top of the range fits, so a greater one may too"
    return f"largest {search.largest}: it was seen to fit, and {search.largest + 1} to fail"


def search_facts(search: LargestSearch) -> Iterator[str]:
    """Why the next number failed, if that was not for want of memory alone."""
    beyond = search.largest is not None and search.tries.get(search.largest + 1)
    for each in advise(beyond) if beyond else ():
        if each.kind == "expandable_segments":
            yield (
                f"The next failed only because {format_bytes(each.bytes)} was stranded in "
                f"part-used segments; search again with {EXPANDABLE}."
            )


def facts(peak: Peak) -> Iterator[str]:
    profile = peak.profile
    if peak.failure and not (profile and profile.refusal and peak.fits is False):
        yield peak.failure
    if profile is None:
        return
    if refusal := profile.refusal:
        held = refusal.moment.allocated
        yield (
            f"A request for {format_bytes(refusal.requested)} failed {_when(refusal.moment)}"
            f"{'' if peak.failure else ', and the program caught the error'}."
        )
        yield (
            f"Then {format_bytes(held)} was allocated, {format_bytes(refusal.reserved - held)} "
            f"more was reserved in part-used segments, and {format_bytes(refusal.free)} was free."
        )
    else:
        if profile.peak.phase:
            yield f"It comes {_when(profile.peak)}."
        if profile.reserved is not None:
            yield f"The allocator reserved up to {format_bytes(profile.reserved)} to hold it."
    if peak.room.context:
        yield (
            f"{format_bytes(peak.room.context)} of the capacity is set aside for a real device's "
            "context; --context changes that."
        )
    if len(peak.processes) > 1:
        each = (f"{_process(p)} {format_bytes(p.peak.allocated)}" for p in peak.processes)
        yield f"This is {_process(profile)}. Each process's own peak: {', '.join(each)}."


def reasons_to_doubt(peak: Peak) -> list[str]:
    return [_DOUBTS[doubt] for doubt in peak.profile.doubts] if peak.profile else []


def notes(peak: Peak) -> Iterator[str]:
    yield from peak.device_notes
    profile = peak.profile
    if profile is None:
        return
    if peak.was_stopped and peak.step_source:
        unseen = " No validation pass came in them." if peak.misses_validation else ""
        yield f"It was followed for {profile.steps:,} steps; --min-steps follows more.{unseen}"
    if profile.is_rising and profile.steps > LEAST_STEPS:
        yield "Each of the last steps ended with more memory; `torchleak check` says if it leaks."
    if peak.request.device.endswith("cuda") and not (profile.peak.phase or profile.refusal):
        yield "There are only totals: the parts need torch 2.1 or later, and its native allocator."
    if profile.other_devices:
        yield f"This is the first GPU that the process used. It used {profile.other_devices} more."


def tables(peak: Peak) -> Iterator[tuple[str, list[SizeRow]]]:
    profile, moment = peak.profile, peak.shown
    if profile is None or moment is None or not moment.holdings:
        return
    target, holdings, highest = peak.request.target, moment.holdings, highest_in_step(profile)
    rows = []
    for name, size in categories(moment).items():
        is_lower = name in ("gradients", "activations") and highest[name] > 1.1 * size
        elsewhere = f" ({format_bytes(highest[name])} elsewhere in the step)" if is_lower else ""
        rows.append(SizeRow(size, CATEGORY_NAMES[name] + elsewhere))
    yield f"Alive {'when the request failed' if profile.refusal else 'at the peak'}", rows
    sites = add_up(holdings, lambda holding: holding.site)
    yield (
        "By line",
        [
            SizeRow(size, place(site), target.source_line(site.file, site.line))
            for site, size in sites
        ],
    )
    if modules := add_up(holdings, lambda holding: holding.module):
        yield "By module", [SizeRow(size, name) for name, size in modules]
    yield "Largest tensors", [SizeRow(holding.size, _tensor(holding)) for holding in holdings]
    if pinned := pinned_segments(profile):
        rows = [
            SizeRow(
                each.size - each.allocated,
                f"free in a segment of {format_bytes(each.size)}, pinned by "
                f"{format_bytes(each.pin.size)}: {_tensor(each.pin)}",
            )
            for each in pinned
        ]
        yield f"Stranded {'then' if profile.refusal else 'between steps'}", rows


def peak_lines(peak: Peak, search: LargestSearch | None = None) -> Lines:
    yield line(heading(peak))
    if search and not peak.is_error:
        yield line(search_headline(search), "bold green" if search.largest else "bold red")
        yield from (line(f"  {text}") for text in search_facts(search))
    style = "bold red" if peak.is_error or peak.fits is False else "bold green"
    yield line(headline(peak), style if peak.fits is not None or peak.is_error else "bold")
    for text in facts(peak):
        yield line(f"  {text}")
    for reason in reasons_to_doubt(peak):
        yield line(f"  This is an estimate: {reason}.", "yellow")
    for text in notes(peak):
        yield line(f"  {text}", "dim")
    for title, rows in tables(peak):
        yield line()
        yield line(title, "bold")
        for row in rows[:_ROWS_IN_A_TERMINAL]:
            code = line(row.code and f"  {row.code[:_LONGEST_SOURCE]}", "dim")
            yield line(f"  {format_bytes(row.size):>10}  {row.text}") + code
    if advice := advise(peak):
        yield line()
        yield line("Advice, with the most that each can give back", "bold")
        for each in advice:
            yield line(f"  {format_bytes(each.bytes):>10}  {each.text}", "green")


def _when(moment: Moment) -> str:
    step = f" of step {moment.step:,}" if moment.phase not in ("setup", "step") else ""
    return f"{_PHASES[moment.phase]}{step}, at {place(moment.site)}"


def _tensor(holding: BlockGroup) -> str:
    count = f"{holding.count} of " if holding.count > 1 else ""
    shape = "unknown shape" if holding.shape is None else f"{list(holding.shape)} {holding.dtype}"
    module = f" in {holding.module}" if holding.module else ""
    return f"{count}{shape}, {holding.category}, from {place(holding.site)}{module}"


def _process(profile: Profile) -> str:
    rank = profile.process.rank
    return profile.process.name if rank is None else f"rank {rank}"
