"""What a verdict means for a longer run: when a leak fills the machine, and what may lie hidden."""

import resource
from statistics import median

from torchleak.measuring.process_tree import host_room
from torchleak.protocol.messages import Peaks
from torchleak.support.units import format_bytes
from torchleak.verdict.judge import BYTE_COUNTERS, Finding
from torchleak.verdict.series import Series


def outlook(finding: Finding, series: Series, peaks: Peaks | None) -> dict[str, int]:
    """Growth an hour at the pace that was seen, and the steps from the start until it is full."""
    counter, steps = finding.counter or "", series.samples["step"]
    rate = finding.bytes_per_step or finding.growth.get(counter)
    pairs = zip(steps, steps[1:], series.times, series.times[1:], strict=False)
    paces = [(t1 - t0) / (s1 - s0) for s0, s1, t0, t1 in pairs if s1 > s0]
    if not rate or not paces:
        return {}
    per_hour = round(rate * 3600 / median(paces[len(paces) // 2 :]))
    if counter not in BYTE_COUNTERS:
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[0] if counter == "descriptors" else 0
        return {"count_per_hour": per_hour} | (
            {"steps_until_full": round(most / rate)} if most > 0 else {}
        )
    room = host_room().free
    if counter.startswith("device") and peaks and peaks.device_free is not None:
        room = peaks.device_free
    return {"bytes_per_hour": per_hour, "steps_until_full": round(room / rate)}


def unseen(finding: Finding) -> str:
    limit = format_bytes(finding.detection_limit_bytes or 0)
    return (
        f"This run could not have seen growth under {limit} a step, a leak that starts after step "
        f"{finding.steps:,}, or one that comes less than once in {max(1, finding.steps // 5):,} "
        "steps; --min-steps looks further."
    )
