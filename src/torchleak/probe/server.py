"""Starts one fresh process per job, and sees to it that none outlives the controller.

On Linux it imports torch once and never computes: a fork after a parallel operation can hang. On
macOS, Metal and the Objective-C runtime are unsafe in a fork, so each worker starts Python afresh.
"""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import gc
import importlib
import os
import select
import shutil
import signal
import sys
import tempfile
import time
import traceback
from typing import Any, Callable, Iterator, NoReturn

from torchleak.probe.channel import Channel, read_job
from torchleak.probe.guard import report_writes
from torchleak.probe.leaving import leave_as_python_does, tidy_up
from torchleak.probe.libc import IS_DARWIN, LIBC
from torchleak.probe.processes import descendants, has_children, is_janitor, started_for, words_in
from torchleak.probe.trial import join_trial
from torchleak.protocol.jobs import (
    FINISHED_FILE,
    FOLDER_VARIABLE,
    INTERRUPTED_FILE,
    UNSEEN_FILE,
    Prepare,
    Program,
)
from torchleak.protocol.messages import Cleared, Exited, Failed, Message, Ready, Refused, Started
from torchleak.protocol.wire import Decoder, encode
from torchleak.undo.folder import undo_for_a_dead_owner
from torchleak.undo.keeper import Keeper

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_LONGEST_TEMP_PATH = 60  # a socket's whole path must fit in 104 bytes
_SECONDS_BETWEEN_LOOKS, _SECONDS_FOR_JANITORS, _SECONDS_TO_FINISH_ALONE = 0.01, 3.0, 30.0
_SECONDS_TO_DIE = 10.0
_STARTUP_FOLDER = os.path.join(os.path.dirname(os.path.abspath(__file__)), "startup")


def main(role: str, *arguments: str) -> NoReturn:
    if role == "serve":
        _serve(*map(int, arguments))
    _work(arguments[0], is_fork=False)


def _serve(orders_fd: int, events_fd: int) -> NoReturn:
    """The first order is a Prepare. Each later one says that a job lies in the folder."""
    os.set_inheritable(orders_fd, False)
    os.set_inheritable(events_fd, False)
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)  # orphans, even daemonised ones, come to us
    orders = _read(orders_fd)
    # An import cannot watch the pipe, and has no children to clear up yet.
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    _prepare(next(orders))
    _prctl(_PR_SET_PDEATHSIG, 0)
    is_short = len(os.fsencode(tempfile.gettempdir())) <= _LONGEST_TEMP_PATH
    folder = tempfile.mkdtemp(prefix="torchleak-", dir=None if is_short else "/tmp")
    try:
        os.write(events_fd, encode(Ready(folder)))
        for _ in orders:
            if not _run_job(folder, orders_fd, events_fd):
                break
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        tidy_up()
        os._exit(0)


def _run_job(folder: str, orders_fd: int, events_fd: int) -> bool:
    """False if the controller went away first."""

    def tell(message: Message) -> None:
        with contextlib.suppress(BrokenPipeError):
            os.write(events_fd, encode(message))

    guard = read_job(folder).guard
    keeper = Keeper(guard, folder, lambda reason: tell(Refused(reason))) if guard else None
    is_undone_whole = bool(guard and guard.undoes and keeper and keeper.has_kernel)
    worker = os.fork()
    if worker == 0:
        os.close(orders_fd)
        os.close(events_fd)
        _work(folder, keeper, is_fork=True)

    def has_controller() -> bool:
        """It takes a moment, in which the program's calls are served."""
        if keeper:
            keeper.serve(_SECONDS_BETWEEN_LOOKS)
        return not select.select([orders_fd], [], [], 0 if keeper else _SECONDS_BETWEEN_LOOKS)[0]

    try:
        tell(Started(worker, is_undone_whole))
        while (status := _reap(worker)) is None and has_controller():
            pass
        if status is not None:
            tell(Exited(status))
        is_undone_whole &= not os.path.exists(os.path.join(folder, UNSEEN_FILE))
        if guard and not is_undone_whole:
            _let_finish(worker, folder, has_controller)
    finally:
        # Before the keeper closes: it would take a later write for another program's.
        journal = guard.journal if guard else None
        _end_leftovers(worker, journal, spares_janitors=not is_undone_whole)
        if keeper:
            keeper.close()
    if select.select([orders_fd], [], [], 0)[0]:
        if guard:
            undo_for_a_dead_owner(guard.journal)
        return False
    reads = keeper.reads if keeper and is_undone_whole else None
    tell(Cleared(None if reads is None else tuple(reads)))
    return True


