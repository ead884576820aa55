"""Copy-on-write. Forked workers share their parent's pages until they touch its objects."""

from __future__ import annotations

import math
from bisect import bisect_left
from typing import Sequence

from torchleak.trace.counters import COUNTERS, Samples, Scale
from torchleak.verdict import thresholds as limit
from torchleak.verdict.trend import keeps_rising, late_rate


def copy_rate(samples: Samples) -> float:
    """Bytes a step that workers are still copying; 0 if they are not, or if it will stay small."""
    steps, copied = samples["step"], samples.get("copied", ())
    if steps[-1] < limit.COPY_STEPS or not any(copied):
        return 0.0
    workers = max(1, *samples["processes"])
    is_short = steps[-1] < limit.COPY_SHORT_RUN
    late = limit.COPIED_LATE_IN_SHORT_RUN if is_short else limit.COPIED_LATE
    if not keeps_rising(steps, copied, Scale(COUNTERS["children"].floor, late * workers)):
        return 0.0
    rate, size = late_rate(steps, copied), float(copied[-1])
    if rate >= limit.COPY_RATE_TO_PROJECT and size >= limit.COPIED_TO_PROJECT * workers:
        size = _final_size(steps, copied)
    return rate * (size >= limit.NOTABLE * workers)


def copies_fast(samples: Samples) -> bool:
    """Such copying may look like ending soon, after one early jump, and yet go on."""
    copied = samples.get("copied", ())
    return any(copied) and late_rate(samples["step"], copied) >= limit.COPY_RATE_TO_PROJECT


def is_too_early_to_project(samples: Samples) -> bool:
    """Fast and steady past the workers' own warm-up, with too little copied to tell its end."""
    steps = samples["step"]
    if steps[-1] < limit.COPY_SHORT_RUN or not copies_fast(samples):
        return False
    is_little = samples["copied"][-1] < limit.COPIED_TO_PROJECT * max(1, *samples["processes"])
    return is_little and keeps_rising(steps, samples["copied"], COUNTERS["children"])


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
