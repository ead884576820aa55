"""The runs in which a program is inspected."""

import dataclasses
from pathlib import Path
from typing import Any

from torchleak.environments.cache import use_extras
from torchleak.environments.interpreter import Interpreter
from torchleak.measuring.request import Request
from torchleak.measuring.results import Subject
from torchleak.measuring.runner import Runner, StopRule
from torchleak.protocol.findings import ReachedStep
from torchleak.protocol.inspections import MayInspect, MemrayLocation, MemrayWanted
from torchleak.protocol.jobs import Reply
from torchleak.protocol.messages import Final, Message, Stopped
from torchleak.records.model import Record
from torchleak.support.errors import Unavailable

MEMRAY = "memray>=1.11"
# Walking every object, or reading symbols, can take longer than any step of the workload.
_LEAST_TIMEOUT = 120.0


class InspectionRule(StopRule):
    """Chooses the process to inspect, and puts memray beside its interpreter, never into it."""

    def __init__(self, earlier: int) -> None:
        """`earlier` is how many of the command's programs take steps before the one to inspect."""
        self._earlier = earlier

    def answer(self, pid: int, message: Message) -> Reply | None:
        if isinstance(message, MayInspect) and len(self.job.stepping - {pid}) < self._earlier:
            return Reply("stop")
        if not isinstance(message, MemrayWanted):
            return None
        self.job.stepping.add(pid)
        try:
            extras = use_extras(Interpreter(Path(message.executable)), [MEMRAY])
            return MemrayLocation(
                folders=tuple(map(str, self.job.held.enter_context(extras).package_dirs))
            )
        except Unavailable as error:
            return MemrayLocation(why_not=f"memray is not to be had: {str(error).rstrip('.')}")

    @property
    def inspected(self) -> int | None:
        """The pid that reported first, where a server has several identical workers."""
        return next((pid for pid, message in self.job.messages if isinstance(message, Final)), None)

    def ended_after(self) -> int | None:
        """The steps that it was seen to take, if the program came to its own end too soon."""
        if not self.job.last(Stopped) and (self.job.is_stopping or self.job.status != 0):
            return None
        return max((reached.step for reached in self.job.all(ReachedStep)), default=0)


Inspecting = Runner[InspectionRule]


def inspecting(request: Request, *, repeats: bool = False, earlier: int = 0) -> Inspecting:
    request = dataclasses.replace(request, timeout=max(request.step_timeout, _LEAST_TIMEOUT))
    return Runner(request, InspectionRule(earlier), repeats=repeats)


def judged_process(record: Record, subject: Subject) -> tuple[dict[str, Any] | None, int]:
    """Its entry in `processes`, and how many programs a shell ran before it."""
    processes = record.details.get("processes", [])
    own = {"rank": subject.process.rank, "verdict": record.verdict, "steps": record.steps}
    own["bytes_per_step"] = record.bytes_per_step
    for index, process in enumerate(processes):
        if process.items() >= own.items():
            is_main = [each["role"] == "main" for each in processes[: index + 1]]
            return process, sum(is_main) - 1 if is_main[-1] else 0
    return None, 0
