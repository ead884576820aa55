"""A census: all that Python can reach, as a tree of the shortest paths from the roots, weighed.

It walks forwards from the roots, so frozen objects and untracked containers are seen like any
other, and an object that only C++ keeps alive is not seen at all.
"""

from __future__ import annotations

import mmap
import sys
import types
import weakref
from collections import deque
from typing import Any, Callable, Hashable, Iterable, NamedTuple

from torchleak.probe.explain.roots import Root, Roots
from torchleak.probe.internals import graph_age
from torchleak.probe.objects import (
    counter_of,
    is_tensor,
    references,
    shallow_bytes,
    storages,
    walk_autograd,
)

# A lower bound: what a node has saved cannot be looked at without running unpack hooks.
_NODE_BYTES = 256
_HOST = ("heap", "resident")
# Most objects in a library are of these types, and hold nothing. Skipping them there saves much
# time, and a container that fills with them still shows by its length.
LEAF_TYPES = frozenset(
    map(
        id,
        (
            *(str, int, float, bool, type(None), types.CodeType, weakref.ref),
            *(types.MethodDescriptorType, types.WrapperDescriptorType),
            *(types.GetSetDescriptorType, types.MemberDescriptorType),
        ),
    )
)


class Weight(NamedTuple):
    total: float
    """Bytes on any device."""
    counted: float
    """Those of them that the verdict's counter sees."""
    nodes: float
    """Of the autograd graph."""


class Gain(NamedTuple):
    """An object that holds more at each census."""

    index: int  # type: ignore[assignment]
    """In the last census."""
    per_step: Weight
    gains_entries: bool


class WeightTree:
    """The shape and weights of a census, without its objects. Each list has an entry per object."""

    def __init__(self) -> None:
        self.root_keys: dict[str, int] = {}
        self.parents: list[int] = []
        self.positions: list[int] = []
        """Among the parent's references. Unlike an id, it survives a variable's rebinding."""
        self.types: list[int] = []
        self.children: dict[int, range] = {}
        self.reference_counts: dict[int, int] = {}
        self.sums: tuple[list[int], ...] = ()

    def weight(self, index: int) -> Weight:
        """Of an object and all that is reached through it."""
        return Weight(*(column[index] for column in self.sums))

    def slots(self, index: int) -> dict[tuple[int, int], int]:
        return {(self.positions[c], self.types[c]): c for c in self.children.get(index, ())}


