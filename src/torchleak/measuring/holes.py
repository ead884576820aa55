"""Runs a workload again with its own allocator settings, to look for holes and try the remedy."""

import dataclasses
import time
from collections.abc import Callable

from torchleak.measuring.process_tree import host_room
from torchleak.measuring.reading import Result
from torchleak.measuring.request import Request
from torchleak.measuring.supervisor import Supervisor
from torchleak.protocol.holes import Followed, FollowResident
from torchleak.protocol.jobs import Task
from torchleak.support.progress import log
from torchleak.support.units import KIB, MIB, format_bytes
from torchleak.verdict.holes import Holes, hole_rate, may_have_holes
from torchleak.verdict.judge import Samples
from torchleak.verdict.trend import late_rate

Run = Callable[[Task, Supervisor], None]

_MOST_BYTES = 512 * MIB
# Whether holes begin depends on how the heap lies at the start, which differs from one start of
# Python to the next. A scenario is always forked from the same one.
_TRIES = 3
# glibc maps larger blocks on their own, and no longer raises the threshold as they are freed.
_REMEDY, _THRESHOLDS = "MALLOC_MMAP_THRESHOLD_", (128 * KIB, 16 * KIB)
_KEEP_LESS = (
    "To be rid of both the holes and the growth, keep no small tensor from each step: write "
    "results into one that is allocated up front."
)


def find_holes(run: Run, request: Request, result: Result) -> Holes | None:
    """The catalogue is about torch's releases, and its history was taken without this."""
    record, subject = result.record, result.subject
    if request.target.catalogued or not subject or not (record.has_value or result.ran_out_of):
        return None
    if not may_have_holes(record.counter, record.growth, result.samples):
        return None
    clock, process, steps = subject.clock, subject.process, record.steps
    limits = request.limits
    most_steps = min(steps, max(limits.max_steps, limits.min_steps))
    most_bytes = min(_MOST_BYTES, (request.cap or host_room().free) // 4)
    task = FollowResident(clock, process, most_steps, limits.budget, most_bytes)
    log.info("Running it again with malloc as it usually is, to look for holes in the heap")
    deadline = time.monotonic() + 2 * limits.budget
    for _ in range(1 if request.target.kind == "scenario" else _TRIES):
        samples = _follow(run, request, task)
        if samples and (rate := hole_rate(samples)):
            task = dataclasses.replace(task, steps=samples["step"][-1])
            remedy = _try_remedy(run, request, task, rate)
            return Holes(clock, process, samples, f"{remedy} {_KEEP_LESS}")
        if not samples or time.monotonic() > deadline:
            break
    return None


def _try_remedy(run: Run, request: Request, task: FollowResident, rate: float) -> str:
    for threshold in _THRESHOLDS:
        log.info(f"Trying {_REMEDY}={threshold}")
        environment = {**request.target.environment, _REMEDY: str(threshold)}
        target = dataclasses.replace(request.target, environment=environment)
        samples = _follow(run, dataclasses.replace(request, target=target), task)
        if samples and (left := late_rate(samples["step"], samples["rss"])) < rate / 5:
            return (
                f"Start the program with {_REMEDY}={threshold}: measured so, resident memory grew "
                f"by {format_bytes(left)} a step. Large allocations are slower with it."
            )
    return f"Setting {_REMEDY} was tried, and did not help."


def _follow(run: Run, request: Request, task: FollowResident) -> Samples | None:
    job = Supervisor(request, repeats=task.clock.source == "run")
    run(task, job)
    followed = job.last(Followed)
    return followed.samples if followed and len(followed.samples["step"]) > 1 else None
