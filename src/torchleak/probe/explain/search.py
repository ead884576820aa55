"""Finds the objects that hold more at each census, and the lines that fill them.

It changes no object, so the Python API can use it in the caller's process.
"""

from __future__ import annotations

import re
from collections import defaultdict
from typing import Hashable, Iterator, Sequence

from torchleak.probe.explain.carriers import Carriers
from torchleak.probe.explain.graph import Gain, ObjectGraph, Weight, WeightTree
from torchleak.probe.explain.keeping import open_watch
from torchleak.probe.explain.naming import chain_to
from torchleak.probe.explain.roots import Root, find_roots
from torchleak.probe.meter import collect
from torchleak.probe.objects import inspecting
from torchleak.protocol.findings import Frame, GrowingObject

CENSUSES = 3
_MOST_WATCHED = 24


class HolderSearch:
    """Two censuses give the suspects, which are watched until the third has confirmed them."""

    def __init__(self, counter: str, more_roots: Sequence[Root] = ()) -> None:
        self._counter, self._more_roots = counter, more_roots
        self.watch = open_watch()
        self.steps: list[int] = []
        self._trees: list[WeightTree] = []
        self._lines: dict[Hashable, Frame] = {}
        self._carriers: Carriers | None = None
        self._carrier_of: dict[int, int] = {}

    def take_census(self, step: int, more_roots: Sequence[Root] = ()) -> ObjectGraph:
        """Drop the graph before the next step: it keeps alive what the workload lets go of."""
        self._lines = self.watch.stop()
        with inspecting():
            collect()  # now that nothing is frozen
            found = find_roots()
            found.roots += [*self._more_roots, *more_roots]
            graph = ObjectGraph(found)
            graph.weigh(self._counter)
        self.steps.append(step)
        self._trees.append(graph.tree)
        if self._carriers:
            with inspecting():
                self._carrier_of = self._carriers.find(graph, self._growths()[:_MOST_WATCHED])
        return graph

    def watch_suspects(self, graph: ObjectGraph) -> None:
        if len(self._trees) == CENSUSES - 1:
            growths = self._growths()[:_MOST_WATCHED]
            with inspecting():
                self._carriers = Carriers(graph, growths)
            rebound = (Gain(index, Weight(0, 0, 0), False) for index in self._carriers.candidates)
            self.watch.start(graph, [*rebound, *growths])

    def named_for(self, growth: Gain) -> int:
        """The object that answers for the growth, which need not be the one that it counts for."""
        return self._carrier_of.get(growth.index, growth.index)

    def groups(self, graph: ObjectGraph) -> list[list[Gain]]:
        """Largest first. The same attribute of each layer of a model is one holder."""
        groups = defaultdict(list)
        for growth in self._growths():
            name, *types = chain_to(graph, growth.index)
            last_word = re.findall(r"[^\W\d]\w*", name)[-1:]
            groups[(*graph.path(growth.index)[:2], *last_word, *types)].append(growth)
        return sorted(groups.values(), key=lambda group: -sum(g.per_step.total for g in group))

    def holders(self, graph: ObjectGraph) -> list[GrowingObject]:
        with inspecting():
            return [self.describe(graph, group) for group in self.groups(graph)]

    def describe(self, graph: ObjectGraph, group: list[Gain]) -> GrowingObject:
        first = group[0]._replace(index=self.named_for(group[0]))
        root = graph.roots[graph.path(first.index)[0]]
        example = graph.heaviest_within(first.index) if first.gains_entries else first.index
        lines = (self._lines.get(graph.address(self.named_for(growth))) for growth in group)
        return GrowingObject(
            kind="user" if graph.belongs_to_user(first.index) else "library",
            scope=root.scope,
            chain=chain_to(graph, example, first.index),
            same_graph=[],
            alike=len(group) - 1,
            visible=sum(growth.per_step.counted for growth in group),
            graph_nodes=sum(growth.per_step.nodes for growth in group),
            kept_at=next(filter(None, lines), None),
        )

    def _growths(self) -> list[Gain]:
        return sorted(_growing_objects(self._trees, self.steps), key=lambda g: -g.per_step.total)


def _growing_objects(trees: Sequence[WeightTree], steps: Sequence[int]) -> Iterator[Gain]:
    """The innermost ones. A full cache, or a variable that is merely rebound, is not among them."""
    spans = [later - earlier for earlier, later in zip(steps, steps[1:])]
    pending = [
        [tree.root_keys[key] for tree in trees]
        for key in trees[-1].root_keys
        if all(key in tree.root_keys for tree in trees)
    ]
    while pending:
        places = pending.pop()
        weights = [tree.weight(place) for tree, place in zip(trees, places)]
        if len(set(weights)) == 1:
            continue
        counts = [tree.reference_counts.get(place, 0) for tree, place in zip(trees, places)]
        is_root = trees[-1].parents[places[-1]] < 0
        gains_entries = not is_root and min(_rates(counts, spans)) > 0
        if not gains_entries:
            # Children that are there in every census answer for their own growth.
            slots = [tree.slots(place) for tree, place in zip(trees, places)]
            lasting = [[s[key] for s in slots] for key in slots[-1] if all(key in s for s in slots)]
            pending += lasting
            weights = [
                _without(weight, [tree.weight(child[census]) for child in lasting])
                for census, (tree, weight) in enumerate(zip(trees, weights))
            ]
        rates = _rates([weight.total for weight in weights], spans)
        # Batches of random sizes can rise twice running, but seldom by like amounts.
        if min(rates) > 0 and (gains_entries or min(rates) > max(rates) / 2):
            least = (max(0.0, min(_rates(column, spans))) for column in zip(*weights))
            yield Gain(places[-1], Weight(*least), gains_entries)


def _rates(values: Sequence[float], spans: Sequence[int]) -> list[float]:
    return [(later - earlier) / span for earlier, later, span in zip(values, values[1:], spans)]


def _without(whole: Weight, parts: list[Weight]) -> Weight:
    return Weight(*(own - sum(others) for own, *others in zip(whole, *parts)))
