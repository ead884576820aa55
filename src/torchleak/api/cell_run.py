"""Follows a notebook's cell by its loops and by torch's steps. The cell runs once, to its end."""

import contextlib
from collections.abc import Callable
from dataclasses import replace

from torchleak.api.report import Report, holders_of, make_report
from torchleak.api.whole_run import FIRST_SUSPICION, WholeRun
from torchleak.probe.failure import is_the_programs, summarise
from torchleak.probe.gpu_use import gpu_use
from torchleak.probe.program import events
from torchleak.probe.program.hooks import install_hooks
from torchleak.probe.program.loops import Loops
from torchleak.probe.sampler import StepCounter
from torchleak.trace.model import Limits, Policy, Trace
from torchleak.trace.steps import SOURCES
from torchleak.verdict.judge import judge
from torchleak.verdict.thresholds import MIN_STEPS


class _CellLoops(Loops):
    ends_idle_programs = False


class CellRun(WholeRun):
    def __init__(self, work: Callable[[], object], file: str, source: str) -> None:
        super().__init__(work, Policy("api", Limits(), 0), "auto")
        self._file, self._source = file, source
        self._next_suspicion = FIRST_SUSPICION
        self._trouble: str | None = None

    def run(self) -> None:
        """What the cell raises passes through, and `report` still tells of the steps before it."""
        with contextlib.ExitStack() as hooks:
            hooks.callback(events.stop)
            hooks.callback(install_hooks(self._steps))
            hooks.callback(self._end_search)
            hooks.callback(self._steps.loop.set, None)
            _CellLoops(self._steps).watch(self._file, self._source)
            try:
                self._work()
            except Exception as error:
                self.explains(error)
                raise

    def report(self) -> Report | None:
        """None if it took no step."""
        if self._trouble:
            return Report("inconclusive", self._trouble, device=gpu_use.find() or "cpu")
        verdict = judge(trace := self.trace())
        if not verdict.series:
            return None
        report = make_report(trace, verdict)
        holders = self._holders if report.verdict == "leak" else ()
        return replace(report, holders=holders_of(report, holders))

    def trace(self) -> Trace:
        self.device_name = self.process.device = gpu_use.find() or "cpu"
        return super().trace()

    def _on_step(self, counter: StepCounter) -> None:
        try:
            if not self._trouble:
                super()._on_step(counter)
        except Exception as error:
            if is_the_programs(error):
                raise
            self._trouble = f"the cell ran on unmeasured after {summarise(error)}"

    def read(self, counter: StepCounter, release: Callable[[], object] | None = None) -> bool:
        if has_read := super().read(counter, release):
            self.process.running = self._steps.running()
        return has_read

    def _lead(self) -> StepCounter | None:
        counters = (counter for counter in self._counters.values() if counter.step >= MIN_STEPS)
        return min(
            counters, key=lambda c: (SOURCES.index(c.step_kind.source), -c.step), default=None
        )
