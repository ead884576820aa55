"""Runs a workload again with its own allocator settings, to look for holes and try the remedy."""

import dataclasses
import time
from collections.abc import Callable

from torchleak.answer.notes import MMAP_THRESHOLD
from torchleak.measuring.request import Request
from torchleak.measuring.supervisor import Supervisor
from torchleak.protocol.jobs import FollowResident, Task
from torchleak.protocol.messages import Followed
from torchleak.support.progress import log
from torchleak.support.units import KIB, MIB
from torchleak.trace.model import PlainRun, Trace
from torchleak.verdict.holes import hole_rate, is_remedy, may_have_holes
from torchleak.verdict.model import Verdict

Run = Callable[[Task, Supervisor], None]

_MOST_BYTES = 512 * MIB
# Whether holes begin depends on how the heap lies at the start, which differs from one start of
# Python to the next. A scenario is always forked from the same one.
_TRIES = 3
# glibc maps larger blocks on their own, and no longer raises the threshold as they are freed.
_THRESHOLDS = (128 * KIB, 16 * KIB)


def add_plain_runs(run: Run, request: Request, trace: Trace, verdict: Verdict) -> None:
    """Not for the catalogue: it is about torch's releases, and its history has no such runs."""
    process, series, limits = verdict.process, verdict.series, request.limits
    is_unjudged = verdict.failure or (verdict.doubts and not verdict.faults)
    if not process or not series or (is_unjudged and not trace.ending.exhaustion):
        return
    if request.target.catalogued or not may_have_holes(verdict):
        return
    most_steps = min(verdict.steps, max(limits.max_steps, limits.min_steps))
    most_bytes = min(_MOST_BYTES, (request.cap or trace.room.free) // 4)
    task = FollowResident(series.step_kind, process.identity, most_steps, limits.budget, most_bytes)
    seconds = 2 * limits.budget
    log.info(f"Running it again with malloc as usual, to look for holes in the heap: {seconds:g} s")
    deadline = time.monotonic() + seconds
    for _ in range(1 if request.target.kind == "scenario" else _TRIES):
        if not (plain := _follow(run, request, task, None)):
            return
        if rate := hole_rate(plain.samples):
            process.plain_runs.append(plain)
            break
        if time.monotonic() > deadline:
            return
    else:
        return
    task = dataclasses.replace(task, steps=plain.samples["step"][-1])
    for threshold in _THRESHOLDS:
        log.info(f"Trying {MMAP_THRESHOLD}={threshold}")
        if (tried := _follow(run, request, task, threshold)) and is_remedy(tried, rate):
            process.plain_runs.append(tried)
            return


def _follow(
    run: Run, request: Request, task: FollowResident, threshold: int | None
) -> PlainRun | None:
    if threshold:
        environment = {**request.target.environment, MMAP_THRESHOLD: str(threshold)}
        target = dataclasses.replace(request.target, environment=environment)
        request = dataclasses.replace(request, target=target)
    job = Supervisor(request, repeats=task.step_kind.source == "run")
    run(task, job)
    followed = job.last(Followed)
    if not followed or len(followed.samples["step"]) < 2:
        return None
    return PlainRun(task.step_kind, followed.samples, threshold)
