"""Each line of asv's graphs with its intervals, which asv itself reduces to weights and drops."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from asv.graph import Graph, GraphSet
from asv.results import iter_results

from torchleak.support.estimate import Estimate


@dataclass(frozen=True)
class GraphLine:
    """One benchmark on one machine, with one value for each parameter."""

    graph: Graph
    index: int
    parameters: Mapping[str, str]
    """As asv has them: each value is a repr."""
    points: Mapping[int, Estimate]
    """By asv's revision, oldest first. A figure that has no interval is taken as exact."""

    @property
    def machine(self) -> str:
        return str(self.graph.params["machine"])

    @property
    def name(self) -> str:
        """As on the Regressions page."""
        arguments = f"({', '.join(self.parameters.values())})" if self.parameters else ""
        return f"{self.graph.benchmark_name}{arguments}"

    def interval(self, revision: int) -> tuple[float, float] | None:
        point = self.points.get(revision)
        return (point.low, point.high) if point and 0 < point.high - point.low < math.inf else None


def read_lines(
    results: str, benchmarks: Mapping[str, Any], graphs: GraphSet, revisions: Mapping[str, int]
) -> dict[str, list[GraphLine]]:
    """By benchmark, with those that have no point."""
    stats: dict[object, dict[int, list[Any]]] = defaultdict(dict)
    for result in iter_results(results):
        if result.commit_hash in revisions:
            variables = {f"env-{name}": value for name, value in result.env_vars.items()}
            setup = _setup(result.params | variables)
            for name in result.get_result_keys(benchmarks):
                found = result.get_result_stats(name, benchmarks[name]["params"])
                stats[name, setup][revisions[result.commit_hash]] = found
    return {
        name: [
            line
            for graph in graphs.get_graph_group(name)
            for line in _lines_of(graph, benchmark, stats[name, _setup(graph.params)])
        ]
        for name, benchmark in benchmarks.items()
    }


def _setup(params: Mapping[str, str | None]) -> frozenset[tuple[str, str]]:
    """The machine and the matrix's entry. A graph also has a branch, and None for what it lacks."""
    return frozenset((k, v) for k, v in params.items() if v is not None and k != "branch")


def _lines_of(
    graph: Graph, benchmark: Mapping[str, Any], stats: Mapping[int, list[Any]]
) -> Iterator[GraphLine]:
    rows = [(at, [row] if graph.scalar_series else row) for at, row, _ in graph.get_data()]
    for index, values in enumerate(itertools.product(*benchmark["params"])):
        points = {
            at: _estimate(row[index], stats[at][index] or {})
            for at, row in rows
            if row[index] is not None
        }
        yield GraphLine(
            graph, index, dict(zip(benchmark["param_names"], values, strict=True)), points
        )


def _estimate(value: float, stats: Mapping[str, float]) -> Estimate:
    return Estimate(value, stats.get("ci_99_a", value), stats.get("ci_99_b", value))
