"""Pure: copy-on-write. Forked workers share their parent's pages until they touch its objects."""

from __future__ import annotations

import math
from bisect import bisect_left
from typing import Mapping, Sequence

from torchleak.support.units import KIB, MIB, format_bytes
from torchleak.verdict.trend import Scale, keeps_rising, late_rate

# Every worker copies some of the interpreter and of torch, most of it in the first steps.
_LEAST_STEPS, _SHORT_RUN = 20, 100
_LATE_PER_WORKER, _LATE_PER_WORKER_IN_SHORT_RUN = 2 * MIB, 8 * MIB
_NOTABLE_PER_WORKER = 64 * MIB
# A healthy loader copies about 17 KiB a step, evenly and for thousands of steps. So growth is
# projected only where it is much faster than that, and has gone some way.
_PROJECTED_FROM_RATE, _PROJECTED_FROM_SIZE_PER_WORKER = 40 * KIB, 12 * MIB


def copy_rate(samples: Mapping[str, Sequence[int]]) -> float:
    """Bytes a step that workers are still copying; 0 if they are not, or if it will stay small."""
    steps, copied = samples["step"], samples.get("copied", ())
    if steps[-1] < _LEAST_STEPS or not any(copied):
        return 0.0
    workers = max(1, *samples["processes"])
    late = _LATE_PER_WORKER if steps[-1] >= _SHORT_RUN else _LATE_PER_WORKER_IN_SHORT_RUN
    if not keeps_rising(steps, copied, Scale(floor=4 * KIB, evidence=late * workers)):
        return 0.0
    rate, size = late_rate(steps, copied), float(copied[-1])
    if rate >= _PROJECTED_FROM_RATE and size >= _PROJECTED_FROM_SIZE_PER_WORKER * workers:
        size = _final_size(steps, copied)
    return rate * (size >= _NOTABLE_PER_WORKER * workers)


def may_yet_be_notable(samples: Mapping[str, Sequence[int]]) -> bool:
    """Copying is fast, but so far looks like ending soon. One early jump is enough for that."""
    if not any(copied := samples.get("copied", ())):
        return False
    return late_rate(samples["step"], copied) >= _PROJECTED_FROM_RATE and not copy_rate(samples)


def _final_size(steps: Sequence[int], copied: Sequence[int]) -> float:
    """The rate falls in step with the pages that are left to copy, which tells their number."""
    first, middle = (bisect_left(steps, steps[-1] * share) for share in (0.2, 0.6))
    if not first < middle < len(steps) - 1:
        return copied[-1]
    early = (copied[middle] - copied[first]) / (steps[middle] - steps[first])
    late = (copied[-1] - copied[middle]) / (steps[-1] - steps[middle])
    if late >= early:
        return math.inf
    return copied[-1] + (copied[-1] - copied[middle]) * late / (early - late)


def about_copies(samples: Mapping[str, Sequence[int]]) -> str | None:
    copied = max(samples.get("copied", [0]))
    workers = max(samples.get("processes", [0])) or 1
    if not copy_rate(samples) and copied < _NOTABLE_PER_WORKER * workers:
        return None
    return (
        f"Forked workers have copied {format_bytes(copied)} of their parent's memory "
        "(copy-on-write): reading a Python object writes its reference count, so each worker ends "
        "with its own copy of the dataset. Keep the data in a tensor, a numpy array that is not of "
        "dtype object, or an Arrow table, in place of a list or dict."
    )
