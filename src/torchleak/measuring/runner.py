"""Follows one job: keeps its messages, enforces its limits, and ends it between steps.

Every command runs its jobs so. What differs between them is a StopRule.
"""

import contextlib
import subprocess
import threading
import time
from pathlib import Path
from typing import Any, Generic, Literal, TypeVar

from torchleak.environments.processes import tethered
from torchleak.measuring.interruption import WriteActivity
from torchleak.measuring.output import Output
from torchleak.measuring.process_tree import ProcessTree
from torchleak.measuring.request import Request
from torchleak.protocol.jobs import JOB_FILE, STOP_FILE, Reply
from torchleak.protocol.messages import (
    Environment,
    Final,
    Hello,
    Message,
    MissedTriton,
    PlaysRank,
    Progress,
    Question,
    Reading,
    ScriptEnded,
)
from torchleak.trace.steps import Identity

M = TypeVar("M", bound=Message)
Activity = Literal["busy", "listening", "idle"]

_SECONDS_BETWEEN_LOOKS = 0.5
_BUSY_SHARE = 0.05
# A process that is in mid-step is killed only when no file has changed for this long.
_STILL_SECONDS, _STILL_SECONDS_WHEN_PARKED, _LONGEST_WRITE_SECONDS = 1.5, 0.1, 60.0
_LONGEST_SECONDS_OF_A_LOG = 5.0
_IDLE_SECONDS_BEFORE_DRIVING = 3.0
_DRIVE = 'exec >/dev/null 2>"$1"; eval "$2"'


def create_flag_file(folder: Path, name: str) -> None:
    """Makes a file for the job's processes to find. A link needs no room on a full disk."""
    with contextlib.suppress(OSError):
        try:
            (folder / name).touch()
        except OSError:
            (folder / name).hardlink_to(folder / JOB_FILE)


class StopRule:
    """Answers a job's processes, and tells when they have shown enough.

    This one leaves that to them: the job ends when one says that it is done.
    """

    job: "AnyRunner"
    _made_with: tuple[tuple[Any, ...], dict[str, Any]]

    def __new__(cls, *arguments: Any, **options: Any) -> Any:
        rule = super().__new__(cls)
        rule._made_with = arguments, options
        return rule

    def start_over(self) -> None:
        """Forgets all that it has heard."""
        arguments, options = self._made_with
        self.__dict__ = vars(type(self)(*arguments, **options))

    def answer(self, pid: int, message: Message) -> Reply | None:
        """It may stop the job."""
        return None

    def has_enough_after(self, silence: float) -> bool:
        """Asked now and then while no process says anything."""
        return False

    def awaits_report(self) -> bool:
        """Whether a job that was stopped must not be killed yet."""
        return False

    def on_refusal(self) -> None:
        """The program was kept from doing something, and is about to be killed for it."""


R = TypeVar("R", bound=StopRule)


