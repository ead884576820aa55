"""Finds the objects that hold more at each census, and the lines that fill them. It harms none."""

from __future__ import annotations

import re
from collections import defaultdict
from typing import Hashable, Sequence

from torchleak.probe.explain.graph import Graph, Tree
from torchleak.probe.explain.growth import Growth, growing_objects
from torchleak.probe.explain.keeping import open_watch
from torchleak.probe.explain.naming import chain_to
from torchleak.probe.explain.roots import Root, find_roots
from torchleak.probe.meter import collect
from torchleak.probe.objects import (
    inspecting,
)
from torchleak.protocol.findings import Frame, GrowingObject

CENSUSES = 3
_MOST_WATCHED = 24


class HolderSearch:
    """Two censuses give the suspects, which are watched until the third has confirmed them."""

    def __init__(self, counter: str, more_roots: Sequence[Root] = ()) -> None:
        self._counter, self._more_roots = counter, more_roots
        self.watch = open_watch()
        self.steps: list[int] = []
        self._trees: list[Tree] = []
        self._lines: dict[Hashable, Frame] = {}

    def take_census(self, step: int) -> Graph:
        """Drop the graph before the next step: it keeps alive what the workload lets go of."""
        self._lines = self.watch.stop()
        with inspecting():
            collect()  # now that nothing is frozen
            found = find_roots()
            found.roots += self._more_roots
            graph = Graph(found)
            graph.weigh(self._counter)
        self.steps.append(step)
        self._trees.append(graph.tree)
        return graph

    def watch_suspects(self, graph: Graph) -> None:
        if len(self._trees) == CENSUSES - 1:
            self.watch.start(graph, self._growths()[:_MOST_WATCHED])

    def groups(self, graph: Graph) -> list[list[Growth]]:
        """Largest first. The same attribute of each layer of a model is one holder."""
        groups = defaultdict(list)
        for growth in self._growths():
            name, *types = chain_to(graph, growth.index)
            last_word = re.findall(r"[^\W\d]\w*", name)[-1:]
            groups[(*graph.path(growth.index)[:2], *last_word, *types)].append(growth)
        return sorted(groups.values(), key=lambda group: -sum(g.per_step.total for g in group))

    def holders(self, graph: Graph) -> list[GrowingObject]:
        with inspecting():
            return [self.describe(graph, group) for group in self.groups(graph)]

    def describe(self, graph: Graph, group: list[Growth]) -> GrowingObject:
        first = group[0]
        root = graph.roots[graph.path(first.index)[0]]
        example = graph.heaviest_within(first.index) if first.gains_entries else first.index
        lines = (self._lines.get(graph.address(growth.index)) for growth in group)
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

    def _growths(self) -> list[Growth]:
        return sorted(growing_objects(self._trees, self.steps), key=lambda g: -g.per_step.total)
