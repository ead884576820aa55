"""Of the variables that share an autograd graph, the one that the next step builds on."""

from __future__ import annotations

from typing import Any, Hashable

from torchleak.probe.explain.graph import Gain, ObjectGraph
from torchleak.probe.objects import attribute, is_tensor, walk_autograd

_MOST_SHARERS = 30


class Carriers:
    """Remembers their graphs' newest nodes. A later step's graph runs into the carrier's first."""

    def __init__(self, graph: ObjectGraph, growths: list[Gain]) -> None:
        own = {
            growth.index
            for growth in growths
            if growth.per_step.nodes and is_tensor(graph.objects[growth.index])
        }
        self.candidates = [*own, *find_sharers(graph, dict(zip(own, own)))]
        self._nodes: dict[int, tuple[object, Hashable]] = {}
        for index in self.candidates:
            node = attribute(graph.objects[index], "grad_fn")
            self._nodes.setdefault(id(node), (node, graph.address(index)))

    def find(self, graph: ObjectGraph, growths: list[Gain]) -> dict[int, int]:
        """In a later census: for each tensor whose graph grows, its carrier if that is another."""
        found = {}
        for growth in growths:
            if self._nodes and growth.per_step.nodes and is_tensor(graph.objects[growth.index]):
                met = self._met_by(graph.objects[growth.index])
                sharers = find_sharers(graph, {growth.index: growth.index})
                carriers = [i for i in (growth.index, *sharers) if graph.address(i) in met]
                if carriers and growth.index not in carriers:
                    found[growth.index] = min(carriers)
        self._nodes.clear()  # they keep the graph alive
        return found

    def _met_by(self, tensor: Any) -> set[Hashable]:
        met: set[Hashable] = set()
        seen: dict[int, object] = {}

        def visit(node: object, inputs: list[Any]) -> bool:
            if id(node) in self._nodes:
                met.add(self._nodes[id(node)][1])
            is_new = id(node) not in seen and id(node) not in self._nodes
            seen[id(node)] = node
            return is_new

        walk_autograd([tensor], visit)
        return met


def find_sharers(graph: ObjectGraph, holder_of: dict[int, int]) -> dict[int, int]:
    """Tensors outside any holder whose autograd graphs run into a holder's, with that holder."""
    reached = dict(holder_of)
    sharers: dict[int, int] = {}
    for index, others in graph.builds_on.items():  # oldest first
        holder = next((reached[other] for other in others if other in reached), None)
        if index not in reached and holder is not None and len(sharers) < _MOST_SHARERS:
            reached[index] = sharers[index] = holder
    return sharers
