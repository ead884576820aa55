"""From live bytes per stack to the lines that are to blame."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise
from statistics import median
from typing import Any

import msgspec

from torchleak.explain.model import LeakSite, LiveSite, Stack
from torchleak.protocol.findings import AllocationTrace, Frame, LiveStack
from torchleak.targets.target import Target

_NO_PYTHON = Frame("a thread that runs no Python", "<native>", 0, "native")
_LEAST_SHARE = 0.005


def steady_rates(live: Sequence[int], marks: Sequence[int]) -> tuple[float, float]:
    """The median and the mean growth per step. A jump, a reused buffer or a full cache has none."""
    rates = [(b - a) / (t - s) for (s, a), (t, b) in pairwise(zip(marks, live, strict=True))]
    pauses_allowed = len(rates) // 4
    if not rates or sum(rate <= 0 for rate in rates) > pauses_allowed or live[-1] <= live[0]:
        return 0.0, 0.0
    return median(rates), (live[-1] - live[0]) / (marks[-1] - marks[0])


def growing_sites(
    trace: AllocationTrace, measured: Mapping[str, float], target: Target
) -> tuple[list[LeakSite], list[Stack]]:
    """`measured` has the growth per step of each counter that is to be explained."""
    sites, stacks = [], []
    for counter, whole in measured.items():
        by_site = defaultdict(list)
        for row in trace.stacks:
            if counter in (row.counter, "resident"):  # which has both heap and mappings
                by_site[site_frame(row.frames)].append((row.frames, row.live))
        totals = (zip(*(live for _, live in rows), strict=True) for rows in by_site.values())
        pairs = [steady_rates(list(map(sum, total)), trace.marks) for total in totals]
        # A sudden rise may be part of the leak, as when a table doubles, or a late warm-up. Take
        # the rates with or without such rises, whichever add up nearer to the untraced run's.
        rates = min(zip(*pairs, strict=True), key=lambda r: abs(sum(r) - whole), default=())
        for (frame, rows), rate in zip(by_site.items(), rates, strict=True):
            if rate >= _LEAST_SHARE * whole:
                gains = [(frames, live[-1] - live[0]) for frames, live in rows]
                scale = rate / sum(gain for _, gain in gains if gain > 0)
                own = [Stack(frames, gain * scale) for frames, gain in gains if gain > 0]
                fields = _site_fields(frame, own, target, counter)
                sites.append(
                    LeakSite(**fields, bytes_per_step=round(rate), share=round(rate / whole, 4))
                )
                stacks += own
    return sites, stacks


def live_sites(stacks: Iterable[LiveStack], target: Target) -> list[LiveSite]:
    """From one reading of each stack. Largest first, without the negligible ones."""
    by_site = defaultdict(list)
    whole: dict[str, int] = defaultdict(int)
    for stack in stacks:
        by_site[site_frame(stack.frames), stack.counter].append(Stack(stack.frames, stack.live[0]))
        whole[stack.counter] += stack.live[0]
    sites = [
        LiveSite(**_site_fields(frame, own, target, counter), bytes=size)
        for (frame, counter), own in by_site.items()
        if (size := round(sum(stack.size for stack in own))) >= _LEAST_SHARE * whole[counter]
    ]
    return sorted(sites, key=lambda site: -site.bytes)


def pinning_sites(stacks: Iterable[LiveStack], measured: int, target: Target) -> list[LeakSite]:
    """Each stack has the bytes that it strands, of the `measured` ones."""
    sites = []
    for fields in map(msgspec.structs.asdict, live_sites(stacks, target)):
        stranded = fields.pop("bytes")
        sites.append(
            LeakSite(**fields, stranded_bytes=stranded, share=round(stranded / measured, 4))
        )
    return sites


def site_frame(frames: Sequence[Frame]) -> Frame:
    """The innermost of the user's frames; on a thread that has none, the innermost in Python."""
    for origin in ("user", "library"):
        if found := [frame for frame in frames if frame.origin == origin]:
            return found[-1]
    return _NO_PYTHON


def _site_fields(frame: Frame, stacks: list[Stack], target: Target, counter: str) -> dict[str, Any]:
    return {
        "file": frame.file,
        "line": frame.line,
        "function": frame.function,
        "source": target.source_line(frame),
        "in_user_code": frame.origin == "user",
        "counter": counter,
        "stack": max(stacks, key=lambda stack: stack.size).frames,
    }
