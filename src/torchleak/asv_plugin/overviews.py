"""What asv's grid, list and graphs show at first: lines that were measured, and the case first."""

import json
import re
from collections.abc import Mapping, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

from asv.config import Config
from asv.graph import Graph, GraphSet
from asv.util import write_json

from torchleak.asv_plugin.levels import steps_of
from torchleak.asv_plugin.lines import GraphLine
from torchleak.asv_plugin.suite import Benchmark, benchmarks
from torchleak.measuring.request import Request
from torchleak.support.estimate import LEAST_CHANGE
from torchleak.targets.target import Variant


def detect_own_steps(graphs: GraphSet, pool: Any = None, dots: Any = None) -> None:
    """asv's slow fit, for the user's own benchmarks alone. `replace_steps` does the others."""
    scenarios = {benchmark.name for benchmark in benchmarks()}
    for _, graph in graphs:
        if graph.benchmark_name in scenarios:
            graph._steps = [[] for _ in range(graph.n_series or 1)]
        graph.get_steps()


def replace_steps(conf: Config, benchmark: Benchmark, lines: Sequence[GraphLine]) -> None:
    thresholds = conf.regressions_thresholds.items()
    for line in filter(lambda line: line.points, lines):
        set_for_it = (float(value) for names, value in thresholds if re.match(names, line.name))
        steps = line.graph.get_steps()
        steps = steps if line.graph.scalar_series else steps[line.index]
        threshold = max(set_for_it, default=LEAST_CHANGE)
        steps[:] = steps_of(line.points, threshold, benchmark.figure.metric)


def faulty_cases_first(benchmark: Benchmark, lines: Sequence[GraphLine]) -> list[GraphLine]:
    """Those that have points. The first is a case that shows its fault, if there is one."""

    def rank(line: GraphLine) -> tuple[object, ...]:
        request, variant = _measured(benchmark, line)
        return (
            variant.role == "case",
            any(point.value for point in line.points.values()),
            variant.figure == benchmark.figure.metric,
            benchmark.target.role_on(request.device) == "home",
            not variant.injected,
            len(line.graph.data_points),
        )

    return sorted((line for line in lines if line.points), key=rank, reverse=True)


def describe(benchmark: Benchmark, lines: Sequence[GraphLine]) -> dict[str, Any]:
    """What the pages' scripts read in a scenario's entry of index.json."""
    described = []
    for line in lines:
        request, variant = _measured(benchmark, line)
        role = f" ({variant.role}{', injected' * variant.injected})" if request.variant else ""
        is_control = benchmark.target.role_on(request.device) == "control"
        device = f"on {request.device}{', a control here' * is_control}"
        label = f"{request.variant or ''}{role} {device}".strip()
        described.append({"machine": line.machine, "index": line.index, "label": label})
    return {"scenario": benchmark.target.name, "figure": benchmark.figure.title, "lines": described}


def write_summary(html: Path, line: GraphLine) -> None:
    """In place of asv's geometric mean of all lines, which one clean control makes zero."""
    values = {at: point.value for at, point in line.points.items()}
    points = [(at, values.get(at), line.interval(at)) for at in sorted(line.graph.data_points)]
    _write(html, Graph.get_file_path({"summary": ""}, line.graph.benchmark_name), points)


def add_intervals(html: Path, lines: Sequence[GraphLine]) -> None:
    """As a third column of each graph's file, which asv's scripts do not read."""
    for graph, group in groupby(lines, key=lambda line: line.graph):
        own = list(group)
        if any(line.interval(at) for line in own for at in line.points):
            rows = [
                (at, values, [line.interval(at) for line in own])
                for at, values, _ in graph.get_data()
            ]
            _write(html, graph.path, rows)


def rewrite_list(
    html: Path, machine: Mapping[str, str], lines: Mapping[str, Sequence[GraphLine]]
) -> None:
    """A machine's list keeps what was measured, with its latest value and that one's noise."""
    listed = {
        (name, line.index): line
        for name, own in lines.items()
        for line in own
        if line.points and line.graph.params == machine
    }
    path = Graph.get_file_path(machine, "summary")
    rows = json.loads((html / f"{path}.json").read_bytes())
    found = ((row, listed.get((row["name"], row["idx"] or 0))) for row in rows)
    _write(html, path, [row | _latest(line) for row, line in found if line])


def _latest(line: GraphLine) -> dict[str, float]:
    revision = max(line.points)
    low, high = line.interval(revision) or (0, 0)
    return {"last_value": line.points[revision].value, "last_err": (high - low) / 2}


def _measured(benchmark: Benchmark, line: GraphLine) -> tuple[Request, Variant]:
    request = benchmark.requests()[line.index]
    return request, benchmark.target.variants.get(request.variant or "", Variant())


def _write(html: Path, path: str, content: Any) -> None:
    write_json(str(html / f"{path}.json"), content, compact=True)
