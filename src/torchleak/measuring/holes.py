"""Runs a workload again with its own allocator settings, to look for holes and try the remedy."""

import dataclasses
from collections.abc import Callable

from torchleak.answer.notes import MMAP_THRESHOLD
from torchleak.measuring.request import Request
from torchleak.measuring.runner import AnyRunner, Runner, StopRule
from torchleak.protocol.jobs import FollowResident, Task
from torchleak.protocol.messages import Followed
from torchleak.support.progress import log
from torchleak.support.units import KIB, MIB
from torchleak.trace.model import PlainRun, Trace
from torchleak.verdict.holes import hole_rate, is_prone_to_holes, is_remedy, may_have_holes
from torchleak.verdict.model import Verdict

Run = Callable[[Task, AnyRunner], None]

_MOST_BYTES = 512 * MIB
# Whether holes go on depends on how the heap lies, and the probe's own start changes that. The
# second layout provokes them, and so shows whether more are worth a try.
_LAYOUTS, _LAYOUTS_IF_PRONE = 2, 10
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
    if not (found := _find_holes(run, request, task)):
        return
    task, plain = found
    process.plain_runs.append(plain)
    task, rate = (
        dataclasses.replace(task, steps=plain.samples["step"][-1]),
        hole_rate(plain.samples),
    )
    for threshold in _THRESHOLDS:
        log.info(f"Trying {MMAP_THRESHOLD}={threshold}")
        tried = _follow(run, request, task, {MMAP_THRESHOLD: str(threshold)})
        if tried and is_remedy(tried := dataclasses.replace(tried, mmap_threshold=threshold), rate):
            process.plain_runs.append(tried)
            return


def _find_holes(
    run: Run, request: Request, task: FollowResident
) -> tuple[FollowResident, PlainRun] | None:
    """The layout in which holes go on, and its run."""
    is_prone = False
    while task.layout < (_LAYOUTS_IF_PRONE if is_prone else _LAYOUTS):
        log.info(f"Looking for holes in the heap, with malloc as usual: run {task.layout + 1}")
        if not (plain := _follow(run, request, task, {})):
            break
        if hole_rate(plain.samples):
            return task, plain
        is_prone |= is_prone_to_holes(plain.samples)
        task = dataclasses.replace(task, layout=task.layout + 1)
    return None


def _follow(
    run: Run, request: Request, task: FollowResident, variables: dict[str, str]
) -> PlainRun | None:
    target = dataclasses.replace(
        request.target, environment={**request.target.environment, **variables}
    )
    job = Runner(
        dataclasses.replace(request, target=target),
        StopRule(),
        repeats=task.step_kind.source == "run",
    )
    run(task, job)
    followed = job.last(Followed)
    is_usable = followed and len(followed.samples["step"]) > 1
    return PlainRun(task.step_kind, followed.samples) if followed and is_usable else None
