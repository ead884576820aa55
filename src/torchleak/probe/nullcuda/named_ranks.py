"""Ranks that a program singles out, as in `if rank == 3:`. No other rank can stand for those."""

from __future__ import annotations

import ast
import linecache
import re
from typing import Iterable, Iterator

_NAMES_A_RANK = re.compile(r"(?i)(^|_)(rank|process_index)$")


def ranks_named_in(files: Iterable[str], count: int) -> list[int]:
    """Between the first and the last, which always run."""
    found: set[int] = set()
    for file in files:
        try:
            tree = ast.parse("".join(linecache.getlines(file)))
        except (SyntaxError, ValueError):  # a compiled module
            continue
        found.update(_singled_out(tree))
    return sorted(rank for rank in found if 0 < rank < count - 1)


def _singled_out(tree: ast.AST) -> Iterator[int]:
    for node in ast.walk(tree):
        if not isinstance(node, ast.Compare):
            continue
        sides = [node.left, *node.comparators]
        is_equality = isinstance(node.ops[0], (ast.Eq, ast.NotEq, ast.In, ast.NotIn))
        if is_equality and any(map(_is_a_rank, sides)):
            for side in sides:
                for each in getattr(side, "elts", [side]):
                    value = each.value if isinstance(each, ast.Constant) else None
                    if str(value).isdecimal():
                        yield int(str(value))


def _is_a_rank(side: ast.AST) -> bool:
    """`rank`, `args.local_rank`, `dist.get_rank() % 4` or `os.environ["RANK"]`."""
    words = (getattr(n, key, None) for n in ast.walk(side) for key in ("id", "attr", "value"))
    return any(isinstance(word, str) and _NAMES_A_RANK.search(word) for word in words)
