"""`watch`: the program runs to its own end, and its processes ask nothing and wait for nothing."""

from __future__ import annotations

from dataclasses import dataclass

from torchleak.protocol.jobs import Task
from torchleak.protocol.messages import Message

APART_FILE = "apart"
"""In the job's folder: the processes with a verdict of their own, which are nobody's `children`."""


@dataclass(frozen=True)
class Watch(Task):
    exact_heap = False


@dataclass(frozen=True)
class ProbeFailed(Message):
    """The probe cannot do its work in this process. The program goes on."""

    reason: str
