"""The variables that keep a holder alive beside its own. It is freed only once all have let go."""

from __future__ import annotations

from collections import Counter, defaultdict
from typing import Tuple

from torchleak.probe.explain.bounded_graph import BoundedGraph
from torchleak.probe.explain.roots import Root

_Variable = Tuple[int, str]
"""A root, and a name in it."""
_MOST_SHARERS = 12
_LEAST_SHARE, _LEAST_BYTES = 0.25, 1024


def find_keepers(graph: BoundedGraph, parts: list[int]) -> dict[int, list[tuple[Root, str]]]:
    """For each part its own variable, and then the others that lead to much of it."""
    variable_of, part_of = _ancestors(graph, set(parts))
    names, below = _Names(graph), defaultdict(list)
    for part in parts:
        for step in graph.path(part):
            below[step].append(part)
    shared: dict[int, Counter[_Variable]] = {part: Counter() for part in parts}
    for held, referrers in graph.referrers.items():
        if (size := int(graph.tree.weight(held).total)) < _LEAST_BYTES:
            continue
        # A root that refers to it has a variable for that very object.
        places = {
            (each, held) if each in graph.roots else (graph.tree.parents[top], top)
            for each in referrers
            for top in [variable_of[each]]
        }
        sizes = {name: size for place in sorted(places) for name in names.of(*place)}
        for part in {part_of[held], *below.get(held, ())} - {-1}:
            shared[part].update(sizes)
    found = {}
    for part in parts:
        root = graph.tree.parents[variable_of[part]]
        own = names.of(root, variable_of[part])[:1] or [(root, "?")]
        least = _LEAST_SHARE * graph.tree.weight(part).total
        others = [name for name, size in shared[part].most_common(_MOST_SHARERS) if size >= least]
        found[part] = [(graph.roots[root], name) for root, name in dict.fromkeys([*own, *others])]
    return found


def _ancestors(graph: BoundedGraph, parts: set[int]) -> tuple[list[int], list[int]]:
    """For each object the variable and the part that it lies in, or -1. Parents come first."""
    roots = len(graph.roots)
    variable_of, part_of = [-1] * roots, [-1] * roots
    for index in range(roots, len(graph.objects)):
        parent = graph.tree.parents[index]
        variable_of.append(index if parent < roots else variable_of[parent])
        part_of.append(index if index in parts else part_of[parent])
    return variable_of, part_of


class _Names:
    def __init__(self, graph: BoundedGraph) -> None:
        self._graph = graph
        self._by_root: dict[int, dict[int, list[_Variable]]] = {}

    def of(self, root: int, index: int) -> list[_Variable]:
        if root not in self._by_root:
            self._by_root[root] = {}
            for name, value in list(self._graph.roots[root].variables.items()):
                self._by_root[root].setdefault(id(value), []).append((root, name))
        return self._by_root[root].get(id(self._graph.objects[index]), [])
