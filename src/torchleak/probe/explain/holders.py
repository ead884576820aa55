"""The job that finds which Python objects hold a leak, and which tensors pile up."""

from __future__ import annotations

import gc
import traceback
import weakref
from functools import partial
from typing import Any

import torch

from torchleak.probe.explain.carriers import find_sharers
from torchleak.probe.explain.graph import Gain, ObjectGraph, Weight
from torchleak.probe.explain.inspector import MarkedInspector
from torchleak.probe.explain.letting_go import (
    FreedBytes,
    Suspect,
    detach_view,
    disarm_finalisers,
    let_go,
)
from torchleak.probe.explain.naming import chain_to
from torchleak.probe.explain.roots import Root
from torchleak.probe.explain.search import HolderSearch
from torchleak.probe.explain.tallies import (
    MOST_TENSOR_KINDS,
    ObjectCounts,
    describe_tensors,
    matches,
    rising_counts,
    rising_tensors,
)
from torchleak.probe.internals import variables_of
from torchleak.probe.objects import (
    TensorKind,
    inspecting,
    is_tensor,
    live_tensors,
    tensor_kind,
)
from torchleak.probe.observers import Release, Setting
from torchleak.probe.program import skipped_like_importlib_bootstrap
from torchleak.probe.sampler import StepCounter
from torchleak.protocol.findings import Survey, Tensors, WeighedSurvey
from torchleak.protocol.messages import Progress, Stopped

# Each trial costs two full collections.
_MOST_TRIALS = 12
_IN_WRAPPER = ("result", "args", "kwargs")


class _ReleaseTrial:
    """Letting go of one holder, and how to turn what comes free into an amount a step."""

    def __init__(self, graph: ObjectGraph, group: list[Gain]) -> None:
        self.suspects = [_suspect(graph, growth.index) for growth in group]
        self.sharers: list[weakref.ref[Any]] = []
        whole = Weight(*map(sum, zip(*(graph.tree.weight(growth.index) for growth in group))))
        gain = Weight(*map(sum, zip(*(growth.per_step for growth in group))))
        # The share of the holder that one step adds. For an autograd graph it is counted in
        # nodes, since the bytes behind a node are only a lower bound.
        self._fraction = gain.nodes / whole.nodes if gain.nodes else gain.total / whole.total
        self._standing = max(0.0, whole.counted - gain.counted / self._fraction)

    def let_go(self, roots: list[Root]) -> None:
        let_go(self.suspects, roots)
        # A view that a running call still has keeps its graph until its base has none.
        for view in (sharer() for sharer in self.sharers):
            detach_view(view)

    def per_step(self, freed: float) -> float:
        """Without what the holder had all along, such as a tensor's own data, if that went too."""
        return self._fraction * (freed - self._standing if freed >= self._standing else freed)


