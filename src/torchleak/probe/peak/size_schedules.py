"""Reads from the source whether a loop's counter will change a size that is constant so far."""

from __future__ import annotations

import ast
import functools
from typing import Iterator

from torchleak.probe.peak.value_uses import Source, name_of, source_of, targets_of

_COUNTS = {"range", "trange", "count", "enumerate"}
_KEEP_A_NUMBER = {"min", "max", "int"}


def has_size_schedule(file: str, line: int) -> bool:
    """Whether a loop around this line sets a size in steps, as `8 if step < 99 else 64` does."""
    source = source_of(file)
    counters = [
        read
        for loop in source.parents
        if isinstance(loop, ast.For) and loop.lineno <= line <= (loop.end_lineno or 0)
        for read in _reads_of_counter(source, loop)
    ]
    computed = source.reached(counters, functools.partial(_computes, source))
    stairs = list(filter(_is_stair, computed))
    chosen = source.reached(stairs, functools.partial(_chooses, source))
    return any(_is_a_tensors_size(source, node) for node in chosen)


def _reads_of_counter(source: Source, loop: ast.For) -> Iterator[ast.AST]:
    calls = (name_of(node.func) for node in ast.walk(loop.iter) if isinstance(node, ast.Call))
    counting = next((name for name in calls if name in _COUNTS), None)
    target = loop.target.elts[0] if isinstance(loop.target, ast.Tuple) else loop.target
    if counting and isinstance(loop.target, ast.Tuple) == (counting == "enumerate"):
        yield from (read for read in source.reads_of(target) if loop in source.ancestors(read))


def _computes(source: Source, node: ast.AST) -> Iterator[ast.AST]:
    """Follows a number through arithmetic, but not into what it looks up or what a call makes."""
    parent = source.parents[node]
    makes_another = isinstance(parent, (ast.Subscript, ast.Slice)) or (
        isinstance(parent, ast.Call) and name_of(parent.func) not in _KEEP_A_NUMBER
    )
    for reached in source.flows_to(node, parent):
        if reached is not parent or not makes_another:
            yield reached
    if isinstance(parent, ast.Return):
        yield from _calls_of(source, source.scope_of(node))


def _chooses(source: Source, node: ast.AST) -> Iterator[ast.AST]:
    """Also `sizes[stage]`, and what an `if` sets or returns for the code after it."""
    parent = source.parents[node]
    yield from _computes(source, node)
    if isinstance(parent, ast.Subscript):
        yield parent
    for statement in parent.body if isinstance(parent, ast.If) else ():
        for target in targets_of(getattr(statement, "value", node), statement):
            reads = source.reads_of(target) if _is_a_number(statement) else ()
            yield from (read for read in reads if parent not in source.ancestors(read))
        if isinstance(statement, ast.Return):
            yield from _calls_of(source, source.scope_of(statement))


def _calls_of(source: Source, function: ast.AST) -> Iterator[ast.AST]:
    calls = (node for node in source.parents if isinstance(node, ast.Call))
    return (call for call in calls if source.functions.get(name_of(call.func)) is function)


def _is_a_number(assignment: ast.AST) -> bool:
    calls = (node for node in ast.walk(assignment) if isinstance(node, ast.Call))
    return all(name_of(call.func) in _KEEP_A_NUMBER for call in calls)


def _is_stair(node: ast.AST) -> bool:
    """It stays the same for many steps, and then changes."""
    if isinstance(node, ast.Call):
        return name_of(node.func) in ("int", "max")
    return isinstance(node, ast.Compare) or isinstance(getattr(node, "op", None), ast.FloorDiv)


def _is_a_tensors_size(source: Source, node: ast.AST) -> bool:
    """Not a window that moves through the data, nor the length of a loop."""
    parent = source.parents[node]
    if isinstance(parent, ast.Slice):
        return parent.lower is None
    is_a_loop = isinstance(parent, ast.Call) and name_of(parent.func) in ("range", "arange")
    return not is_a_loop and source.is_size(node)
