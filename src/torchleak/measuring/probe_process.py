"""Starts the probe's fork server in an interpreter, and hands it one job at a time."""

import contextlib
import functools
import json
import os
import selectors
import shutil
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Mapping
from pathlib import Path

from torchleak.measuring.interruption import Interruption
from torchleak.measuring.runner import AnyRunner, create_flag_file
from torchleak.measuring.switchboard import Switchboard
from torchleak.probe.libc import IS_DARWIN
from torchleak.protocol.jobs import (
    COMPILE_CACHE,
    FINISHED_FILE,
    INTERRUPTED_FILE,
    JOB_FILE,
    KEEPER_FILE,
    STOP_FILE,
    UNSEEN_FILE,
    Job,
    Prepare,
    Reply,
)
from torchleak.protocol.messages import Cleared, Exited, Message, Raised, Ready, Refused, Started
from torchleak.protocol.wire import Decoder, encode
from torchleak.support.errors import Unavailable
from torchleak.support.paths import PACKAGE_DIR
from torchleak.support.progress import log

_POLL_SECONDS = 0.02
_SECONDS_BETWEEN_LISTS = 0.5
_READ_BYTES = 1 << 20


class ProbeProcess:
    """Closing the order pipe, which our death does too, makes it end every process under it."""

    def __init__(self, executable: Path, variables: Mapping[str, str], prepare: Prepare) -> None:
        orders_in, self._orders = os.pipe()
        self._events, events_out = os.pipe()
        self._output, output_out = os.pipe()
        start = PACKAGE_DIR / "probe" / "startup" / "sitecustomize.py"
        try:
            self._process = subprocess.Popen(
                [executable, start, "serve", str(orders_in), str(events_out)],
                stdin=subprocess.DEVNULL,
                stdout=output_out,
                stderr=output_out,
                pass_fds=(orders_in, events_out),
                env=variables,
                start_new_session=True,  # Ctrl-C is ours to handle
            )
        except OSError as error:
            self._close_pipes()
            raise Unavailable(f"cannot start {executable}: {error.strerror}") from None
        finally:
            for fd in (orders_in, events_out, output_out):
                os.close(fd)
        os.set_blocking(self._output, False)
        os.set_blocking(self._events, False)
        self._decoder = Decoder()
        self._folder: Path | None = None
        self._order(prepare)

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def run(self, job: Job, runner: AnyRunner) -> None:
        """Returns when the job and all of its processes have ended, after a Ctrl-C too."""
        with selectors.DefaultSelector() as selector, contextlib.ExitStack() as stack:
            run = _Run(job, runner)
            stack.callback(self._drain, run)
            stack.callback(runner.close)
            selector.register(self._output, selectors.EVENT_READ, lambda: self._drain(run))
            selector.register(self._events, selectors.EVENT_READ, lambda: self._hear(run))
            runner.begin(self._process.pid)
            stack.callback(runner.tree.kill_orphans)
            stack.callback(run.hang_up)
            try:
                self._follow(run, selector, runner.is_time_to_kill)
            except KeyboardInterrupt:
                if run.is_ended_gently:
                    log.warning("Letting the program finish its writes; Ctrl-C again kills it")
                    self._follow(run, selector, lambda: True)
                raise
            finally:
                if not run.is_over:
                    self._kill(runner)
                    run.give_up()
                    self._abandon()

    def _follow(
        self, run: "_Run", selector: selectors.BaseSelector, is_time_to_end: Callable[[], bool]
    ) -> None:
        runner = run.runner
        while not run.is_over:
            if self._folder and not runner.folder:
                hear = functools.partial(self._hear_process, run)
                run.switchboard = Switchboard(self._folder, selector, hear)
                for name in (STOP_FILE, INTERRUPTED_FILE, FINISHED_FILE, UNSEEN_FILE):
                    (self._folder / name).unlink(missing_ok=True)
                shutil.rmtree(self._folder / COMPILE_CACHE, ignore_errors=True)
                (self._folder / JOB_FILE).write_bytes(encode(run.job))
                runner.folder = self._folder
                self._order(None)
            ready = selector.select(_POLL_SECONDS)
            for key, _ in ready:
                key.data()
            run.look_for_outsiders()
            if run.is_over:
                return
            if not self.alive:
                if runner.status is None:
                    runner.status = self._process.returncode
                return
            run.tell_what_is_open()
            if run.interruption:
                if run.interruption.is_finished():
                    run.give_up()
            elif runner.status is not None or is_time_to_end():
                if run.is_ended_gently:
                    self._drain(run)
                    run.interrupt()
                elif runner.status is None:
                    self._kill(runner)

    def _kill(self, runner: AnyRunner) -> None:
        runner.tree.kill()
        if not self._folder:  # it is still importing
            self._process.kill()

    def _abandon(self) -> None:
        """The server ends what is left of the job, and then itself."""
        os.dup2(self._events, self._orders, inheritable=False)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(timeout=10)
        self._process.kill()
        self._process.wait()

    def close(self) -> None:
        self._close_pipes()
        try:
            self._process.wait(timeout=10 if self._folder else 0.2)
        except subprocess.TimeoutExpired:  # still importing torch
            with contextlib.suppress(OSError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)

    def _order(self, order: Prepare | None) -> None:
        with contextlib.suppress(BrokenPipeError):
            os.write(self._orders, encode(order))

    def _hear(self, run: "_Run") -> None:
        runner = run.runner
        try:
            data = os.read(self._events, _READ_BYTES)
        except BlockingIOError:
            return
        for message in self._decoder.feed(data):
            match message:
                case Ready(folder):
                    self._folder = Path(folder)
                case Started(pid, sees_every_write):
                    runner.tree.worker, runner.is_undone_whole = pid, sees_every_write
                case Refused(reason):
                    runner.refuse(reason)
                case Exited(status):
                    runner.status = -signal.SIGKILL if run.interruption else status
                case Cleared(reads):
                    runner.reads, run.is_over = reads, True

    def _hear_process(self, run: "_Run", pid: int, message: Message) -> Reply | None:
        if isinstance(message, Raised):  # if a refusal caused it, the server has said so by now
            self._hear(run)
        return run.runner.hear(pid, message)

    def _drain(self, run: "_Run") -> None:
        with contextlib.suppress(BlockingIOError):
            data = os.read(self._output, _READ_BYTES)
            if not run.interruption:  # or else it is the traceback of our Ctrl-C
                run.runner.output.add(data)

    def _close_pipes(self) -> None:
        for fd in (self._orders, self._events, self._output):
            os.close(fd)


