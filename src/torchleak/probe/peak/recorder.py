"""Keeps the ledger from the import of torch on, and sums it up as a Profile."""

from __future__ import annotations

import os
from bisect import bisect_left
from collections import deque
from dataclasses import replace

from torchleak.probe import allocator, nullcuda
from torchleak.probe.channel import Channel
from torchleak.probe.gpu_use import gpu_use
from torchleak.probe.nullcuda import convolutions
from torchleak.probe.nullcuda.runtime import runtime
from torchleak.probe.observers import identify_process
from torchleak.probe.peak.categories import BlockSorter, step_around
from torchleak.probe.peak.coverage import Coverage
from torchleak.probe.peak.cuda_ledger import CudaLedger
from torchleak.probe.peak.guesses import Guesses
from torchleak.probe.peak.host_ledger import CpuLedger, HighWaterLedger, MpsLedger
from torchleak.probe.peak.host_peak import HostPeak, most_pinned_bytes
from torchleak.probe.peak.ledger import ALIVE, TORCH, Block, Context, Ledger
from torchleak.probe.peak.phases import PhaseHooks
from torchleak.probe.peak.purposes import SHARDED
from torchleak.probe.peak.shapes import label_results
from torchleak.probe.sampler import StepCounter
from torchleak.protocol.jobs import FOLDER_VARIABLE
from torchleak.protocol.peak import (
    Doubt,
    FailedRequest,
    FindPeak,
    Guess,
    MemoryPractices,
    Moment,
    PinnedSegment,
    Profile,
)
from torchleak.trace.steps import SOURCES
from torchleak.verdict.thresholds import MIN_STEPS

_BLOCKS_BETWEEN_PRUNINGS = 100_000
_STEPS_THAT_SHOW_A_RISE, _STEPS_THAT_SHOW_A_RATE = 4, 12


