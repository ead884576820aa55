"""Pure: why a run that stayed within its capacity still cannot promise that the program fits."""

import math
import os
from collections.abc import Collection, Iterable, Iterator, Sequence

from torchleak.measuring.peak_rule import BUDGETS_OF_PATIENCE
from torchleak.protocol.findings import Frame
from torchleak.protocol.gpus import LARGEST_MACHINE
from torchleak.protocol.peak import BUDGETS_FOR_A_PASS, CATEGORIES, LoaderScan, Profile
from torchleak.support.units import format_bytes
from torchleak.trace.steps import LoopProgress

# A loop of unknown length is taken to have this many steps left.
_STEPS_OF_AN_ENDLESS_LOOP = 100_000
# Without gradients, an operator's input, its result and a residual are alive at once.
_TENSORS_OF_AN_EVALUATION = 3
# Over a fine-tune's three epochs, reserved memory rose by 7% after the largest batch had run.
_LATER_FRAGMENTATION = 1.1
_MARGIN, _RISE_THAT_MATTERS = 1.5, 0.02


def place(site: Frame | None) -> str:
    return f"{os.path.basename(site.file)}:{site.line}" if site else "no line of Python"


def gaps_in_data(
    profile: Profile, running: Sequence[LoopProgress], *, was_stopped: bool
) -> Iterator[str]:
    """Why the peak may be too low. Each says what was seen, and what would settle it."""
    for guess in profile.guesses:
        if guess.kind in ("size", "unbounded"):
            bound = "pass it `output_size` or `minlength`"
            way_out = bound if guess.kind == "unbounded" else "fix that size"
            yield (
                f"a size at {place(guess.site)} comes from values that nullcuda does not compute, "
                f"and has no known bound; {way_out}, or use --device cuda"
            )
    branches = [guess.site for guess in profile.guesses if guess.kind == "branch"]
    if branches and profile.skips_training:
        yield (
            f"it took no step of training, and a branch at {place(branches[-1])} tests a value "
            "that nullcuda does not compute; take that test out, or use --device cuda"
        )
    for scan in profile.scans:
        if scan.varies and not scan.is_whole and (was_stopped or scan.is_a_share):
            yield _part_of_a_loader(scan)
        elif scan.varies and not scan.has_run and (was_stopped or scan.is_a_share):
            yield (
                f"the largest batch, number {scan.largest:,}, had not been through the model when "
                "the run ended; let it take more steps"
            )
    if was_stopped and profile.variation in ("varied", "larger_ahead"):
        yield _part_of_a_loop(profile, running)


def later_loader(profile: Profile, running: Sequence[LoopProgress], spare: int) -> Iterator[str]:
    """Whether a loader that has not begun, as for validation, might not fit in what is `spare`."""
    ratio, holdings = profile.unused_loader_ratio, profile.peak.holdings
    sizes = [holding.size for holding in holdings if holding.is_per_batch]
    kept = profile.highest[CATEGORIES.index("activations")]
    need = ratio * (_TENSORS_OF_AN_EVALUATION * max(sizes) if sizes else kept)
    freed = sum(holding.bytes for holding in holdings if holding.is_per_batch)
    if ratio > 1 and need > max(spare, 0) + freed:
        _, seconds = _innermost_pass(running)
        budget = seconds and math.ceil(_MARGIN * seconds / BUDGETS_OF_PATIENCE)
        yield (
            f"a DataLoader that had not begun has batches that may take {ratio:,.1f} times as "
            f"much; {f'--budget {budget}' if budget else 'a longer --budget'} would reach it"
        )


def fills_up(profile: Profile, running: Sequence[LoopProgress], spare: int) -> Iterator[str]:
    """`spare` is the room that was left at the peak. With room enough, it may be below 0."""
    share = running[0].share_done if running and running[0].loop else None
    steps_left = profile.steps * (1 - share) / share if share else _STEPS_OF_AN_ENDLESS_LOOP
    rise = profile.rise_per_step
    if rise * steps_left > (spare if spare >= 0 else _RISE_THAT_MATTERS * profile.peak.allocated):
        steps = profile.steps + spare // rise
        full = f", which would fill it after about {steps:,} steps" if spare >= 0 else ""
        yield (
            f"each of the last steps kept {format_bytes(rise)} more{full}; `torchleak check` says "
            "whether that goes on"
        )


def may_fragment(profile: Profile, room: int) -> Iterator[str]:
    """Batches of many sizes split the allocator's segments as the steps go on."""
    lengths = [scan.length for scan in profile.scans if scan.varies and scan.length]
    reserved = profile.reserved or 0
    if profile.steps < max(lengths, default=0) and reserved * _LATER_FRAGMENTATION > room:
        yield (
            f"the batches vary in size, and the allocator has reserved {format_bytes(reserved)} "
            f"already, which later ones may fragment; --min-steps {max(lengths)} follows them all"
        )


def unseen_ranks(profiles: Iterable[Profile], unplayed: Collection[int]) -> Iterator[str]:
    """`unplayed` may do other work than the rest, and had no process. Rank 0 often does more."""
    peaks = [profile.peak.allocated for profile in profiles if profile.process.rank]
    if unplayed and peaks and max(peaks) > (1 + _RISE_THAT_MATTERS) * min(peaks):
        yield (
            f"the ranks differ, and this machine had no process for rank {min(unplayed)}; run it "
            f"with one process for each stage, up to {LARGEST_MACHINE}, or use --device cuda"
        )


def _part_of_a_loader(scan: LoaderScan) -> str:
    seen = f"the batches vary in size, and {scan.seen:,} of"
    if scan.length is None or scan.whole_seconds is None:
        return (
            f"{seen} an unknown number were looked through; cap their size and run on the largest, "
            "or raise --budget if the data has an end"
        )
    budget = _budget_for(scan.whole_seconds)
    return f"{seen} {scan.length:,} were looked through; --budget {budget} would reach them all"


def _part_of_a_loop(profile: Profile, running: Sequence[LoopProgress]) -> str:
    seen = f"the steps vary in size, and {profile.steps:,} were seen"
    if profile.variation == "larger_ahead":
        seen = f"the data or a loop changes a size later on, and {profile.steps:,} steps were seen"
    share, seconds = _innermost_pass(running)
    if not seconds:
        return f"{seen}, with no end in sight; run it on its largest input, or let its loop end"
    return (
        f"{seen}, {max(share, 0.001):.1%} of a pass; --budget {_budget_for(seconds)} "
        "would follow it to the end"
    )


def _innermost_pass(running: Sequence[LoopProgress]) -> tuple[float, float]:
    """The share of it that is done, and the seconds of all of it. Zeros where none is known."""
    known = ((each.share_done, each.seconds_left) for each in reversed(running))
    passes = ((done, left / (1 - done)) for done, left in known if left and done and done < 1)
    return next(passes, (0.0, 0.0))


def _budget_for(seconds: float) -> int:
    return math.ceil(_MARGIN * seconds / BUDGETS_FOR_A_PASS)
