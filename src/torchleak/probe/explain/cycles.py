"""The job that lets garbage pile up with the collector off, and finds the cycles in it."""

from __future__ import annotations

import gc
from collections import defaultdict, deque
from typing import Any, Dict, Iterable, List

from torchleak.probe.explain.graph import ObjectGraph
from torchleak.probe.explain.inspector import MarkedInspector
from torchleak.probe.explain.naming import chain_to, expression, type_name
from torchleak.probe.explain.roots import Root, Roots
from torchleak.probe.explain.tallies import ObjectCounts, describe_tensors, rising_tensors
from torchleak.probe.objects import inspecting, references
from torchleak.probe.observers import Setting
from torchleak.protocol.findings import Cycle, Cycles

Edges = Dict[int, List[int]]
_MOST_CYCLES = 5
_MOST_MEMBERS = 12
_STRUCTURE = ("builtins", "collections")


class CycleInspector(MarkedInspector):
    def __init__(self, setting: Setting) -> None:
        super().__init__(setting)
        self._tallies: list[ObjectCounts] = []

    def begin(self) -> None:
        gc.unfreeze()  # before the first mark's collection, or old garbage would pass for new

    def mark(self) -> None:
        with inspecting():
            self._tallies.append(ObjectCounts(None))

    def report(self) -> Cycles:
        with inspecting():
            garbage = Garbage(self.counter)
            cycles = garbage.cycles(self.marks[-1] - self.marks[0])
            rising, graph = rising_tensors(self._tallies, self.marks), garbage.graph
            everything = dict.fromkeys(range(len(graph.objects)))
            return Cycles(cycles, describe_tensors(rising, graph, everything))


class Garbage:
    """What a collection would free. It is kept in `gc.garbage`."""

    def __init__(self, counter: str) -> None:
        self._items = items = _take_garbage()
        self._edges = edges = {
            key: [id(item) for item in references(source) if id(item) in items]
            for key, source in items.items()
        }
        self._components = [
            sorted(component, key=lambda key: _naming_order(items[key]))
            for component in strong_components(edges)
            if len(component) > 1 or component[0] in edges[component[0]]
        ]
        heads = [items[component[0]] for component in self._components]
        alive = [item for item in gc.get_objects() if id(item) not in items]
        roots = [Root(str(id(head)), "user", {type_name(head): head}) for head in heads]
        made_here = {id(root.variables) for root in roots}
        self.graph = ObjectGraph(
            Roots(roots, [item for item in alive if id(item) not in made_here])
        )
        self.graph.weigh(counter)

    def cycles(self, span: int) -> list[Cycle]:
        """Heaviest first. `span` is the number of steps in which the garbage piled up."""
        graph, items = self.graph, self._items
        alike = defaultdict(list)
        for root, component in enumerate(self._components):
            alike[tuple(sorted({type_name(items[key]) for key in component}))].append(root)
        weights = {kind: sum(graph.tree.weight(r).total for r in alike[kind]) for kind in alike}
        cycles = []
        for kind in sorted(alike, key=lambda kind: -weights[kind])[:_MOST_CYCLES]:
            component = self._components[alike[kind][0]]
            loop = [items[key] for key in shortest_loop(component[0], self._edges)]
            held = sum(graph.tree.weight(root).counted for root in alike[kind])
            cycles.append(
                Cycle(
                    loop=f"{type_name(loop[0])}{expression(loop)}",
                    members=[type_name(item) for item in loop[:-1]][:_MOST_MEMBERS],
                    holds=chain_to(graph, graph.heaviest_within(alike[kind][0])),
                    count_per_step=len(alike[kind]) / span,
                    bytes_per_step=round(held / span),
                )
            )
        return cycles


def strong_components(edges: Edges) -> list[list[int]]:
    """Kosaraju's algorithm, without recursion: garbage can be a very long list."""
    finished: list[int] = []
    seen: set[int] = set()
    stack: list[tuple[int | None, Iterable[int]]] = [(None, iter(edges))]
    while stack:
        following = next((key for key in stack[-1][1] if key not in seen), None)
        if following is not None:
            seen.add(following)
            stack.append((following, iter(edges[following])))
        elif (done := stack.pop()[0]) is not None:
            finished.append(done)
    sources = defaultdict(list)
    for source, targets in edges.items():
        for target in targets:
            sources[target].append(source)
    components = []
    for start in reversed(finished):
        if start in seen:
            seen.remove(start)
            component = [start]
            for key in component:
                fresh = seen.intersection(sources[key])
                seen -= fresh
                component.extend(fresh)
            components.append(component)
    return components


def shortest_loop(start: int, edges: Edges) -> list[int]:
    """From `start`, which lies on a cycle, back to it."""
    came_from: dict[int, int] = {}
    queue = deque([start])
    while start not in came_from:
        source = queue.popleft()
        for target in edges[source]:
            if target not in came_from:
                came_from[target] = source
                queue.append(target)
    loop = [start, came_from[start]]
    while loop[-1] != start:
        loop.append(came_from[loop[-1]])
    return loop[::-1]


def _take_garbage() -> dict[int, Any]:
    gc.garbage.clear()
    gc.set_debug(gc.DEBUG_SAVEALL)
    gc.collect()
    gc.set_debug(0)
    return {id(item): item for item in gc.garbage}


def _naming_order(item: object) -> tuple[int, str]:
    """A cycle is named after an instance, else a class or function, else a plain container."""
    name = type_name(item)
    if " " in name or name == "frame":
        return 1, name
    return 2 if type(item).__module__ in _STRUCTURE else 0, name
