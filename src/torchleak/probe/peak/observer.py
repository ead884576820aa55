"""Keeps the ledger from the import of torch on, and reports it when the controller asks."""

from __future__ import annotations

import atexit
import linecache
import os
import re
import sys
import time
from collections import defaultdict, deque
from typing import Any, NoReturn

from torchleak.probe import nullcuda
from torchleak.probe.channel import Channel
from torchleak.probe.gpu_use import gpu_use
from torchleak.probe.host import peak_resident
from torchleak.probe.observers import Observer, Release, Setting, identify_process
from torchleak.probe.origin import local_modules
from torchleak.probe.peak.categories import BlockSorter, step_around
from torchleak.probe.peak.cuda_ledger import CudaLedger
from torchleak.probe.peak.host_ledger import CpuLedger, HighWaterLedger, MpsLedger
from torchleak.probe.peak.ledger import ALIVE, TORCH, Context, Ledger
from torchleak.probe.peak.phases import PhaseHooks
from torchleak.probe.peak.shapes import label_results
from torchleak.probe.sampler import StepCounter
from torchleak.protocol.jobs import FOLDER_VARIABLE
from torchleak.protocol.messages import Progress, Stopped
from torchleak.protocol.peak import (
    FailedRequest,
    FindPeak,
    MemoryPractices,
    PinnedSegment,
    Profile,
    Stepped,
)
from torchleak.trace.steps import SOURCES
from torchleak.verdict.thresholds import MIN_STEPS

_EVERY_ITERATION_UP_TO = 64
_SECONDS_BETWEEN_ITERATIONS = 0.05
_BLOCKS_BETWEEN_PRUNINGS = 100_000
_STEPS_THAT_SHOW_A_RISE = 4
# A program that mentions one of these is followed for longer, in case a validation pass comes.
_VALIDATION = re.compile(r"\.eval\(|no_grad|inference_mode|validat|evaluat|\b(val|eval)_")

_recorder: PeakRecorder


def start(task: FindPeak) -> None:
    global _recorder
    _recorder = PeakRecorder(task)
    atexit.register(_recorder.send_at_exit)


