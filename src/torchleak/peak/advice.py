"""Pure: what would lower the peak. Each piece is given only where its bytes are worth having."""

import math
import os
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from torchleak.peak.model import Peak, add_up, categories
from torchleak.protocol.peak import ZERO_BUCKETS, BlockGroup, Moment, PinnedSegment, Profile
from torchleak.support.allocator_settings import with_expandable_segments
from torchleak.support.units import MIB, format_bytes

_WORTHWHILE_SHARE, _WORTHWHILE_BYTES = 0.1, MIB
# The allocator's smallest segments strand up to 20 MiB in any program.
_LEAST_STRANDED = 32 * MIB
_PINNED_SHARE = 0.3
# Each of ZeRO's stages shards one more.
_SHARDED_IN_TURN = ("optimizer", "gradients", "parameters")


@dataclass(frozen=True)
class Advice:
    kind: str
    bytes: int
    """At stake: the most that it can give back."""
    text: str


def advise(peak: Peak) -> list[Advice]:
    profile, moment = peak.profile, peak.shown
    if profile is None or moment is None or peak.is_error:
        return []
    on_allocator = list(_on_allocator(profile))
    if peak.with_room and peak.with_room.profile:  # it is that peak which has to come down
        profile, moment = peak.with_room.profile, peak.with_room.profile.peak
        if moment.allocated > (peak.room.usable or 0):
            on_allocator = []
    least = max(_WORTHWHILE_BYTES, _WORTHWHILE_SHARE * moment.allocated)
    offered = (*_on_tensors(profile, moment, peak), *_on_sharding(profile, moment, peak))
    found = [each for each in offered if each.bytes >= least]
    return sorted([*found, *on_allocator], key=lambda each: -each.bytes)


def expandable_setting(profile: Profile) -> str | None:
    return with_expandable_segments(profile.practices.allocator_settings)


def pinned_segments(profile: Profile) -> list[PinnedSegment]:
    """Those that strand much, and are mostly free."""
    # Any training leaves some between steps, and fills them again in the next.
    share = _WORTHWHILE_SHARE if profile.refusal else _PINNED_SHARE
    least = max(_LEAST_STRANDED, share * (profile.reserved or 0))
    return [s for s in profile.pinned if s.size - s.allocated >= max(least, s.allocated)]


def _on_tensors(profile: Profile, moment: Moment, peak: Peak) -> Iterator[Advice]:
    def total(wanted: Callable[[BlockGroup], object]) -> int:
        return sum(holding.bytes for holding in moment.holdings if wanted(holding))

    def where(wanted: Callable[[BlockGroup], object]) -> str:
        sites = add_up(filter(wanted, moment.holdings), lambda holding: holding.site)
        return f" at {os.path.basename(sites[0][0].file)}:{sites[0][0].line}" if sites else ""

    def is_used(holding: BlockGroup) -> bool:
        return holding.category == "activations" and not holding.is_unused_graph

    practices, sizes = profile.practices, categories(moment)
    yield Advice(
        "no_grad",
        total(lambda h: h.is_unused_graph),
        f"Run the forward pass{where(lambda h: h.is_unused_graph)} under torch.no_grad(): it keeps "
        "tensors for a backward pass that never comes.",
    )
    keep = ", and accumulate gradients to keep its effect" if total(is_used) else ""
    half = total(lambda h: h.is_per_batch) // 2
    if _batch(profile, moment) == 1:
        text = "The batch is 1 already, so halve the input's length or size, or work in chunks."
        yield Advice("smaller_input", half, text)
    else:
        yield Advice("smaller_batch", half, f"Halve the batch{keep}.")
    if not practices.checkpoints:
        yield Advice(
            "checkpointing",
            total(lambda h: is_used(h) and h.module),
            "Checkpoint the model's blocks with torch.utils.checkpoint: their activations are then "
            "computed again in backward, and not kept.",
        )
    if not practices.autocast and peak.request.device != "cpu":
        # Losses stay in float32, and each weight gains a copy of half its size.
        halved = total(lambda h: is_used(h) and h.module and h.dtype == "float32") // 2
        yield Advice(
            "autocast",
            halved - total(lambda h: h.category == "parameters" and h.dtype == "float32") // 2,
            "Run the forward pass under torch.autocast: the activations are float32.",
        )
    if moment.phase == "backward":
        yield Advice(
            "drop_output",
            total(lambda h: h.is_spare_output),
            f"Delete the model's output, made{where(lambda h: h.is_spare_output)}, once the loss "
            "is computed: backward does not need it.",
        )
    if moment.phase == "optimizer" and practices.foreach:
        scratch = total(lambda h: h.category == "temporaries" and h.phase == "optimizer")
        one = max((h.size for h in moment.holdings if h.category == "parameters"), default=0)
        yield Advice(
            "foreach",
            scratch - 2 * one if not profile.refusal else sizes["gradients"] - 2 * one,
            "Give the optimizer foreach=False or fused=True: it now makes a temporary for every "
            "parameter at once.",
        )
    if sizes["optimizer"] >= moment.allocated / 3:
        yield Advice(
            "optimizer_state",
            sizes["optimizer"],
            "Train fewer parameters, as LoRA does, or use an optimizer with less state.",
        )


