"""A peak, in words and tables that the terminal and the page share."""

from collections.abc import Iterator
from dataclasses import dataclass

from torchleak.measuring.peak_rule import LEAST_STEPS
from torchleak.peak.advice import advise, expandable_setting, pinned_segments
from torchleak.peak.certainty import place
from torchleak.peak.largest import PLACEHOLDER, LargestSearch
from torchleak.peak.model import Peak, add_up, categories, highest_in_step
from torchleak.protocol.peak import BlockGroup, Moment, Phase, Profile
from torchleak.report.finding import run_name
from torchleak.report.lines import Lines, line
from torchleak.report.peak_doubts import reasons_to_doubt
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
_OTHER_ON_CPU = "other: inputs, outputs, buffers, and what is no tensor, such as NumPy's arrays"
_PHASES: dict[Phase | None, str] = {
    "setup": "before any model is called",
    "forward": "in the forward pass",
    "backward": "in the backward pass",
    "optimizer": "in the optimizer's step",
    "evaluation": "in an evaluation pass",
    "step": "outside any model, backward pass or optimizer",
    None: "",
}


@dataclass(frozen=True)
class SizeRow:
    size: int
    text: str
    code: str = ""


def heading(peak: Peak) -> str:
    request = peak.request
    return run_name(request.target.name, request.variant, request.device, peak.torch)


def headline(peak: Peak) -> str:
    capacity = f" in {format_bytes(peak.room.capacity)}" if peak.room.capacity else ""
    if peak.fits is False:
        return _shortfall_headline(peak, capacity)
    if peak.profile is None:
        return "error"
    size = f"peak {format_bytes(peak.profile.peak.allocated)}"
    if peak.is_error:
        return f"error, with the {size} so far"
    if peak.is_undecided:
        return f"{size} so far: cannot tell whether it fits{capacity}"
    return size + (f": fits{capacity}" if peak.fits else " so far" * bool(peak.unsure))


def _shortfall_headline(peak: Peak, capacity: str) -> str:
    if not (needed := peak.least_needed) or not (shortfall := peak.shortfall):
        return f"does not fit{capacity}"
    size, least = format_bytes(needed), "" if peak.needed else "at least "
    if peak.profile and peak.profile.refusal and needed <= (peak.room.usable or 0):
        size += " and room for the gaps between its tensors"
        return f"needs {size}: does not fit{capacity}, by at least {format_bytes(shortfall)}"
    return f"needs {least}{size}: does not fit{capacity}, by {least}{format_bytes(shortfall)}"


def search_headline(search: LargestSearch) -> str:
    if search.largest is None:
        fits = "is sure to fit" if search.peak.is_tight else "fits"
        return f"no {PLACEHOLDER} from {search.low} to {search.high} {fits}"
    if search.largest == search.high and search.peak.is_undecided:
        return f"largest {search.largest}: the top of the range was not seen to fail"
    if search.largest == search.high:
        return f"largest {search.largest}: the top of the range fits, so a greater one may too"
    if search.tries[search.largest + 1].is_tight:
        seen = "was not seen to fail" if search.peak.is_undecided else "was seen to fit"
        return f"largest {search.largest}: it {seen}, and {search.largest + 1} comes too close"
    if search.peak.is_undecided:
        return f"largest {search.largest} at most: {search.largest + 1} was seen to fail"
    return f"largest {search.largest}: it was seen to fit, and {search.largest + 1} to fail"


def search_facts(search: LargestSearch) -> Iterator[str]:
    """Why the next number failed, if that was not for want of memory alone."""
    beyond = search.largest is not None and search.tries.get(search.largest + 1)
    for each in advise(beyond) if beyond else ():
        if each.kind == "expandable_segments" and beyond and beyond.profile:
            yield (
                f"The next failed only because {format_bytes(each.bytes)} was stranded in "
                f"part-used segments; search again with {expandable_setting(beyond.profile)}."
            )


def facts(peak: Peak) -> Iterator[str]:
    profile = peak.profile
    if peak.failure and not (profile and profile.refusal and peak.fits is False):
        yield peak.failure
    if profile is None:
        return
    roomy = peak.with_room
    for reason in roomy.unsure if roomy else peak.unsure:
        yield f"It may need more: {reason}."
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
        if roomy and roomy.profile and roomy.profile.peak.phase:
            yield f"With room enough, the peak comes {_when(roomy.profile.peak)}."
        if roomy and roomy.failure:
            yield f"With room enough, it ended otherwise: {roomy.failure}"
    else:
        if profile.peak.phase:
            tensors = sum(holding.bytes for holding in profile.peak.holdings)
            is_apart = peak.request.device == "cpu" and tensors < profile.peak.allocated
            subject = f"The tensors' own peak, {format_bytes(tensors)}," if is_apart else "It"
            yield f"{subject} comes {_when(profile.peak)}."
        if profile.reserved:
            yield f"The allocator reserved up to {format_bytes(profile.reserved)} to hold it."
    if peak.room.context:
        nccl = f", and {format_bytes(peak.room.nccl)} for NCCL's buffers" if peak.room.nccl else ""
        yield (
            f"{format_bytes(peak.room.context)} of the capacity is set aside for a real device's "
            f"context{nccl}; --context changes that."
        )
    yield from _about_the_host(peak, profile)
    if (peak.gpus or 1) > 1 or profile.other_devices:
        count = f"{peak.gpus:,} GPUs were simulated" if peak.gpus else "It uses several GPUs"
        rank = [] if profile.process.rank is None else [_process(profile)]
        gpu = [f"cuda:{profile.gpu}"] if profile.other_devices or not rank else []
        yield f"{count}, and the figures are for the fullest: {', '.join(rank + gpu)}."
    if len(peak.processes) > 1:
        each = (f"{_process(p)} {format_bytes(p.peak.allocated)}" for p in peak.processes)
        yield f"This is {_process(profile)}. Each process's own peak: {', '.join(each)}."


