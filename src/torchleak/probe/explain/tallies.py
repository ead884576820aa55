"""Counts what exists at a mark, whoever holds it, and says which counts rise."""

from __future__ import annotations

import contextlib
import gc
import os
import re
import threading
from collections import Counter, defaultdict
from typing import Any, Hashable, Mapping, Sequence, TypeVar

from torchleak.probe.explain.graph import LEAF_TYPES, ObjectGraph
from torchleak.probe.explain.naming import chain_to
from torchleak.probe.internals import jit_compilation_unit
from torchleak.probe.objects import TensorKind, attribute, is_tensor, tensor_kind
from torchleak.protocol.findings import Tensors

Key = TypeVar("Key", bound=Hashable)
MOST_TENSOR_KINDS = 30
_MOST_LISTED = 8
_MADE_BY_CENSUS = ("torchleak.", "torch.storage")
# Types that are missing from a census for other reasons: it skips them, or its tables are such.
_NEVER_OWNERLESS = LEAF_TYPES | {id(kind) for kind in (list, dict, tuple, Counter)}


class ObjectCounts:
    def __init__(self, graph: ObjectGraph | None) -> None:
        everything = gc.get_objects()
        found = list(filter(is_tensor, everything))
        self.tensors = Counter(map(tensor_kind, found))
        self.counts = {
            "descriptors": Counter(_descriptor_targets()),
            "threads": Counter(_without_numbers(thread.name) for thread in threading.enumerate()),
            "symptoms": Counter(
                gradients_with_graph=sum(map(_gradient_has_graph, found)),
                jit_functions=_count_jit_functions(),
            ),
            "ownerless": Counter(_ownerless(everything, graph) if graph else ()),
        }


def rising_counts(tallies: Sequence[ObjectCounts], steps: Sequence[int]) -> dict[str, Any]:
    """The fields of a Survey that hold counts a step."""
    return {
        topic: _rising([tally.counts[topic] for tally in tallies], steps, _MOST_LISTED)
        for topic in tallies[0].counts
    }


def describe_tensors(
    rising: dict[TensorKind, float], graph: ObjectGraph, holder_of: Mapping[int, int | None]
) -> list[Tensors]:
    """Names an example of each kind, from among the keys of `holder_of`, by way of its holder."""
    held = {tensor_kind(graph.objects[i]): i for i in holder_of if is_tensor(graph.objects[i])}
    rows = []
    for kind, rate in list(rising.items())[:MOST_TENSOR_KINDS]:
        example = next((index for like, index in held.items() if matches(kind, like)), None)
        chain = None if example is None else chain_to(graph, example, holder_of[example])
        rows.append(Tensors(*kind, rate, chain))
    return rows


def rising_tensors(
    tallies: Sequence[ObjectCounts], steps: Sequence[int]
) -> dict[TensorKind, float]:
    """Tensors a step. Where shapes vary from step to step, None stands for the lengths that do."""
    exact = _rising([tally.tensors for tally in tallies], steps)
    rising = {
        kind: rate for kind, rate in exact.items() if tallies[-1].tensors[kind] >= len(tallies)
    }
    families: list[Counter[TensorKind]] = [Counter() for _ in tallies]
    for family, tally in zip(families, tallies):
        for kind, count in tally.tensors.items():
            if kind not in rising:
                family[_family(kind)] += count
    shapes = defaultdict(list)
    for kind in tallies[-1].tensors - tallies[0].tensors:
        if kind not in rising:
            shapes[_family(kind)].append(kind.shape)
    for kind, rate in _rising(families, steps).items():
        shape = tuple(sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*shapes[kind]))
        rising[kind._replace(shape=shape)] = rate
    return rising


def matches(pattern: TensorKind, kind: TensorKind) -> bool:
    lengths = zip(pattern.shape, kind.shape)
    return _family(pattern) == _family(kind) and all(a in (None, b) for a, b in lengths)


def _family(kind: TensorKind) -> TensorKind:
    return kind._replace(shape=(None,) * len(kind.shape))


def _rising(
    counts: Sequence[Counter[Key]], steps: Sequence[int], most: int | None = None
) -> dict[Key, float]:
    gained = (counts[-1] - counts[0]).most_common()
    steady = [
        (key, gain / (steps[-1] - steps[0]))
        for key, gain in gained
        if all(earlier[key] < later[key] for earlier, later in zip(counts, counts[1:]))
    ]
    return dict(steady[:most])


def _ownerless(everything: list[Any], graph: ObjectGraph) -> list[str]:
    unreached = [type(item) for item in everything if id(item) not in graph.indices]
    return [
        kind.__name__
        for kind in unreached
        if id(kind) not in _NEVER_OWNERLESS and not str(kind.__module__).startswith(_MADE_BY_CENSUS)
    ]


def _gradient_has_graph(tensor: Any) -> bool:
    gradient = attribute(tensor, "grad")
    return gradient is not None and attribute(gradient, "grad_fn") is not None


def _count_jit_functions() -> int:
    unit = jit_compilation_unit.get()
    return len(unit.get_functions()) if unit and hasattr(unit, "get_functions") else 0


def _descriptor_targets() -> list[str]:
    targets = []
    with contextlib.suppress(OSError):  # only Linux says what a descriptor is open on
        for number in os.listdir("/proc/self/fd"):
            with contextlib.suppress(OSError):
                targets.append(os.readlink(f"/proc/self/fd/{number}"))
    repeated = Counter(targets)
    return [target if repeated[target] > 1 else _kind_of_target(target) for target in targets]


def _kind_of_target(target: str) -> str:
    return f"{os.path.dirname(target)}/*" if target.startswith("/") else _without_numbers(target)


def _without_numbers(name: str) -> str:
    return re.sub(r"\d+", "*", name)
