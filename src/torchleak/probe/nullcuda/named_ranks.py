"""Ranks that a program singles out, as in `if rank == 3:`. No other rank can stand for those."""

from __future__ import annotations

import ast
import linecache
import re
from typing import Iterable, Iterator

_NAMES_A_RANK = re.compile(r"(?i)(^|_)(rank|process_index)$")
_ORDERINGS = (ast.Lt, ast.LtE, ast.Gt, ast.GtE)


def ranks_named_in(files: Iterable[str], count: int) -> list[int]:
    """Between the first and the last, which always run."""
    nodes: list[ast.AST] = []
    for file in files:
        try:
            nodes += filter(_matters, ast.walk(ast.parse("".join(linecache.getlines(file)))))
        except (SyntaxError, ValueError):  # a compiled module
            continue
    found = {*_compared_with(nodes), *_in_a_band(nodes), *_with_an_entry_of_their_own(nodes, count)}
    return sorted(rank for rank in found if 0 < rank < count - 1)


def _matters(node: ast.AST) -> bool:
    """Keeping a large project's whole trees would raise the host's peak."""
    if isinstance(node, (ast.Assign, ast.AnnAssign)):
        return isinstance(node.value, (ast.List, ast.Tuple, ast.Dict))
    return isinstance(node, (ast.Compare, ast.BoolOp, ast.Subscript)) and _is_about_a_rank(node)


def _compared_with(nodes: list[ast.AST]) -> Iterator[int]:
    for node in nodes:
        if isinstance(node, ast.Compare) and not isinstance(node.ops[0], _ORDERINGS):
            yield from _numbers_beside_a_rank(node)


def _in_a_band(nodes: list[ast.AST]) -> Iterator[int]:
    """As in `0 < rank < last`. A single bound has the first or the last rank on either side."""
    for node in nodes:
        tests = [
            test
            for test in (node.values if isinstance(node, ast.BoolOp) else [node])
            if isinstance(test, ast.Compare) and isinstance(test.ops[0], _ORDERINGS)
        ]
        if sum(len(test.ops) for test in tests if _is_about_a_rank(test)) > 1:
            numbers = [number for test in tests for number in _numbers_beside_a_rank(test)]
            yield from (min(numbers), min(numbers) + 1) if numbers else ()


def _with_an_entry_of_their_own(nodes: list[ast.AST], count: int) -> Iterator[int]:
    """As in `WIDTHS[rank]`: one rank for each entry of a written-out table that no end has."""
    tables = {
        _last_name(target): node.value
        for node in nodes
        if isinstance(node, (ast.Assign, ast.AnnAssign))
        for target in (node.targets if isinstance(node, ast.Assign) else [node.target])
    }
    for node in nodes:
        if isinstance(node, ast.Subscript) and _is_about_a_rank(node.slice):
            entries = _entries(node.value) or _entries(tables.get(_last_name(node.value)))
            seen = {entries.get(0), entries.get(count - 1)}
            for rank, entry in entries.items():
                if entry not in seen:
                    seen.add(entry)
                    yield rank


def _entries(table: ast.AST | None) -> dict[int, str]:
    if isinstance(table, ast.Dict):
        pairs = ((getattr(key, "value", None), each) for key, each in zip(table.keys, table.values))
        return {key: ast.dump(each) for key, each in pairs if isinstance(key, int)}
    return dict(enumerate(map(ast.dump, getattr(table, "elts", ()))))


def _last_name(node: ast.AST) -> object:
    """`widths`, also of `config.widths`. Anything else is like no other node."""
    return getattr(node, "id", None) or getattr(node, "attr", node)


def _numbers_beside_a_rank(test: ast.Compare) -> Iterator[int]:
    for side in [test.left, *test.comparators] if _is_about_a_rank(test) else ():
        for each in getattr(side, "elts", [side]):
            value = each.value if isinstance(each, ast.Constant) else None
            if str(value).isdecimal():
                yield int(str(value))


def _is_about_a_rank(node: ast.AST) -> bool:
    """`rank`, `args.local_rank`, `dist.get_rank() % 4` or `os.environ["RANK"]`."""
    words = (getattr(n, key, None) for n in ast.walk(node) for key in ("id", "attr", "value"))
    return any(isinstance(word, str) and _NAMES_A_RANK.search(word) for word in words)
