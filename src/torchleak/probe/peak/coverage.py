"""How much of the program's data the peak stands for."""

from __future__ import annotations

import time
from typing import Callable, Sequence

from torchleak.probe.peak.loaders import LoaderLookahead
from torchleak.probe.peak.phases import PhaseHooks
from torchleak.probe.peak.step_sizes import (
    SizeSeries,
    larger_item_is_ahead,
    longer_line_is_ahead,
    size_is_scheduled,
)
from torchleak.probe.sampler import StepCounter
from torchleak.protocol.peak import VARIATIONS, Variation
from torchleak.trace.steps import TRAINING, LoopProgress, StepKind

_STEPS_BEFORE_LOOKING = 3


class _StepKindSizes:
    def __init__(self) -> None:
        self.began = time.monotonic()
        # The first steps also make workspaces, buckets and compiled code.
        self.inputs = SizeSeries(1, heeds_skipped=True)
        self.made, self.blocks = SizeSeries(2), SizeSeries(1)
        self.totals = (0, 0)
        self.largest_block = self.backward_passes = 0
        self.accumulates = False
        self.larger_ahead_in_pass: int | None = None
        self.has_looked_ahead = self.is_scheduled = False
        self.passes = 1

    @property
    def variation(self) -> Variation:
        series = (self.inputs, self.made) if any(self.totals) else (self.blocks,)
        seen = max((each.variation for each in series), key=VARIATIONS.index)
        is_ahead = self.is_scheduled or self.larger_ahead_in_pass == self.passes
        return "larger_ahead" if is_ahead and seen != "varied" else seen


class Coverage:
    def __init__(self, phases: PhaseHooks, budget: float) -> None:
        self._phases, self._budget = phases, budget
        self.loaders = LoaderLookahead(budget, lambda: phases.ledger.mark("delivery"))
        self._kinds: dict[StepKind, _StepKindSizes] = {}
        self._latest: _StepKindSizes | None = None
        self._began: float | None = None

    @property
    def variation(self) -> Variation:
        """Of the latest steps of the main source, unless a loader's batches account for it."""
        if self._latest is None or (self.loaders.explains_steps and not self._latest.is_scheduled):
            return "constant"
        return self._latest.variation

    def step_ended(
        self,
        counter: StepCounter,
        running: Sequence[LoopProgress],
        on_progress: Callable[[], object],
        *,
        is_main: bool,
    ) -> None:
        """`is_main`: no other source of steps says more."""
        kind, ledger = counter.step_kind, self._phases.ledger
        sizes = self._kinds.get(kind) or self._kinds.setdefault(kind, _StepKindSizes())
        largest = ledger.take_largest_block()
        for each in self._kinds.values():
            each.largest_block = max(each.largest_block, largest)
        if counter.step <= 0 or kind.is_repeated:
            return
        self._measure(sizes, counter)
        is_validating = kind.source == "model" and ledger.context.phase == "evaluation"
        if not is_main and not is_validating:
            return
        self.loaders.step_ended()
        if is_main:
            self._latest = sizes
        self._began = self._began or time.monotonic()
        is_due = time.monotonic() - self._began >= self._budget
        steps_vary = sizes.variation != "constant"
        awaits_optimizer = is_main and kind.source != "optimizer" and self._phases.optimizers
        if counter.step >= 2 and not (awaits_optimizer and ledger.context.phase != "evaluation"):
            self.loaders.look(
                is_due=is_due,
                steps_vary=steps_vary,
                accumulates=sizes.accumulates,
                on_progress=on_progress,
            )
        is_late = time.monotonic() - sizes.began >= self._budget / 2
        if is_late and counter.step >= _STEPS_BEFORE_LOOKING and not sizes.has_looked_ahead:
            sizes.has_looked_ahead = True
            shares = (each.share_done for each in running if each.share_done)
            is_alike = not steps_vary and not self.loaders.is_in_use
            if is_alike and (larger_item_is_ahead(shares) or longer_line_is_ahead(counter.step)):
                sizes.larger_ahead_in_pass = counter.passes
            sizes.is_scheduled = not steps_vary and size_is_scheduled(running)

    def _measure(self, sizes: _StepKindSizes, counter: StepCounter) -> None:
        """A validation pass between two steps of training is no part of either."""
        trains = counter.step_kind.source in TRAINING
        made, fed = self._phases.ledger.bytes_made(), self._phases.elements_fed
        totals = (
            fed["forward"] + (0 if trains else fed["evaluation"]),
            made["forward"] + (0 if trains else made["evaluation"]),
        )
        if counter.step_kind.source in ("loop", "batch"):  # not every iteration is heard of
            totals = (0, 0)
        sizes.inputs.add(totals[0] - sizes.totals[0], counter.passes)
        sizes.made.add(totals[1] - sizes.totals[1], counter.passes)
        sizes.blocks.add(sizes.largest_block, counter.passes)
        passes = self._phases.backward_passes
        sizes.accumulates |= trains and counter.step > 1 and passes - sizes.backward_passes > 1
        sizes.totals, sizes.largest_block, sizes.backward_passes = totals, 0, passes
        sizes.passes = counter.passes