def _batch(profile: Profile, moment: Moment) -> int | None:
    """Without a model to ask, the first dimension of the largest tensor."""
    shapes = (h.shape for h in moment.holdings if h.is_per_batch and h.shape)
    return profile.practices.batch or next((shape[0] for shape in shapes), None)


def _on_sharding(profile: Profile, moment: Moment, peak: Peak) -> Iterator[Advice]:
    if not peak.request.device.endswith("cuda"):
        return
    stage, shards = profile.practices.zero_stage, profile.practices.shards
    yield Advice(
        "zero_buckets",
        sum(holding.bytes for holding in moment.holdings if holding.name == ZERO_BUCKETS),
        "Lower reduce_bucket_size in DeepSpeed's configuration: a bucket takes its full size, "
        "however small the model.",
    )
    # What FSDP has gathered is as large on any number of GPUs, and so are ZeRO's buckets.
    has_own_buffers = shards or stage is not None
    kept = (holding for holding in moment.holdings if not (holding.name and has_own_buffers))
    sizes = Counter(dict(add_up(kept, lambda holding: holding.category)))
    ranks = max(peak.gpus or 1, len(peak.processes)) if profile.process.rank is not None else 1
    copied = () if shards else _SHARDED_IN_TURN[stage or 0 :]
    how = "FSDP's fully_shard" if stage is None else "ZeRO's stage 3"
    if ranks > 1 and copied:
        size = sum(sizes[name] for name in copied)
        text = (
            f"Shard the model over the {ranks:,} GPUs with {how}: each rank now has a whole copy "
            f"of the parameters{' and their gradients' if 'gradients' in copied else ''}."
        )
        yield Advice("shard", size - size // ranks, text)
        return
    state, lacking = sum(sizes[name] for name in _SHARDED_IN_TURN), peak.shortfall or 0
    if 0 < lacking < state:
        factor = 2 ** math.ceil(math.log2(state / (state - lacking)))
        means = f" with {how}" if copied else ""
        text = f"Shard the model over {ranks * factor:,} GPUs{means}; --gpus tries that here."
        yield Advice("more_gpus", state - state // factor, text)


def _on_allocator(profile: Profile) -> Iterator[Advice]:
    if profile.practices.expandable_segments or not expandable_setting(profile):
        return
    setting = f"Set {expandable_setting(profile)}"
    if refusal := profile.refusal:
        stranded = refusal.reserved - refusal.moment.allocated
        if refusal.free < refusal.requested <= refusal.free + stranded:
            text = f"{setting}: the request would fit in what is stranded in part-used segments."
            yield Advice("expandable_segments", stranded, text)
    elif profile.reserved:
        spare = profile.reserved - profile.peak.allocated
        pinned = sum(each.size - each.allocated for each in pinned_segments(profile))
        if spare >= max(4 * _LEAST_STRANDED, profile.peak.allocated / 4):
            text = f"{setting}: the allocator reserves {format_bytes(spare)} more than the peak."
            yield Advice("expandable_segments", spare, text)
        elif pinned:
            text = f"{setting}: between steps, small tensors pin large segments."
            yield Advice("expandable_segments", pinned, text)