class PeakRecorder:
    def __init__(self, task: FindPeak) -> None:
        self._task = task
        self.ledger = _open_ledger(task)
        self.phases = PhaseHooks(self.ledger)
        self.coverage = Coverage(self.phases, task.budget or 0)
        self._host = HostPeak()
        self._guesses = None
        if not task.only_total:
            self.phases.install()
            self._guesses = Guesses(self.ledger) if task.device == "nullcuda" else None
        if task.budget is not None:
            self.coverage.loaders.install()
        if task.has_room_enough:
            runtime().nullcuda_give_room_enough()
        if task.communicator_bytes:
            runtime().nullcuda_set_communicator_bytes(task.communicator_bytes)
        if isinstance(self.ledger, CudaLedger):
            self.ledger.on_denial = self._denied
            if TORCH >= (2, 1):
                label_results(self.ledger)
        self._steps: dict[str, int] = {}
        self._steps_by_last_iteration: dict[str, int] | None = None
        self._ended_before_denial: dict[str, int] = {}
        self._levels: dict[str, deque[int]] = {}
        self._prune_at = _BLOCKS_BETWEEN_PRUNINGS

    @property
    def main_source(self) -> str:
        return min(self._steps, key=SOURCES.index, default="")

    def iteration_ended(self) -> None:
        self._steps_by_last_iteration = dict(self._steps)

    def step_ended(self, counter: StepCounter) -> None:
        ledger, source = self.ledger, counter.step_kind.source
        ledger.catch_up()
        self._host.read()
        if counter.step > 0:
            ledger.mark(source)
            self._steps[source] = self._steps.get(source, 0) + 1
            self._levels.setdefault(source, deque(maxlen=_STEPS_THAT_SHOW_A_RATE))
            self._levels[source].append(ledger.fullest().level)
        if source == "model" and ledger.context.phase == "evaluation":
            ledger.mark("evaluation")
        if ledger.context.phase == "setup" and source in ("scenario", "run", "function"):
            ledger.enter(Context("step"))
        if sum(len(part.blocks) for part in ledger.parts()) > self._prune_at:
            for part in ledger.parts():
                ends = self._step_ends(part)
                events = (part.top, part.denial and part.denial.block)
                spans = [step_around(ends, event.born) for event in events if event]
                part.forget_all_but([*spans, (step_around(ends, part.clock)[0], ALIVE)])
            kept = sum(len(part.blocks) for part in ledger.parts())
            self._prune_at = kept + _BLOCKS_BETWEEN_PRUNINGS

    def send_at_exit(self) -> None:
        folder = os.environ.get(FOLDER_VARIABLE)
        self.ledger.catch_up()
        ledger = self.ledger.fullest()
        is_used = ledger.peak or ledger.highest or ledger.denial
        if folder and (is_used or most_pinned_bytes(self._task.device)):
            Channel(folder).send(self.profile())

    def profile(self) -> Profile:
        host_peak = self._host.read()
        if not self._task.only_total:
            gpu_use.find()
            self.phases.label_everything()
        self.ledger.catch_up()
        ledger = self.ledger.fullest()
        sorter = BlockSorter(self.phases, ledger, self._step_ends(ledger))
        denial, refusal = ledger.denial, None
        if denial:
            moment = self._moment(sorter, ledger, denial.block, denial.allocated)
            refusal = FailedRequest(denial.block.size, denial.free, denial.reserved, moment)
        levels = list(self._levels.get(self.main_source, ()))
        rises = [after - before for before, after in zip(levels, levels[1:])]
        last = rises[1 - _STEPS_THAT_SHOW_A_RISE :]
        timeline, highest = sorter.timeline(denial.block if denial else ledger.top)
        guesses = self._guesses.all(self.phases.empty_input) if self._guesses else ()
        is_simulated = self._task.device == "nullcuda"
        return Profile(
            process=identify_process(),
            peak=self._moment(sorter, ledger, ledger.top, max(ledger.peak, ledger.highest)),
            reserved=ledger.reserved,
            steps=self._steps.get(self.main_source, 0),
            is_rising=len(levels) >= _STEPS_THAT_SHOW_A_RISE and min(last) > 0,
            refusal=refusal,
            phases=dict(ledger.phases),
            timeline=timeline,
            highest=highest,
            device_size=ledger.device_size,
            pinned=tuple(
                PinnedSegment(size, size - free, sorter.holding(pin))
                for free, pin, size in ledger.pinned
            ),
            practices=self._practices(ledger),
            doubts=tuple(sorted({*ledger.doubts, *self._doubts_on_nullcuda(guesses)})),
            other_devices=len(self.ledger.parts()) - 1,
            snapshot=self.ledger.snapshot,
            resident=self._host.own,
            gpu=ledger.index,
            host_peak=host_peak,
            host_at_import=self._host.at_import,
            pinned_bytes=most_pinned_bytes(self._task.device),
            convolution_workspace=convolutions.workspace_range() if is_simulated else (0, 0),
            nccl_bytes=runtime().nullcuda_most_nccl_bytes(ledger.index) if is_simulated else 0,
            guesses=guesses,
            scans=self.coverage.loaders.scans(),
            variation=self.coverage.variation,
            unused_loader_ratio=self.coverage.loaders.unused_ratio,
            skips_training=self._skips_training(),
            rise_per_step=max(0, min(rises)) if len(levels) == _STEPS_THAT_SHOW_A_RATE else 0,
        )

    def _skips_training(self) -> bool:
        if self.phases.optimizers:
            return not self.phases.optimizer_steps
        return "forward" in self.phases.elements_fed and not self.phases.backward_passes

    def _denied(self) -> None:
        """A lesser source ends its step early: a model's call before the loss, for one."""
        self.phases.label_everything()
        source, context = self.main_source, self.ledger.context
        ended = self._steps.get(source, 0)
        if source in ("backward", "model", "batch"):
            has_trained = self.phases.backward_passes or context.phase == "forward"
            if self.phases.optimizers and has_trained:
                ended = 0
            elif self._steps_by_last_iteration is not None:
                ended = self._steps_by_last_iteration.get(source, 0)
            elif source == "model" and context.module is None:
                ended -= 1
        self._ended_before_denial = {source: ended}

    def _main_ends(self, ledger: Ledger) -> list[int]:
        ends, denial = ledger.marks[self.main_source], ledger.denial
        if denial is None or self.main_source not in self._ended_before_denial:
            return ends
        later = [end for end in ends if end > denial.block.born]
        return ends[: self._ended_before_denial[self.main_source]] + later

    def _step_ends(self, ledger: Ledger) -> list[int]:
        """Between two steps of training, each call of a validation pass is a step of its own."""
        has_own_steps = self.main_source in ("scenario", "model")
        evaluations = () if has_own_steps else ledger.marks["evaluation"]
        return sorted({*self._main_ends(ledger), *evaluations})

    def _moment(
        self, sorter: BlockSorter, ledger: Ledger, event: Block | None, allocated: int
    ) -> Moment:
        """A batch that was brought forward counts in the step that it would have come in."""
        moment = sorter.moment(event, allocated)
        if event is None:
            return moment
        ends = self._main_ends(ledger)
        # A request that failed has no tick of its own on the clock.
        time = event.born + bool(ledger.denial and event is ledger.denial.block)
        step = bisect_left(ends, time) + 1
        if count := bisect_left(ledger.marks["delivery"], time):
            delivery = self.coverage.loaders.deliveries[count - 1]
            if step <= delivery.step + 2:
                return replace(moment, step=step + delivery.steps_early, batch=delivery.batch)
        return replace(moment, step=step)

    def _doubts_on_nullcuda(self, guesses: tuple[Guess, ...]) -> set[Doubt]:
        if self._task.device != "nullcuda":
            return set()
        doubts = nullcuda.doubts()
        if self._guesses:  # which know whether a value that was read back made a difference
            doubts.discard("read_back")
        doubts.update("value_shapes" if g.kind == "largest" else "read_back" for g in guesses)
        return doubts

    def _practices(self, ledger: Ledger) -> MemoryPractices:
        optimizers = self.phases.optimizers
        groups = [group for each in optimizers for group in getattr(each, "param_groups", ())]
        by_default = ledger.device_type == "cuda"
        event = ledger.denial.block if ledger.denial else ledger.top
        return MemoryPractices(
            autocast=self.phases.uses_autocast,
            checkpoints=self.phases.recomputes or self.phases.graphs.has_saving_hooks,
            foreach=any(
                group.get("foreach") or (by_default and group.get("foreach", False) is None)
                for group in groups
                if not group.get("fused")
            ),
            expandable_segments=ledger.has_expandable_segments,
            allocator_settings=allocator.settings(),
            batch=self.phases.batch_in(event.context.phase) if event else None,
            shards=self.phases.has_shards or any(b.purpose in SHARDED for b in ledger.blocks),
            zero_stage=self.phases.zero_stage,
        )


def _open_ledger(task: FindPeak) -> Ledger:
    if task.only_total:
        return HighWaterLedger(task.device, MIN_STEPS)
    if task.device in ("cuda", "nullcuda"):
        return CudaLedger(task)
    if task.device == "mps":
        return MpsLedger()
    # Before 2.2 a storage has no lasting Python object, so nothing tells when it is freed.
    return CpuLedger() if TORCH >= (2, 2) else HighWaterLedger("cpu")
