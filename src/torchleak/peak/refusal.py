"""A program that trains and only then uploads has shown its peak, although it must be ended."""

import time

from torchleak.peak.following import LEAST_STEPS, PeakSupervisor
from torchleak.protocol.jobs import Reply
from torchleak.protocol.messages import Message
from torchleak.protocol.peak import Profile, Stepped

# To raise or to take one more step, where it reports. What it was refused stays refused.
_SECONDS_TO_REPORT = 3.0


class RefusalAwareSupervisor(PeakSupervisor):
    steps_before_refusal = 0
    """Zero unless they were as many steps of training as a peak needs."""
    _has_optimizer = False
    _refused_at = 0.0

    @property
    def has_reported_since_refusal(self) -> bool:
        later = self.messages[self.heard_before_refusal :]
        trainers = {pid for pid, course in self.courses.items() if course.trains}
        return trainers <= {pid for pid, message in later if isinstance(message, Profile)}

    def hear(self, pid: int, message: Message) -> Reply | None:
        self._has_optimizer |= isinstance(message, Stepped) and message.has_optimizer
        return super().hear(pid, message)

    def refuse(self, reason: str) -> None:
        is_first = not self.refusal
        super().refuse(reason)
        sources = ("optimizer",) if self._has_optimizer else ("optimizer", "backward")
        steps = min((c.steps for c in self.courses.values() if c.source in sources), default=0)
        needed = max(LEAST_STEPS, self.request.limits.min_steps)
        if is_first and self.killed_for == "refusal" and steps >= needed:
            self.steps_before_refusal, self._refused_at = steps, time.monotonic()
            self.stop()

    def is_time_to_kill(self) -> bool:
        if not self.steps_before_refusal:
            return super().is_time_to_kill()
        is_late = time.monotonic() - self._refused_at > _SECONDS_TO_REPORT
        return is_late or self.has_reported_since_refusal or self.tree.exceeds(self.request.cap)
