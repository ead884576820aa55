"""Sorts a ledger's blocks into categories, by what they were seen as and by how long they lived."""

from __future__ import annotations

from bisect import bisect_left
from collections import Counter
from dataclasses import replace
from typing import Sequence

from torchleak.probe.peak.ledger import ALIVE, Block, Ledger
from torchleak.probe.peak.phases import PhaseHooks
from torchleak.probe.peak.purposes import Purpose, workspace_of_size
from torchleak.protocol.peak import CATEGORIES, BlockGroup, Moment, TimelinePoint

_MOST_POINTS = 400


def step_around(step_ends: Sequence[int], time: int) -> tuple[int, int]:
    index = bisect_left(step_ends, time)
    return step_ends[index - 1] if index else 0, step_ends[index] if step_ends[index:] else ALIVE


class BlockSorter:
    def __init__(self, phases: PhaseHooks, ledger: Ledger, step_ends: Sequence[int]) -> None:
        self._phases, self._ledger, self._ends = phases, ledger, step_ends
        self._backward_starts = ledger.marks["backward_start"]
        self._backward_ends = [*ledger.marks["backward_end"], ALIVE]  # the last may be running
        denial = self._ledger.denial
        self._ran_out_at = denial.block.born if denial else None
        labels = (block.label for block in self._ledger.blocks if block.role == "parameters")
        shapes = (label.shape for label in labels if label)
        self._parameter_shapes = {tuple(sorted(shape)) for shape in shapes if shape is not None}

    def moment(self, event: Block | None, allocated: int) -> Moment:
        """Without the number of its step."""
        if event is None:
            return Moment(allocated, 0, None, None, ())
        alive = (block for block in self._ledger.blocks if block.born <= event.born < block.died)
        alike = Counter(map(self.holding, alive))
        holdings = [replace(holding, count=count) for holding, count in alike.items()]
        holdings.sort(key=lambda holding: -holding.size)
        context = event.context
        if context.operator is None:
            return Moment(allocated, 0, context.phase, event.site, tuple(holdings))
        return Moment(
            allocated, 0, context.phase, context.site, tuple(holdings), context.operator, event.site
        )

    def holding(self, block: Block) -> BlockGroup:
        category, label = self._category(block), block.label
        purpose = self._purpose(block)
        sees_saved_tensors = not self._phases.graphs.has_saving_hooks
        return BlockGroup(
            category,
            block.size,
            1,
            block.site,
            block.context.phase,
            (label and label.module) or block.context.module,
            label.shape if label else None,
            str(label.dtype).rpartition(".")[2] if label else None,
            is_per_batch=self._is_per_batch(block, category),
            is_unused_graph=category == "activations" and self._never_used(block),
            is_spare_output=sees_saved_tensors
            and block.role == "output"
            and category != "activations",
            operator=block.context.operator,
            name=purpose.name if purpose else None,
        )

    def timeline(self, event: Block | None) -> tuple[tuple[TimelinePoint, ...], tuple[int, ...]]:
        """The highest moment of each stretch of `event`'s step, and each category's highest."""
        if event is None:
            return (), (0,) * len(CATEGORIES)
        start, end = step_around(self._ends, event.born)
        end = min(end, event.born if event.born == self._ran_out_at else self._ledger.clock)
        levels, changes = [0] * len(CATEGORIES), []
        for block in self._ledger.blocks:
            if block.born <= end and block.died > start:
                index = CATEGORIES.index(self._category(block))
                if block.born <= start:
                    levels[index] += block.size
                else:
                    changes.append((block.born, index, block.size, block.context.phase))
                if block.died <= end:
                    changes.append((block.died, index, -block.size, block.context.phase))
        changes.sort()
        phase = next((phase for _, _, size, phase in changes if size > 0), event.context.phase)
        points = {-1: TimelinePoint(phase, tuple(levels))}
        highest = list(levels)
        for number, (_, index, size, born_in) in enumerate(changes):
            levels[index] += size
            highest[index] = max(highest[index], levels[index])
            phase = born_in if size > 0 else phase
            stretch = number * _MOST_POINTS // len(changes)
            if stretch not in points or sum(levels) > sum(points[stretch].levels):
                points[stretch] = TimelinePoint(phase, tuple(levels))
        return tuple(points.values()), tuple(highest)

    def _is_per_batch(self, block: Block, category: str) -> bool:
        """Whether it grows with the batch. Autocast's copies of weights and gradients do not."""
        is_passing = category in ("activations", "temporaries") or block.role == "output"
        in_pass = block.context.phase in ("forward", "backward", "evaluation")
        shape = block.label.shape if block.label else None
        is_like_a_weight = shape is not None and tuple(sorted(shape)) in self._parameter_shapes
        return is_passing and in_pass and not is_like_a_weight

    def _purpose(self, block: Block) -> Purpose | None:
        is_libraries = (
            block.died == ALIVE and not block.label and self._ledger.device_type == "cuda"
        )
        return block.purpose or (workspace_of_size(block.size) if is_libraries else None)

    def _category(self, block: Block) -> str:
        if purpose := self._purpose(block):
            return purpose.category
        role, phase = block.role, block.context.phase
        if role in CATEGORIES:
            return role
        if role == "buffers":
            return "other"
        if self._is_freed_by_backward(block):
            return "activations"
        step_end = step_around(self._ends, block.born)[1]
        if block.died != ALIVE and block.died <= step_end:
            return "temporaries"
        ran_out = self._ran_out_at is not None and step_end == ALIVE
        return "temporaries" if ran_out and phase not in ("setup", "step") else "other"

    def _is_freed_by_backward(self, block: Block) -> bool:
        starts, ends = self._backward_starts, self._backward_ends
        index = bisect_left(starts, block.died) - 1
        if index < 0 or block.died == ALIVE:
            return False
        return block.born <= starts[index] and block.died <= ends[index]

    def _never_used(self, block: Block) -> bool:
        starts = self._backward_starts
        if bisect_left(starts, block.born) < bisect_left(starts, block.died):
            return False
        # Where the run ended first, a backward pass may have been about to come.
        was_cut_short = block.died > (self._ran_out_at or ALIVE - 1)
        may_train = block.context.phase != "evaluation" and (starts or self._phases.optimizers)
        return block.context.phase != "backward" and not (was_cut_short and may_train)
