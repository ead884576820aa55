"""Divides what a census found among the variables that hold it, and the collections in them."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import chain
from typing import Iterator

from torchleak.probe.explain.graph import ObjectGraph, Weight
from torchleak.probe.explain.naming import chain_to, is_attribute_table
from torchleak.probe.explain.roots import Root
from torchleak.probe.explain.samples import count_entries
from torchleak.probe.objects import is_tensor
from torchleak.protocol.findings import LiveHolder
from torchleak.protocol.looks import LEAST_OF_A_LIBRARY, LEAST_ON_HOST
from torchleak.support.units import MIB

HOST, DEVICE = "heap", "device_allocated"
_MOST_PARTS = 200
_LEAST_ENTRIES, _SHARE_OF_ONE_ENTRY = 3, 0.6
# The last step's loss has a graph too. One that spans many steps has more nodes than this.
_LONG_GRAPH = 1000


@dataclass
class Part:
    index: int
    root: Root
    is_users: bool
    chain: tuple[str, ...]
    weight: Weight
    """Without the other parts inside it. What is counted is the device's."""
    entries: int | None

    @property
    def is_sizeable_for_a_library(self) -> bool:
        return _is_sizeable(self.weight, LEAST_OF_A_LIBRARY)

    def holders(self) -> list[LiveHolder]:
        weight = self.weight
        return [
            LiveHolder(
                "user" if self.is_users else "library",
                counter,
                int(size),
                self.chain,
                self.root.scope,
                has_graph=bool(weight.nodes),
                entries=self.entries,
            )
            for counter, size in ((DEVICE, weight.counted), (HOST, weight.total - weight.counted))
        ]


def find_parts(graph: ObjectGraph) -> list[Part]:
    """Heaviest first. The graph has been weighed for the device."""
    tree, weights, sampled = graph.tree, {}, graph.outsized_entries()
    for place in graph.roots:
        for variable in tree.children.get(place, ()):
            if _is_sizeable(whole := tree.weight(variable)):
                inner = {i: tree.weight(i) for i in _parts_within(graph, variable, sampled)}
                rest = _without(whole, *inner.values())
                weights.update({variable: rest, **inner} if _is_sizeable(rest) else inner)
    # An outsized entry is named apart, since its size is exact and its collection's is not.
    for entry in sorted(chain.from_iterable(sampled.values())):
        owner = next((step for step in reversed(graph.path(entry)) if step in weights), entry)
        if owner != entry and tree.weight(entry).total >= MIB:
            weights[entry] = tree.weight(entry)
            weights[owner] = _without(weights[owner], weights[entry])
    heaviest = sorted(weights, key=lambda index: -weights[index].total)[:_MOST_PARTS]
    return [
        Part(
            index,
            graph.roots[graph.path(index)[0]],
            graph.belongs_to_user(index),
            tuple(chain_to(graph, _example(graph, index, weights[index]), index)),
            weights[index],
            _entries(graph.objects[index]),
        )
        for index in heaviest
    ]


def _without(whole: Weight, *parts: Weight) -> Weight:
    return Weight(*(own - sum(others) for own, *others in zip(whole, *parts)))


def _is_sizeable(weight: Weight, least: int = LEAST_ON_HOST) -> bool:
    return bool(weight.counted or weight.nodes or weight.total >= least)


def _example(graph: ObjectGraph, index: int, own: Weight) -> int:
    """What it is full of, unless that may lie in another part."""
    return graph.heaviest_within(index) if own == graph.tree.weight(index) else index


def _parts_within(
    graph: ObjectGraph, variable: int, sampled: dict[int, list[int]]
) -> Iterator[int]:
    """The outermost ones, so that `trainer` gives `trainer.outputs` and not each output."""
    tree, pending = graph.tree, [variable]
    while pending:
        index = pending.pop()
        if sampled.get(index) or _is_a_collection(graph, index) or _has_long_graph(graph, index):
            yield index
        elif not is_tensor(graph.objects[index]):
            children = tree.children.get(index, ())
            pending += (child for child in children if tree.weight(child).total >= LEAST_ON_HOST)


def _is_a_collection(graph: ObjectGraph, index: int) -> bool:
    """Of many things, none of which makes up most of it."""
    tree, item = graph.tree, graph.objects[index]
    if (_entries(item) or 0) < _LEAST_ENTRIES:
        return False
    largest = max((tree.weight(child).total for child in tree.children.get(index, ())), default=0)
    if largest > _SHARE_OF_ONE_ENTRY * tree.weight(index).total:
        return False
    parent = tree.parents[index]
    return parent in graph.roots or not is_attribute_table(graph.objects[parent], item)


def _has_long_graph(graph: ObjectGraph, index: int) -> bool:
    return is_tensor(graph.objects[index]) and graph.tree.weight(index).nodes >= _LONG_GRAPH


def _entries(item: object) -> int | None:
    """A tuple is one record, and has no `clear` to advise."""
    return None if issubclass(type(item), (tuple, frozenset)) else count_entries(item)