class _Run:
    """How far one job has got towards its end."""

    def __init__(self, job: Job, runner: AnyRunner) -> None:
        self.job, self.runner = job, runner
        self.switchboard: Switchboard | None = None
        self.interruption: Interruption | None = None
        self.is_over = False
        self._told_at = 0.0

    @property
    def is_ended_gently(self) -> bool:
        has_started = self.runner.tree.worker is not None
        return bool(self.job.guard) and has_started and not self.runner.is_undone_whole

    def look_for_outsiders(self) -> None:
        """A process that a scheduler has started is no descendant, and hidden from the kernel."""
        runner, guard = self.runner, self.job.guard
        if guard and runner.folder and runner.tree.worker and not runner.tree.journal:
            runner.is_undone_whole &= not os.access(f"{runner.folder}/{UNSEEN_FILE}", 0)
            if not runner.is_undone_whole:
                runner.tree.journal = guard.journal

    def interrupt(self) -> None:
        if self.switchboard:
            self.switchboard.hear_what_waits()
        self._create_flag_file(INTERRUPTED_FILE)
        self.interruption = Interruption(self.runner.tree, self.runner.request.cap)
        if self.runner.status is None:
            self.interruption.press_ctrl_c()
        self.hang_up(is_deaf=True)

    def give_up(self) -> None:
        """Tells the fork server that it may now kill what is left of the program."""
        self._create_flag_file(FINISHED_FILE)

    def _create_flag_file(self, name: str) -> None:
        if self.runner.folder:
            create_flag_file(self.runner.folder, name)

    def hang_up(self, *, is_deaf: bool = False) -> None:
        if switchboard := self.switchboard:
            self.switchboard = None
            switchboard.close(is_deaf=is_deaf)

    def tell_what_is_open(self) -> None:
        """macOS does not tell the journal when the program has closed a file."""
        now, folder = time.monotonic(), self.runner.folder
        if IS_DARWIN and self.job.guard and folder and now - self._told_at > _SECONDS_BETWEEN_LISTS:
            self._told_at = now
            request = "still_open", list(self.runner.tree.files_being_written()), time.time()
            with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as line:
                line.settimeout(_POLL_SECONDS)
                line.connect(str(folder / KEEPER_FILE))
                line.sendall(json.dumps(request).encode() + b"\n")
