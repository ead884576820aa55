"""Keeps a search on one device, where the program chooses its own."""

from dataclasses import replace

from torchleak.bisection.axis import PreparedRelease
from torchleak.bisection.gauge import Gauge, MeasuredRelease
from torchleak.history.fault import Reading


class OneDeviceGauge:
    """A release that cannot use the GPU, as with too old a driver, would pass for the fix."""

    def __init__(self, gauge: Gauge) -> None:
        self._gauge, self.metric = gauge, gauge.metric
        self.device = "cpu"
        """The GPU, once any release has used one."""
        self._has_passed_the_host = False

    @property
    def must_start_over(self) -> bool:
        """Whether a release was cleared on the host before another was seen on a GPU."""
        return self._has_passed_the_host and self.device != "cpu"

    def is_stored(self, candidate: PreparedRelease) -> bool:
        return self._gauge.is_stored(candidate)

    def measure(self, candidate: PreparedRelease) -> MeasuredRelease:
        return self._checked(self._gauge.measure(candidate))

    def measure_both(
        self, one: PreparedRelease, other: PreparedRelease
    ) -> tuple[MeasuredRelease, MeasuredRelease]:
        first, second = self._gauge.measure_both(one, other)
        return self._checked(first), self._checked(second)

    def _checked(self, trial: MeasuredRelease) -> MeasuredRelease:
        if trial.device not in (None, "cpu"):
            self.device = str(trial.device)
        # A leak on the host may have ended the run before the program came to the GPU.
        has_leak = self.metric == "leak" and trial.reading.faults
        if trial.device != "cpu" or not trial.reading.is_conclusive or has_leak:
            return trial
        if self.device == "cpu":
            self._has_passed_the_host = True
            return trial
        reason = f"it ran on cpu, and other releases on {self.device}; --device cpu compares all"
        return replace(trial, reading=Reading("unsupported", reason=reason), result=None)