class Runner(Generic[R]):
    def __init__(
        self,
        request: Request,
        rule: R,
        *,
        repeats: bool = False,
        cancelled: threading.Event | None = None,
    ) -> None:
        """`repeats`: the script is to be run again and again, since it has no step of its own."""
        self.request, self.rule, self.repeats = request, rule, repeats
        rule.job, self._cancelled = self, cancelled
        self.output = Output()
        self.messages: list[tuple[int, Message]] = []
        self.status: int | None = None
        """The first process's exit code, or minus the signal that ended it."""
        self.killed_for: Literal["time", "memory", "drive", "refusal"] | None = None
        self.refusal = ""
        self.heard_before_refusal = 0
        self.is_undone_whole = False
        """Every write will be undone, so it can be killed at any moment."""
        self.reads: tuple[str, ...] | None = None
        self.journal: Path | None = None
        self.activity: Activity = "busy"
        self.folder: Path | None = None
        self.drive_status: int | None = None
        self.drive_complaint = ""
        self.is_stopping = self.has_script_ended = self.has_missed_triton = False
        self.stepping: set[int] = set()
        self.ranks: dict[int, int] = {}
        """By pid."""
        self.held = contextlib.ExitStack()
        self._drive: subprocess.Popen[str] | None = None
        self._writing: WriteActivity | None = None
        self._cpu_seconds = 0.0

    def start_over(self) -> None:
        self.rule.start_over()
        fresh = Runner(self.request, self.rule, repeats=self.repeats, cancelled=self._cancelled)
        self.__dict__, self.rule.job = vars(fresh), self

    def begin(self, server: int) -> None:
        self.tree = ProcessTree(server)
        self.heard_at = self._looked_at = self._busy_at = time.monotonic()
        self._stopped_at = 0.0

    def close(self) -> None:
        self.held.close()

    def last(self, kind: type[M], pid: int | None = None) -> M | None:
        return next(reversed(self.all(kind, pid)), None)

    def all(self, kind: type[M], pid: int | None = None) -> list[M]:
        return [m for sender, m in self.messages if isinstance(m, kind) and pid in (None, sender)]

    @property
    def waits_for_requests(self) -> bool:
        """It is a server, and no --drive command is feeding it."""
        return self.activity == "listening" and self._drive is None

    def hear(self, pid: int, message: Message) -> Reply | None:
        if isinstance(message, Progress):
            self.stepping.add(pid)
        elif not isinstance(message, Question):
            self.messages.append((pid, message))
        match message:
            case MissedTriton():
                self.has_missed_triton = True
                self.stop()
                return None
            case Final():
                self.stepping.discard(pid)
                self.stop()
            case (
                Hello(rank=int(rank)) | PlaysRank(rank) | Reading(process=Identity(rank=int(rank)))
            ):
                self.ranks[pid] = rank
            case ScriptEnded() if not self.repeats:
                self.has_script_ended = True
        reply = self.rule.answer(pid, message)
        self.heard_at = time.monotonic()  # the time that the rule took was not the program's
        return Reply("repeat") if isinstance(message, ScriptEnded) and self.repeats else reply

    def stop(self) -> None:
        """Each process parks at the end of its step, and then all are killed together."""
        if not self.is_stopping:
            self.is_stopping = True
            self._stopped_at = time.monotonic()
            if self.folder:
                create_flag_file(self.folder, STOP_FILE)

    def refuse(self, reason: str) -> None:
        if not self.refusal:
            self.refusal, self.heard_before_refusal = reason, len(self.messages)
            if not self.killed_for and not self.is_stopping:
                self.killed_for = "refusal"
                self.rule.on_refusal()

    def is_time_to_kill(self) -> bool:
        now = time.monotonic()
        if self.tree.exceeds(self.request.cap):
            self.killed_for = self.killed_for or (None if self.is_stopping else "memory")
            return True
        if self.has_missed_triton and self.is_undone_whole:
            return True
        if self._cancelled and self._cancelled.is_set():
            self.stop()
        if self.is_stopping and not self.has_missed_triton and self.rule.awaits_report():
            return False
        if self.killed_for == "refusal":
            return True
        if self.is_stopping:
            return self.request.target.kind == "scenario" or self._has_finished_writing(now)
        if now - self._looked_at >= _SECONDS_BETWEEN_LOOKS:
            self._look(now)
        if not self.is_stopping and now - self.heard_at > self.request.step_timeout:
            self.killed_for = "time"
            self.stop()
        return False

    def _look(self, now: float) -> None:
        if self.request.target.kind == "scenario":
            self._looked_at, self.activity = now, "idle"  # its step says where its work ends
            return
        before, self._cpu_seconds = self._cpu_seconds, self.tree.cpu_seconds()
        if abs(self._cpu_seconds - before) > _BUSY_SHARE * (now - self._looked_at):
            self._busy_at = now
        self._looked_at = now
        is_silent = now - self.heard_at > 2 * _SECONDS_BETWEEN_LOOKS
        if is_silent:
            idles = now - self._busy_at > 2 * _SECONDS_BETWEEN_LOOKS
            self.activity = "busy" if not idles else "listening" if self._serves() else "idle"
        if self.request.drive:
            self._follow_drive(self.request.drive, now)
        if is_silent and self.rule.has_enough_after(now - self.heard_at):
            self.stop()
        elif is_silent and self.drive_status is not None and self.activity != "busy":
            self.killed_for = "drive"
            self.stop()

    def _serves(self) -> bool:
        """Ranks listen to each other, and when they all wait they have hung."""
        return self.tree.is_listening() and (not self.ranks or self.request.drive is not None)

    def _follow_drive(self, command: str, now: float) -> None:
        if self.folder is None or self.drive_status is not None:
            return
        complaints = self.folder / "drive-errors"
        if self._drive is None:
            waits = self.last(Environment) and now - self._busy_at > _IDLE_SECONDS_BEFORE_DRIVING
            if waits or self.tree.is_listening():
                words: list[str | Path] = ["/bin/sh", "-c", _DRIVE, "sh", complaints, command]
                self._drive = self.held.enter_context(tethered(words))
        elif self._drive.poll() is not None:
            self.drive_status = self._drive.returncode
            text = complaints.read_text(errors="replace").strip()
            self.drive_complaint = text.rpartition("\n")[2][:300]

    def _has_finished_writing(self, now: float) -> bool:
        writing = self._writing = self._writing or WriteActivity(self.tree)
        if not self.is_undone_whole:
            writing.look()
        if self.stepping & self.tree.pids():
            wanted = _STILL_SECONDS
        else:
            wanted = _STILL_SECONDS_WHEN_PARKED if writing.sizes else 0.0
        return (
            time.monotonic() - writing.changed_at >= wanted
            or now - writing.saved_at > _LONGEST_SECONDS_OF_A_LOG
            or now - self._stopped_at > _LONGEST_WRITE_SECONDS
        )


AnyRunner = Runner[Any]
