"""Follows a callable that trains for many steps, such as `trainer.fit()`, by those steps."""

import contextlib
import gc
import os
import time
from collections.abc import Callable

from torchleak.api.holders import Search
from torchleak.api.recording import Recording
from torchleak.probe.census import take_census
from torchleak.probe.program.hooks import install_hooks
from torchleak.probe.program.steps import Steps
from torchleak.probe.sampler import StepCounter
from torchleak.protocol.findings import GrowingObject
from torchleak.trace.model import Policy, Trace
from torchleak.trace.steps import Source, StepKind
from torchleak.verdict.judge import judge
from torchleak.verdict.stopping import census_due

# With fewer in a call, it is one step that has parts: a GAN's critic, or accumulated gradients.
_LEAST_STEPS: dict[Source, int] = {"optimizer": 10, "backward": 100}
# A shorter run is repeated, as often as it takes to see what each call leaves behind.
_LONG_RUN, _CALLS_OF_A_SHORT_RUN = 50, 8
FIRST_SUSPICION = 32
_ROWS = 16_384


class WholeRun(Recording):
    """The hooks are in torch until it is closed. A call is never cut short."""

    def __init__(self, work: Callable[[], object], policy: Policy, device: str | None) -> None:
        super().__init__(policy, device, _ROWS)
        self._work, self._steps = work, Steps(self._on_step)
        self._counters: dict[StepKind, StepCounter] = {}
        self._search: Search | None = None
        self._next_suspicion: float = float("inf")
        self._next_look = 0
        self._holders: list[GrowingObject] = []

    def record(self, *, find_holders: bool) -> Trace | None:
        """None if the one call that was made is itself a step."""
        self.callback(install_hooks(self._steps))
        self.callback(self._end_search)
        # The holders are sought in mid-run: a trainer that has finished does not run again.
        self._next_suspicion = FIRST_SUSPICION if find_holders else float("inf")
        deadline = time.monotonic() + self._policy.limits.budget
        self._call()
        if not (lead := self._lead()):
            return None
        calls = 1 if lead.step >= _LONG_RUN else _CALLS_OF_A_SHORT_RUN
        while self._is_open(calls := calls - 1) and time.monotonic() < deadline:
            before = lead.step
            self._call()
            if lead.step == before:
                break
        return self.trace()

    def holders(self) -> list[GrowingObject]:
        """Those seen in the measured calls, or else in one more."""
        if not self._holders and not self.has_run_out:
            self._search = Search(self._work, judge(self.trace()))
            with contextlib.suppress(Exception):  # the verdict stands
                self._call()
        return self._holders

    def _call(self) -> None:
        try:
            self._work()
        except Exception as error:
            if not self._lead() or not self.explains(error):
                raise
        finally:
            self._end_search()
        if self._lead():  # a trainer that is dropped is garbage, but not any step's
            self._steps.loader_passes += 1
            gc.unfreeze()
            gc.collect()
            gc.freeze()

    def _lead(self) -> StepCounter | None:
        counters = (self._counters.get(StepKind(source)) for source in _LEAST_STEPS)
        return next((c for c in counters if c and c.step >= _LEAST_STEPS[c.step_kind.source]), None)

    def _is_open(self, calls_left: int) -> bool:
        verdict = judge(self.trace())
        if self.has_run_out or verdict.faults or self.table.is_full:
            return False
        return calls_left > 0 or bool(verdict.doubts)

    def _on_step(self, counter: StepCounter) -> None:
        if os.getpid() != self.process.pid or not self.device.can_be_read():
            return
        self._counters[counter.step_kind] = counter
        if self._search:  # its censuses are on the heap, so nothing is read meanwhile
            if counter is self._lead() and not self._search.tick():
                self._end_search()
        elif not self.table.is_full and self.read(counter) and counter is self._lead():
            self._look_at_growth(counter)

    def _look_at_growth(self, counter: StepCounter) -> None:
        if counter.step < self._next_look:
            return
        self._next_look, trace = counter.step + counter.step // 4, self.trace()
        process = trace.processes[0]
        if depth := census_due(trace, process):
            process.censuses.append(take_census(counter, depth, self.host))
        if not self._holders and counter.step >= self._next_suspicion:
            self._next_suspicion = 2 * counter.step
            if (verdict := judge(trace)).outcome == "leak":
                self._search = Search(self._work, verdict)

    def _end_search(self) -> None:
        if self._search:
            self._search.close()
            self._holders, self._search = self._search.found, None
            gc.collect()
            gc.freeze()