def _read(descriptor: int) -> Iterator[Any]:
    decoder = Decoder()
    for data in iter(lambda: os.read(descriptor, 1 << 16), b""):
        yield from decoder.feed(data)


def _prepare(order: Prepare) -> None:
    if not IS_DARWIN:
        sys.path.extend(order.package_dirs)
        gc.disable()
        # The probe's own modules too, or every worker would import them again.
        for name in (*order.modules, "torchleak.probe.scenario") if order.modules else ():
            with contextlib.suppress(Exception):  # the worker meets the failure, and reports it
                importlib.import_module(name)
        gc.freeze()
        gc.enable()
    sys.stdout.flush()


def _work(folder: str, keeper: Keeper | None = None, *, is_fork: bool) -> NoReturn:
    try:
        os.setpgid(0, 0)
        _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        signal.signal(signal.SIGINT, signal.default_int_handler)  # even under `torchleak ... &`
        job = read_job(folder)
        if keeper and job.guard:
            os.environ.update(job.guard.variables)
            keeper.enter()
        if isinstance(job.workload, Program):
            _exec_program(job.workload, folder)
        if not is_fork:
            sys.path.extend(job.package_dirs)
        elif IS_DARWIN:
            os.execv(sys.executable, [sys.executable, sys.argv[0], "work", folder])
        if is_fork:
            atexit._clear()  # the server's own, which would remove what its later forks need
        join_trial(job.guard, folder, is_fork=is_fork)
        report_writes(job.guard, folder)
        importlib.import_module("torchleak.probe.scenario").run(job, Channel(folder, tidy_up))
    except KeyboardInterrupt:
        leave_as_python_does()
    except BaseException:
        traceback.print_exc()
    os._exit(70)


def _exec_program(program: Program, folder: str) -> NoReturn:
    command = program.command
    search_path = filter(None, (_STARTUP_FOLDER, os.environ.get("PYTHONPATH")))
    os.environ.update({FOLDER_VARIABLE: folder, "PYTHONPATH": os.pathsep.join(search_path)})
    if program.path and "torch" in sys.modules:
        from torchleak.probe.program.trial_attachment import run_script

        run_script(command[1:], folder)
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    try:
        os.execvp(command[0], command)
    except OSError as error:
        reason = f"cannot start {command[0]}: {error.strerror}; check its #! line and permissions"
        Channel(folder).close(Failed(reason))


def _reap(worker: int) -> int | None:
    """The worker's exit code, or minus its signal, if it has ended. Orphans are reaped too."""
    with contextlib.suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if ended[0] == worker:
                status = ended[1]
                return -os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status)
    return None


def _let_finish(worker: int, folder: str, has_controller: Callable[[], bool]) -> None:
    """What they leave half-written would stay so. The controller interrupts them, or else we do."""
    finished, interrupted = (os.path.join(folder, n) for n in (FINISHED_FILE, INTERRUPTED_FILE))
    while not os.path.exists(finished) and has_controller():
        _reap(worker)
    with contextlib.suppress(OSError):  # a second Ctrl-C would cut its `finally` short
        os.close(os.open(interrupted, os.O_CREAT | os.O_EXCL))
        os.killpg(worker, signal.SIGINT if has_children() else 0)
    deadline = time.monotonic() + _SECONDS_TO_FINISH_ALONE
    while has_children() and time.monotonic() < deadline and not os.path.exists(finished):
        has_controller()
        time.sleep(0.002)
        _reap(worker)


def _end_leftovers(worker: int, journal: str | None, *, spares_janitors: bool) -> None:
    began = time.monotonic()
    while (marked := started_for(journal) if journal else []) or has_children():
        doomed, seconds = {*descendants(os.getpid()), *marked}, time.monotonic() - began
        if spares_janitors and seconds < _SECONDS_FOR_JANITORS:
            doomed = {pid for pid in doomed if not is_janitor(words_in(pid, "cmdline"))}
        if seconds > _SECONDS_TO_DIE:  # it may be another user's, under sudo
            journal = None
        # All are halted first, so that none acts on the death of another.
        for sent in (signal.SIGSTOP, signal.SIGKILL):
            for pid in doomed:
                with contextlib.suppress(OSError):
                    os.kill(pid, sent)
        time.sleep(0.002)
        _reap(worker)
    with contextlib.suppress(OSError):  # macOS hands no orphans to us
        os.killpg(worker, signal.SIGKILL)


def _prctl(option: int, value: int) -> None:
    if not IS_DARWIN:
        LIBC.prctl(option, ctypes.c_ulong(value), 0, 0, 0)