def _about_the_host(peak: Peak, profile: Profile) -> Iterator[str]:
    peak, profile = peak.with_room or peak, (peak.with_room and peak.with_room.profile) or profile
    if not peak.host_peak:
        return
    whole = format_bytes(peak.host_peak)
    if peak.request.device == "cpu":
        yield (
            f"In all it takes {whole} of the host's memory, of which Python and the import of "
            f"torch take {format_bytes(profile.host_at_import)}."
        )
    else:
        each = "" if profile.process.rank is None else " for each rank"
        pinned = (
            f", with {format_bytes(profile.pinned_bytes)} pinned" if profile.pinned_bytes else ""
        )
        yield f"The host's peak is {whole}{each}{pinned}."


def notes(peak: Peak) -> Iterator[str]:
    yield from peak.device_notes
    profile = peak.profile
    if profile is None:
        return
    if peak.was_stopped and peak.step_source:
        unseen = " No validation pass came in them." if peak.misses_validation else ""
        yield f"It was followed for {profile.steps:,} steps; --min-steps follows more.{unseen}"
    for scan in profile.scans:
        if scan.is_whole or not scan.varies:
            part = f"All {scan.seen:,}" if scan.is_whole else f"The first {scan.seen:,}"
            found = (
                f"the largest is batch {scan.largest}" if scan.varies else "they are alike in size"
            )
            yield f"{part} batches of a DataLoader were looked through, and {found}."
    if profile.is_rising and profile.steps > LEAST_STEPS:
        yield "Each of the last steps ended with more memory; `torchleak check` says if it leaks."
    has_parts = profile.peak.phase or profile.refusal or not profile.peak.allocated
    if peak.request.device.endswith("cuda") and not has_parts:
        yield "There are only totals: the parts need torch 2.1 or later, and its native allocator."


def tables(peak: Peak) -> Iterator[tuple[str, list[SizeRow]]]:
    profile, moment = peak.profile, peak.shown
    if profile is None or moment is None or not moment.holdings:
        return
    yield (
        f"Alive {'when the request failed' if profile.refusal else 'at the peak'}",
        _parts(profile, moment),
    )
    if (roomy := peak.with_room and peak.with_room.profile) and roomy.peak.holdings:
        moment = roomy.peak  # the rest is about what it needs
        yield "Alive at the peak, with room enough", _parts(roomy, moment)
    target, holdings = peak.request.target, moment.holdings
    if named := add_up(holdings, lambda holding: holding.name):
        yield "Among those, libraries' own", [SizeRow(size, name) for name, size in named]
    sites = add_up(holdings, lambda holding: holding.site)
    yield (
        "By line",
        [SizeRow(size, place(site), target.source_line(site)) for site, size in sites],
    )
    if made := add_up(
        holdings, lambda holding: holding.operator and (holding.operator, holding.site)
    ):
        rows = [SizeRow(size, f"{key[0]}, for {place(key[1])}") for key, size in made if key]
        yield "Made in backward, by operator", rows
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


def _parts(profile: Profile, moment: Moment) -> list[SizeRow]:
    rows, highest = [], highest_in_step(profile)
    for name, size in categories(moment).items():
        is_lower = name in ("gradients", "activations") and highest[name] > 1.1 * size
        elsewhere = f" ({format_bytes(highest[name])} elsewhere in the step)" if is_lower else ""
        is_hosts = name == "other" and profile.reserved is None
        rows.append(SizeRow(size, _OTHER_ON_CPU if is_hosts else CATEGORY_NAMES[name] + elsewhere))
    return rows


def peak_lines(peak: Peak, search: LargestSearch | None = None) -> Lines:
    yield line(heading(peak))
    if search and not peak.is_error:
        yield line(search_headline(search), "bold green" if search.largest else "bold red")
        yield from (line(f"  {text}") for text in search_facts(search))
    style = "bold red" if peak.is_error or peak.fits is False else "bold green"
    style = "bold yellow" if peak.is_undecided else style
    yield line(
        headline(peak),
        style if peak.is_undecided or peak.fits is not None or peak.is_error else "bold",
    )
    for text in facts(peak):
        yield line(f"  {text}")
    for reason in reasons_to_doubt(peak).values():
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
    batch = f", with batch {moment.batch:,} (brought forward)" if moment.batch else ""
    operator = f", in {moment.operator} for {place(moment.forward_site)}" if moment.operator else ""
    return f"{_PHASES[moment.phase]}{step}{batch}, at {place(moment.site)}{operator}"


def _tensor(holding: BlockGroup) -> str:
    count = f"{holding.count} of " if holding.count > 1 else ""
    unshaped = f"{holding.dtype} seen only through views" if holding.dtype else "unknown shape"
    shape = unshaped if holding.shape is None else f"{list(holding.shape)} {holding.dtype}"
    operator = f"{holding.operator} for " if holding.operator else ""
    module = f" in {holding.module}" if holding.module else ""
    origin = f"from {operator}{place(holding.site)}{module}"
    return f"{count}{holding.name or shape}, {holding.category}, {origin}"


def _process(profile: Profile) -> str:
    rank = profile.process.rank
    return profile.process.name if rank is None else f"rank {rank}"
