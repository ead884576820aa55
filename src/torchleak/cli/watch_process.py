"""`torchleak watch --pid`: follows a process that is already running, and leaves it as it is."""

import argparse
import contextlib
import os
import signal
import time
from collections.abc import Callable, Iterator

import psutil

from torchleak.cli.console import notify
from torchleak.measuring.process_tree import host_room
from torchleak.measuring.request import Request
from torchleak.protocol.jobs import Step
from torchleak.support.errors import UsageError
from torchleak.targets.command import read_command
from torchleak.targets.target import Target
from torchleak.trace.model import Limits
from torchleak.watch.job import JobState
from torchleak.watch.judging_thread import pause_after
from torchleak.watch.outside.jobs import OutsideJob
from torchleak.watch.outside.sampler import resident_bytes

_SECONDS_BETWEEN_LOOKS = 0.1


def find_process(pid: int) -> tuple[psutil.Process, Target]:
    try:
        process = psutil.Process(pid)
        if resident_bytes(process):
            return process, read_command([process.name().replace(os.sep, "_")], Step())
        if process.status() == psutil.STATUS_ZOMBIE:
            raise UsageError(f"process {pid} has already ended; name one that is running")
    except psutil.NoSuchProcess:
        raise UsageError(f"there is no process {pid} on this machine; see `ps -e`") from None
    except psutil.AccessDenied:
        pass
    raise UsageError(
        f"the memory of process {pid} cannot be read; name a program of yours, or watch it as the "
        "user who started it"
    )


def follow(
    process: psutil.Process,
    target: Target,
    options: argparse.Namespace,
    show: Callable[[JobState], None],
) -> JobState:
    """Until it ends, or we are asked to."""
    limits = Limits(options.budget)
    request = Request(target, limits=limits, tolerate=options.tolerate, is_watched=True)
    with _noting_interruptions() as interruptions:
        job, due = OutsideJob(request, process, is_child=False), 0.0
        notify(f"torchleak: watching {target.name} (pid {process.pid}) until it ends, or Ctrl-C")
        while job.sampler.is_alive() and not interruptions:
            if (now := time.monotonic()) >= due:
                started = time.thread_time()
                state = job.appraise(host_room())
                due = now + pause_after(time.thread_time() - started)
                if state.verdict.processes:
                    show(state)
            time.sleep(_SECONDS_BETWEEN_LOOKS)
        return job.leave()


@contextlib.contextmanager
def _noting_interruptions() -> Iterator[list[int]]:
    """KeyboardInterrupt could leave the trace with half of a reading."""
    noted: list[int] = []
    numbers = [signal.SIGINT, signal.SIGTERM]
    numbers += [signal.SIGHUP] * (signal.getsignal(signal.SIGHUP) != signal.SIG_IGN)  # nohup
    before = {n: signal.signal(n, lambda number, frame: noted.append(number)) for n in numbers}
    try:
        yield noted
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