class HolderInspector(MarkedInspector):
    def __init__(self, setting: Setting) -> None:
        super().__init__(setting)
        self._search = HolderSearch(self.counter)
        self._source = setting.task.step_kind.source
        self._tallies: list[ObjectCounts] = []
        self._last: list[ObjectGraph] = []
        self._in_autocast = False
        self._steps_with_gradient = 0

    def tick(self, counter: StepCounter, release: Release | None = None) -> bool:
        watch = self._search.watch
        self._steps_with_gradient += watch.takes_gradient
        watch.takes_gradient = False
        return super().tick(counter, release)

    def mark(self) -> None:
        # In one census only, so that they are let go of but never taken for holders.
        passing = _calls_under_way() if self.at_last_mark else []
        graph = self._search.take_census(self.marks[-1], passing)
        self.channel.send(Progress())
        with inspecting():
            self._tallies.append(ObjectCounts(graph))
        self._in_autocast = _autocast_depth() > 0
        if self.at_last_mark:
            self._last.append(graph)
        else:
            self._search.watch_suspects(graph)
            gc.freeze()  # the workload's own collections stay as cheap as in the first run

    def report(self) -> WeighedSurvey | Stopped:
        if not self._last:
            return Stopped()
        roots = list(self._last[0].roots.values())
        self._search.watch.hold_other_threads()
        with inspecting():
            found, trials, sharers = self._survey(self._last.pop())
        self.channel.send(found)

        disarm_finalisers()
        meter = FreedBytes(self.device)
        let_go(sharers, roots)
        unowned = [row for row in found.tensors if row.chain is None]
        # Smallest first: memory with several holders comes free with the one that shows most of it.
        for holder, trial in reversed(list(zip(found.holders, trials))):
            before = _count_like(unowned)
            freed = meter.freed_by(partial(trial.let_go, roots))
            holder.freed = trial.per_step(freed.get(self.counter, 0))
            for row, had, has in zip(unowned, before, _count_like(unowned)):
                if has < had / 2:
                    row.chain = [*holder.chain, "(C++)", "Tensor"]
            self.channel.send(Progress())
        if self._in_autocast:
            freed = meter.freed_by(torch.clear_autocast_cache)
            found.autocast_cache = freed.get(self.counter, 0) / self.marks[-1]
        return WeighedSurvey(**vars(found))

    def _survey(self, graph: ObjectGraph) -> tuple[Survey, list[_ReleaseTrial], list[Suspect]]:
        """What was found, each holder's trial, and the tensors that keep their graphs alive."""
        groups = self._search.groups(graph)
        holder_of = _holder_of(graph, {growth.index for group in groups for growth in group})
        sharers = find_sharers(graph, holder_of)
        trials = [_ReleaseTrial(graph, group) for group in groups[:_MOST_TRIALS]]
        holders = [self._search.describe(graph, group) for group in groups]
        for holder, (first, *_) in zip(holders, groups):
            same = {first.index, *(i for i in sharers if sharers[i] == first.index)}
            same.remove(self._search.named_for(first))
            named = (i for i in sorted(same) if graph.roots[graph.path(i)[0]].scope)
            holder.same_graph = [chain_to(graph, index)[0] for index in named]
        found = Survey(
            holders,
            self._describe_tensors(graph, groups, holder_of),
            **rising_counts(self._tallies, self.marks),
            only_infers=self._only_infers(),
        )
        for trial in trials:
            trial.sharers = [weakref.ref(graph.objects[index]) for index in sharers]
        return found, trials, [_suspect(graph, index) for index in sharers]

    def _only_infers(self) -> bool:
        if self._source == "model":  # training may come between two passes of validation
            return self._steps_with_gradient < (self.marks[-1] - self.marks[-2]) / 2
        return self._search.watch.calls_model and not self._steps_with_gradient

    def _describe_tensors(
        self, graph: ObjectGraph, groups: list[list[Gain]], holder_of: dict[int, int]
    ) -> list[Tensors]:
        within = {index: holder for index, holder in holder_of.items() if index != holder}
        rows = describe_tensors(rising_tensors(self._tallies, self.marks), graph, within)
        for first, *_ in groups[:MOST_TENSOR_KINDS]:
            if is_tensor(graph.objects[first.index]):  # one tensor that itself grows
                kind = tensor_kind(graph.objects[first.index])
                chain = chain_to(graph, first.index)
                rows.append(Tensors(*kind, 0, chain))
        return rows


def _holder_of(graph: ObjectGraph, holders: set[int]) -> dict[int, int]:
    """Maps each holder, and each object that is reached through one, to that holder."""
    holder_of: dict[int, int] = {}
    for index, parent in enumerate(graph.tree.parents):
        if index in holders or parent in holder_of:
            holder_of[index] = holder_of.get(parent, index)
    return holder_of


def _calls_under_way() -> list[Root]:
    """A step may end inside the wrapper of a call, whose result the program is yet to get."""
    return [
        Root(str(id(frame)), "library", {name: own.get(name) for name in _IN_WRAPPER}, frame=frame)
        for frame, _ in traceback.walk_stack(None)
        if frame.f_code.co_filename == skipped_like_importlib_bootstrap.__file__
        for own in [variables_of(frame)]
    ]


def _count_like(rows: list[Tensors]) -> list[int]:
    if not rows:
        return []
    with inspecting():
        alive = list(map(tensor_kind, live_tensors()))
    patterns = (TensorKind(row.shape, row.dtype, row.device, row.grad_fn) for row in rows)
    return [sum(matches(pattern, kind) for kind in alive) for pattern in patterns]


def _suspect(graph: ObjectGraph, index: int) -> Suspect:
    return Suspect([graph.objects[step] for step in graph.path(index)])


def _autocast_depth() -> int:
    if not hasattr(torch, "autocast_increment_nesting"):
        return 0
    torch.autocast_increment_nesting()
    return int(torch.autocast_decrement_nesting())
