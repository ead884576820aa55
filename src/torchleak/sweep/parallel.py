"""Takes one release's verdicts on several cores. Verdicts count bytes, so sharing costs nothing."""

import os
from collections import deque
from collections.abc import Generator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed, wait
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass

import psutil

from torchleak.measuring.measurer import Measurer, Torch
from torchleak.measuring.process_tree import default_memory_cap
from torchleak.measuring.request import Request
from torchleak.measuring.results import Result
from torchleak.records.model import Key, Record
from torchleak.support.units import GIB
from torchleak.sweep.known_leaks import confirm_or_judge

# torch, its warm servers, and the 1 GiB that a leak may pile up.
MEMORY_PER_JOB = 3 * GIB
_MOST_JOBS_BY_DEFAULT = 4
# A real GPU's memory, and its driver's counters, are shared by every process.
_ONE_AT_A_TIME = ("cuda", "mps")


@dataclass(frozen=True)
class _RequestWithSharedCap(Request):
    """The smaller cap is not stored as a setting: a run that exceeds it is repeated alone."""

    jobs: int = 1

    @property
    def cap(self) -> int | None:
        whole = super().cap
        return whole and whole // self.jobs


def default_jobs() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    # Not every cluster binds a job to the cores that it was given.
    if (allotted := os.environ.get("SLURM_CPUS_ON_NODE", "")).isdecimal():
        cores = min(cores or 1, int(allotted))
    return max(1, min(cores or 1, default_memory_cap() // MEMORY_PER_JOB, _MOST_JOBS_BY_DEFAULT))


def judge_all(
    release: Torch,
    requests: Sequence[Request],
    jobs: int,
    known: Mapping[Key, Record] | None = None,
) -> Generator[Record, None, None]:
    """The records in the order in which they finish. The `known` leaks are only confirmed."""
    alone = [request for request in requests if request.device in _ONE_AT_A_TIME]
    together = [request for request in requests if request.device not in _ONE_AT_A_TIME]
    jobs = max(1, min(jobs, len(together)))
    with closing(_judge(release, together, jobs, known or {})) as results:
        for request, result in results:
            if jobs > 1 and result.ran_out_of == "host":
                alone.append(request)
            else:
                yield result.record
    with closing(_judge(release, alone, 1, known or {})) as results:
        yield from (result.record for _, result in results)


def _judge(
    release: Torch, requests: list[Request], jobs: int, known: Mapping[Key, Record]
) -> Generator[tuple[Request, Result], None, None]:
    # Each device and preload needs a server of its own. Working from both ends of the sorted queue
    # keeps two threads from starting the same ones.
    waiting = deque(sorted(requests, key=lambda request: (request.device, request.target.preload)))
    earlier = set(psutil.Process().children(recursive=True))

    def judge_next() -> tuple[Request, Result]:
        measurer, take = worker = idle.pop()
        try:
            request = take()
            capped = _RequestWithSharedCap(**vars(request), jobs=jobs)
            return request, confirm_or_judge(measurer, capped, known)
        finally:
            idle.append(worker)

    with ExitStack() as held, ThreadPoolExecutor(jobs) as pool:
        idle = [
            (held.enter_context(Measurer(release)), waiting.pop if n % 2 else waiting.popleft)
            for n in range(jobs)
        ]
        futures = []
        try:
            for _ in requests:
                futures.append(pool.submit(judge_next))
            yield from (future.result() for future in as_completed(futures))
        finally:
            # Threads cannot be interrupted, so end the processes that they wait for.
            pool.shutdown(wait=False, cancel_futures=True)
            while running := [future for future in futures if future.running()]:
                for process in set(psutil.Process().children(recursive=True)) - earlier:
                    with suppress(psutil.Error):
                        process.kill()
                wait(running, timeout=0.1)
