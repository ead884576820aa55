"""Works through the plans: install, verdicts while the next release downloads, then timings."""

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from itertools import zip_longest

from torchleak.environments.cache import installed_versions, use_environment
from torchleak.environments.prefetching import Prefetcher
from torchleak.measuring.archive import Archive
from torchleak.measuring.measurer import Measurer
from torchleak.measuring.process_tree import default_memory_cap
from torchleak.measuring.results import unsupported
from torchleak.records.hardware import describe_this_machine
from torchleak.records.model import Entry
from torchleak.support.errors import Unavailable
from torchleak.support.progress import log
from torchleak.sweep.known_leaks import known_leaks
from torchleak.sweep.parallel import MEMORY_PER_JOB, default_jobs, judge_all
from torchleak.sweep.plan import Plan, Scope, SweepProgress
from torchleak.sweep.timer import Timer

OnProgress = Callable[[SweepProgress], None]


@dataclass(frozen=True)
class SweepOptions:
    """What is to be measured on each release, and how."""

    scope: Scope
    anchor: str
    timing_budget: float
    jobs: int | None
    """None leaves it to the computer that measures."""


def sweep(
    archive: Archive, plans: Sequence[Plan], order: SweepOptions, progress: OnProgress
) -> None:
    """Fills in the plans. Every entry is on disk before the next is reported."""
    unfinished = [plan for plan in plans if plan.devices_needed]
    with (
        Timer(archive, order.anchor, order.timing_budget) as timer,
        closing(_measure(unfinished, order, archive, timer)) as entries,
    ):
        for plan, entry in entries:
            if plan.should_store(entry):
                archive.keep(entry)
            progress(plan.add(entry))


def _measure(
    plans: Sequence[Plan], order: SweepOptions, archive: Archive, timer: Timer
) -> Generator[tuple[Plan, Entry], None, None]:
    """A bare run's few releases are timed in the same turns, where there is memory for that."""
    is_bare_run = order.scope.is_bare_run
    are_timed_together = is_bare_run and default_memory_cap() >= len(plans) * MEMORY_PER_JOB
    jobs, to_time = order.jobs or default_jobs(), []
    with ExitStack() as held:
        for plan, following in zip_longest(plans, plans[1:]):
            if _install(plan, held):
                describe_this_machine(archive.history, archive.machine)
                known = known_leaks(plan.release) if is_bare_run else {}
                with (
                    _prefetching(following if plan.to_judge else None),
                    closing(judge_all(plan.torch, plan.to_judge, jobs, known)) as records,
                ):
                    yield from ((plan, record) for record in records)
                to_time.append(plan)
            if not (are_timed_together and following):
                yield from _time(to_time, timer)
                to_time.clear()
                held.close()


def _time(plans: Sequence[Plan], timer: Timer) -> Iterator[tuple[Plan, Entry]]:
    with ExitStack() as held:
        waiting = [(plan, held.enter_context(Measurer(plan.torch))) for plan in plans]
        while waiting:
            plan, measurer = waiting.pop(0)
            for request in plan.to_time:
                timed = plan.lacking_peaks.get(request.key(plan.release))
                others = [other for later, other in waiting if request in later.to_time]
                yield plan, timer.timing(measurer, request, timed, others)
            measurer.close()


def _install(plan: Plan, held: ExitStack) -> bool:
    """Hold the environment of each device. A device whose own install fails is left out."""
    missing: dict[str, str] = {}
    devices = plan.devices_needed
    for device in devices:
        # Only cuda has an environment of its own. The others would fail as cpu did, and as slowly.
        if "cpu" in missing and device != "cuda":
            missing[device] = missing["cpu"]
            continue
        try:
            held.enter_context(use_environment(plan.torch, device))
        except Unavailable as error:
            if str(error) not in missing.values():
                log.info(f"torch {plan.release} is left out on {device}: {error}")
            missing[device] = str(error)
    for request in plan.to_judge:
        if reason := missing.get(request.device):
            plan.entries.append(unsupported(request, plan.release, reason).record)
    plan.to_judge = [request for request in plan.to_judge if request.device not in missing]
    plan.to_time = [request for request in plan.to_time if request.device not in missing]
    if len(missing) == len(devices):
        plan.failure = missing[devices[0]]
    return plan.failure is None


@contextmanager
def _prefetching(plan: Plan | None) -> Iterator[None]:
    """Waits for the install at the end, so that it cannot disturb the timings that follow."""
    device = plan.devices_needed[0] if plan else "cpu"
    with closing(Prefetcher(device)) as prefetcher:
        if plan and isinstance(plan.torch, str) and plan.release not in installed_versions(device):
            log.info(f"Installing torch {plan.release} in the background")
            prefetcher.fetch(plan.release)
        yield
        prefetcher.wait()