class ObjectGraph:
    _ROUNDS: tuple[str, ...] = ("user", "library")

    def __init__(self, found: Roots) -> None:
        self.tree = WeightTree()
        self.objects: list[Any] = []
        self.roots: dict[int, Root] = {}
        self.builds_on: dict[int, set[int]] = {}
        """From a tensor to those whose autograd graphs its own runs into."""
        self._first_of_user = sys.maxsize
        self.indices = {id(item): -1 for item in found.barriers}
        self._user_modules = found.user_modules
        for root in found.roots:
            self.tree.root_keys[root.key] = len(self.objects)
            self.roots[len(self.objects)] = root
            self._add(root.variables, -1, 0)
        # A library's global is the library's even where the user has imported it by name. Beyond
        # that, what both can reach is the user's.
        queues: dict[str, deque[int]] = {name: deque() for name in self._ROUNDS}
        probes = frozenset(found.probe_types)
        for index, root in self.roots.items():
            if root.origin == "library":
                below = [index] if root.frame else self._expand(index, probes, self._is_users)
                queues[self._round_of(root)] += below
        self._first_of_user = len(self.objects)
        for index, root in self.roots.items():
            if root.origin == "user":
                queues[self._round_of(root)] += self._expand(index, probes)
        for name, queue in queues.items():
            ignored = probes | LEAF_TYPES if name.startswith("library") else probes
            while queue and self._may_go_on(name):
                queue += self._expand(queue.popleft(), ignored)

    def path(self, index: int) -> list[int]:
        """From the root down to the object."""
        path = [index]
        while self.tree.parents[path[-1]] >= 0:
            path.append(self.tree.parents[path[-1]])
        return path[::-1]

    def belongs_to_user(self, index: int) -> bool:
        """Also a part of the user's own object that was handed to a running library function."""
        path = self.path(index)
        root = self.roots[path[0]]
        is_handed = root.frame and any(self._is_users(self.objects[step]) for step in path)
        return root.origin == "user" or bool(is_handed)

    def address(self, index: int) -> Hashable:
        """The same in every census, for whatever is in that place."""
        root, *below = self.path(index)
        return self.roots[root].key, *(self.tree.positions[step] for step in below)

    def heaviest_within(self, index: int) -> int:
        """Follows most of the weight down, to show what an object is full of."""
        tree, top = self.tree, index
        while tree.children.get(index) and not is_tensor(self.objects[index]):
            child = max(tree.children[index], key=lambda child: tree.weight(child).total)
            if index != top and tree.weight(child).total < tree.weight(index).total / 4:
                break
            index = child
        return index

    def weigh(self, counter: str) -> None:
        """Shared data counts for the first object that reaches it."""
        counts = self.tree.reference_counts
        total = [_size(item, counts.get(index, 0)) for index, item in enumerate(self.objects)]
        counted = list(total) if counter in _HOST else [0] * len(total)
        nodes = [0] * len(total)

        def add(index: int, place: str, size: int) -> None:
            total[index] += size
            counted[index] += size if _sees(counter, place) else 0

        found: list[int] = []
        first_with: dict[int, int] = {}

        def add_data(index: int, tensor: Any) -> None:
            for address, size in storages(tensor):
                if address in first_with:
                    self._met_again(index, first_with[address])
                else:
                    first_with[address] = index
                    add(index, counter_of(tensor), size)

        for index, item in enumerate(self.objects):
            if is_tensor(item):
                found.append(index)
                add_data(index, item)
            elif issubclass(type(item), mmap.mmap) and not item.closed:
                add(index, "mapped", len(item))
        # Oldest first, so that a graph that spans steps counts for the state that carries it from
        # one to the next, and not for the loss at its end.
        claims: dict[int, tuple[int, object]] = {}
        for index in sorted(found, key=lambda index: graph_age(self.objects[index])):
            nodes[index], met = _claim_nodes(self.objects[index], index, claims, self._may_claim)
            add(index, "heap", nodes[index] * _NODE_BYTES)
            if met:
                self.builds_on[index] = met
        for index, tensor in self._saved_by(claims.values()):
            add_data(index, tensor)
        self.tree.sums = (total, counted, nodes)
        for column in self.tree.sums:
            self._sum_up(column, len(column), len(self.roots))

    def _sum_up(self, column: list[int], end: int, start: int) -> None:
        """Adds each of these objects to its parent, which comes before it."""
        parents = self.tree.parents
        for index in range(end - 1, start - 1, -1):
            column[parents[index]] += column[index]

    # A walk of a running job sets bounds in the following.

    def outsized_entries(self) -> dict[int, list[int]]:
        """For each collection that was sampled, the huge entries that were sought out."""
        return {}

    def _round_of(self, root: Root) -> str:
        return root.origin

    def _may_go_on(self, name: str) -> bool:
        return True

    def _may_claim(self, nodes: int) -> bool:
        return True

    def _to_walk(self, index: int) -> tuple[int, Iterable[tuple[int, Any]]]:
        """How many references the object has, and those to follow, with their positions."""
        found = references(self.objects[index])
        return len(found), enumerate(found)

    def _met_again(self, index: int, other: int) -> None:
        """The object at `index` holds `other`, or its data, which counts elsewhere."""

    def _saved_by(self, claims: Iterable[tuple[int, object]]) -> Iterable[tuple[int, Any]]:
        """Each node's saved tensors, with its owner. Letting go weighs them more surely."""
        return ()

    def _add(self, item: object, parent: int, position: int) -> None:
        self.indices[id(item)] = len(self.objects)
        self.objects.append(item)
        self.tree.parents.append(parent)
        self.tree.positions.append(position)
        self.tree.types.append(id(type(item)))

    def _expand(
        self, index: int, ignored: frozenset[int], skip: Callable[[object], bool] | None = None
    ) -> range:
        first, indices = len(self.objects), self.indices
        count, found = self._to_walk(index)
        for position, item in found:
            if id(item) in indices or id(type(item)) in ignored:
                continue
            if not (skip and skip(item)):
                self._add(item, index, position)
        children = range(first, len(self.objects))
        if count:
            self.tree.reference_counts[index] = count
            self.tree.children[index] = children
        return children

    def _is_users(self, item: object) -> bool:
        module = type.__dict__["__dict__"].__get__(type(item)).get("__module__")
        return type(module) is str and module in self._user_modules


def _claim_nodes(
    tensor: Any, owner: int, claims: dict[int, tuple[int, object]], may_claim: Callable[[int], bool]
) -> tuple[int, set[int]]:
    """Claims the unclaimed autograd nodes behind a tensor. Gives their number, and the owners met.

    `claims` keeps the nodes' Python wrappers alive, since their ids stand for the nodes.
    """
    before, met = len(claims), set()

    def claim(node: object, inputs: list[Any]) -> bool:
        if id(node) in claims:
            met.add(claims[id(node)][0])
            return False
        if inputs:  # a leaf's node is common to graphs that share nothing else
            claims[id(node)] = (owner, node)
        return may_claim(len(claims))

    walk_autograd([tensor], claim)
    return len(claims) - before, met - {owner}


def _size(item: object, reference_count: int) -> int:
    # A container's real size moves in lumps, which would hide or fake steady growth.
    if issubclass(type(item), (dict, list, set, deque)):
        return 64 + 8 * reference_count
    return shallow_bytes(item)


def _sees(counter: str, place: str) -> bool:
    if counter.startswith("device"):
        return place.startswith("device")
    return place == counter or (counter == "resident" and place == "mapped")