class PeakRecorder:
    def __init__(self, task: FindPeak) -> None:
        self._task = task
        self.ledger = _open_ledger(task)
        self.phases = PhaseHooks(self.ledger)
        if not task.only_total:
            self.phases.install()
        if isinstance(self.ledger, CudaLedger):
            self.ledger.on_denial = self.phases.label_everything
            if TORCH >= (2, 1):
                label_results(self.ledger)
        self._ends: dict[str, list[int]] = defaultdict(list)
        self._levels: dict[str, deque[int]] = {}
        self._evaluation_ends: list[int] = []
        self._prune_at = _BLOCKS_BETWEEN_PRUNINGS

    def step_ended(self, counter: StepCounter) -> None:
        ledger, source = self.ledger, counter.step_kind.source
        ledger.catch_up()
        if counter.step > 0:
            self._ends[source].append(ledger.clock)
            self._levels.setdefault(source, deque(maxlen=_STEPS_THAT_SHOW_A_RISE))
            self._levels[source].append(ledger.level)
        if source == "model" and ledger.context.phase == "evaluation":
            self._evaluation_ends.append(ledger.clock)
        if ledger.context.phase == "setup" and source in ("scenario", "run", "function"):
            ledger.enter(Context("step"))
        if len(ledger.blocks) > self._prune_at:
            ends = self._step_ends()
            events = (ledger.top, ledger.denial and ledger.denial.block)
            spans = [step_around(ends, event.born) for event in events if event]
            ledger.forget_all_but([*spans, (step_around(ends, ledger.clock)[0], ALIVE)])
            self._prune_at = len(ledger.blocks) + _BLOCKS_BETWEEN_PRUNINGS

    def send_at_exit(self) -> None:
        folder = os.environ.get(FOLDER_VARIABLE)
        self.ledger.catch_up()
        if folder and (self.ledger.peak or self.ledger.highest or self.ledger.denial):
            Channel(folder).send(self.profile())

    def profile(self) -> Profile:
        ledger, denial = self.ledger, self.ledger.denial
        if not self._task.only_total:
            gpu_use.find()
            self.phases.label_everything()
        ledger.catch_up()
        sorter, refusal = BlockSorter(self.phases, self._step_ends()), None
        if denial:
            moment = sorter.moment(denial.block, denial.allocated)
            refusal = FailedRequest(denial.block.size, denial.free, denial.reserved, moment)
        levels = list(self._levels.get(self._main_source(), ()))
        timeline, highest = sorter.timeline(denial.block if denial else ledger.top)
        doubts = set(ledger.doubts)
        if self._task.device == "nullcuda" and nullcuda.has_read_back():
            doubts.add("read_back")
        if self._task.device == "nullcuda" and nullcuda.unimplemented_calls():
            doubts.add("unimplemented")
        return Profile(
            process=identify_process(),
            peak=sorter.moment(ledger.top, max(ledger.peak, ledger.highest)),
            reserved=ledger.reserved,
            steps=len(self._ends.get(self._main_source(), ())),
            is_rising=len(set(levels)) == _STEPS_THAT_SHOW_A_RISE and levels == sorted(levels),
            refusal=refusal,
            phases=dict(ledger.phases),
            timeline=timeline,
            highest=highest,
            device_size=ledger.device_size,
            pinned=tuple(
                PinnedSegment(size, size - free, sorter.holding(pin))
                for free, pin, size in ledger.pinned
            ),
            practices=self._practices(),
            doubts=tuple(sorted(doubts)),
            other_devices=ledger.other_devices,
            snapshot=ledger.snapshot,
            resident=peak_resident(),
        )

    def _main_source(self) -> str:
        return min(self._ends, key=SOURCES.index, default="")

    def _step_ends(self) -> list[int]:
        ends = self._ends.get(self._main_source(), [])
        return sorted(
            {*ends, *self._evaluation_ends} if self._main_source() != "scenario" else {*ends}
        )

    def _practices(self) -> MemoryPractices:
        optimizers = self.phases.optimizers
        groups = [group for each in optimizers for group in getattr(each, "param_groups", ())]
        by_default = self.ledger.device_type == "cuda"
        return MemoryPractices(
            autocast=self.phases.uses_autocast,
            checkpoints=self.phases.recomputes or self.phases.graphs.has_saving_hooks,
            foreach=any(
                group.get("foreach") or (by_default and group.get("foreach", False) is None)
                for group in groups
                if not group.get("fused")
            ),
            expandable_segments=self.ledger.has_expandable_segments,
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


class PeakObserver(Observer):
    def __init__(self, setting: Setting) -> None:
        super().__init__(setting)
        self._setting, self._asked_at, self._is_reported = setting, 0.0, False
        files = () if setting.task.only_total else local_modules()
        sources = ("".join(linecache.getlines(file)) for file in files)
        self._mentions_validation = any(map(_VALIDATION.search, sources))
        utilities: Any = sys.modules.get("multiprocessing.util")
        if utilities and identify_process().name != "MainProcess":  # a fork runs no `atexit`
            utilities.Finalize(None, self._send_profile, exitpriority=0)

    def tick(self, counter: StepCounter, release: Release | None = None) -> bool:
        ledger, now = _recorder.ledger, time.monotonic()
        if counter.step_kind.source == "loop":
            is_recent = now - self._asked_at < _SECONDS_BETWEEN_ITERATIONS
            if counter.step > _EVERY_ITERATION_UP_TO and is_recent:
                return True
            if not ledger.now():  # it has yet to touch the device
                self._asked_at = now
                self.channel.send(Progress())
                return True
        _recorder.step_ended(counter)
        if release:
            release()
        ledger.after_step(self._setting)
        question = Stepped(
            counter.step_kind,
            counter.step,
            self._setting.running(),
            is_evaluating=ledger.context.phase == "evaluation",
            has_optimizer=bool(_recorder.phases.optimizers),
            mentions_validation=self._mentions_validation,
        )
        reply = self.channel.ask(question)
        if reply.action == "census":
            self._send_profile()
            reply = self.channel.ask(question)
        self._asked_at = time.monotonic()
        self._is_reported = reply.action == "stop"
        return not self._is_reported

    def finish(self, stopped: Stopped) -> NoReturn:
        if not self._is_reported:
            self._send_profile()
        self.channel.close(stopped)

    def notice(self, error: BaseException) -> None:
        self._send_profile()

    def _send_profile(self) -> None:
        self.channel.send(_recorder.profile())
