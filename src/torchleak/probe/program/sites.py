"""The loops of a file, as its text describes them, and where they lie in its functions' code."""

from __future__ import annotations

import ast
import builtins
import dis
import sys
import warnings
from dataclasses import dataclass
from types import CodeType
from typing import Any, Callable, Iterable, Iterator, Mapping, NamedTuple

_LOOPS = (ast.For, ast.AsyncFor, ast.While)
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
# A loop in a function that one of these has taken is a part of one call.
_COMPILERS = {"compile", "jit", "njit", "vectorize", "guvectorize"}
_JUMPS = {*dis.hasjabs, *dis.hasjrel}
_TESTS_BEFORE_JUMPING = (3, 10) <= sys.version_info < (3, 14)
_TESTS_A_CONSTANT = sys.version_info >= (3, 10)
"""Before, the line of a `while True:` is never reported."""


@dataclass(frozen=True, eq=False)
class Site:
    """What only the text can tell of a loop."""

    file: str
    scope: str
    """The name of the code that holds it."""
    line: int
    first_line: int
    """Of its body; or `line`, where the body follows the colon."""
    last_line: int
    is_for: bool
    is_unconditional: bool
    listed: int | str | None
    """What follows `in`: the length of a list that is spelled out, or a global name."""
    is_endless: bool
    only_waits: bool
    work_follows: frozenset[int]
    """The file's lines after which their function calls more than a built-in function."""
    loop_follows: frozenset[int]

    @property
    def ends_on_a_restart(self) -> bool:
        """A loop of one line jumps back after its last iteration too, unless it tests first."""
        return self.first_line == self.line and (self.is_for or not _TESTS_BEFORE_JUMPING)

    def items_listed(self, variables: Mapping[str, Any]) -> int | None:
        if not isinstance(self.listed, str):
            return self.listed
        value: Any = variables.get(self.listed)
        return len(value) if any(type(value) is kind for kind in (list, tuple, dict)) else None


class Layout(NamedTuple):
    code: CodeType
    """Kept, so that its `id` stays its own."""
    inside: Mapping[int, tuple[Site, ...]]
    """For a line: the loops whose body it is in, the outermost first."""
    restarts: Mapping[int, Site]
    """For a loop that has no line of its own to come back to: the offset that it jumps back to."""
    muted: frozenset[int]
    """The lines of loops that are not followed."""


def find_sites(source: str | bytes, path: str, only: int | None) -> list[Site]:
    """All that may be a step, or `only` the one on that line."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Python gives them once, when it compiles the file
            finder = _LoopFinder(ast.parse(source, path), path, only)
    except (SyntaxError, ValueError, RecursionError):
        return []
    return finder.sites


def lay_out(code: CodeType, sites: Iterable[Site], is_followed: Callable[[Site], bool]) -> Layout:
    inside: dict[int, tuple[Site, ...]] = {}
    restarts: dict[int, Site] = {}
    muted: set[int] = set()
    own = [site for site in sites if site.scope == code.co_name]
    jumps = list(_jumps_back(code)) if own else []
    for site in own:
        lines = range(site.line, site.last_line + 1)
        # None for another function of that name, or for what torch.compile has made of this one.
        targets = [(span, to) for span, to, ends in jumps if all(end in lines for end in ends)]
        if targets and not is_followed(site):
            muted.update(lines)
        elif targets:
            for line in range(site.first_line, site.last_line + 1):
                inside[line] = (*inside.get(line, ()), site)
            if site.first_line == site.line or (site.is_unconditional and not _TESTS_A_CONSTANT):
                restarts[max(targets)[1]] = site
    return Layout(code, inside, restarts, frozenset(muted))


def _jumps_back(code: CodeType) -> Iterator[tuple[int, int, tuple[int, int]]]:
    """How far, the offset to which, and the lines of both ends."""
    starts, lines, line = dict(dis.findlinestarts(code)), {}, 0
    for instruction in dis.get_instructions(code):
        lines[instruction.offset] = line = starts.get(instruction.offset) or line
        if instruction.opcode in _JUMPS and (to := instruction.argval) <= instruction.offset:
            yield instruction.offset - to, to, (line, lines.get(to, 0))


class _LoopFinder:
    def __init__(self, tree: ast.Module, path: str, only: int | None) -> None:
        self._path, self._only = path, only
        self.sites: list[Site] = []
        functions = [node for node in ast.walk(tree) if isinstance(node, _FUNCTIONS)]
        calls = (node for node in ast.walk(tree) if isinstance(node, ast.Call))
        self._compiled = {_name(c.args[0]) for c in calls if c.args and _name(c) in _COMPILERS}
        looping = {f.name for f in functions if any(isinstance(n, _LOOPS) for n in ast.walk(f))}
        scopes: list[Any] = [tree, *functions]
        self._work_follows = _lines_before(scopes, _is_work)
        self._loop_follows = _lines_before(
            scopes,
            lambda n: isinstance(n, _LOOPS) or (isinstance(n, ast.Call) and _name(n) in looping),
        )
        self._visit(tree, tree)

    def _visit(self, node: ast.AST, scope: Any) -> None:
        if isinstance(node, _FUNCTIONS) and not self._only and not self._may_hold_steps(node):
            return
        if isinstance(node, _LOOPS) and self._only in (None, node.lineno):
            self.sites.append(self._describe(node, scope))
        for child in ast.iter_child_nodes(node):
            if not isinstance(child, ast.expr):  # it holds no loop statement, and may be very deep
                self._visit(child, node if isinstance(node, (*_FUNCTIONS, ast.ClassDef)) else scope)

    def _may_hold_steps(self, function: Any) -> bool:
        decorators = set(map(_name, function.decorator_list))
        is_compiled = function.name in self._compiled or _COMPILERS & decorators
        feeds = any(isinstance(n, (ast.Yield, ast.YieldFrom)) for n in _own(function.body))
        return not (is_compiled or feeds or function.name == "forward")

    def _describe(self, loop: Any, scope: Any) -> Site:
        head = loop.test if isinstance(loop, ast.While) else loop.iter
        forever = (
            isinstance(loop, ast.While) and isinstance(head, ast.Constant) and bool(head.value)
        )
        leaves = any(isinstance(node, (ast.Break, ast.Return)) for node in _own(loop.body))
        is_endless, name = forever and not leaves, getattr(scope, "name", "<module>")
        first = min(
            node.lineno for node in (loop.body[0], *getattr(loop.body[0], "decorator_list", ()))
        )
        return Site(
            self._path,
            name,
            loop.lineno,
            first if first > head.end_lineno else loop.lineno,
            loop.body[-1].end_lineno,
            is_for=isinstance(loop, ast.For),
            is_unconditional=forever,
            listed=_listed(head, scope) if isinstance(loop, ast.For) else None,
            is_endless=is_endless,
            only_waits=is_endless and all(map(_is_a_wait, loop.body)),
            work_follows=self._work_follows,
            loop_follows=self._loop_follows,
        )


def _lines_before(scopes: Iterable[Any], counts: Any) -> frozenset[int]:
    """The lines of the statements that are followed, in their own block, by one that counts."""
    lines: set[int] = set()
    for scope in scopes:
        for owner in (scope, *_own(scope.body)):
            if owner is scope or not isinstance(owner, _FUNCTIONS):
                for block in (getattr(owner, name, None) for name in ("body", "orelse")):
                    statements = block if isinstance(block, list) else []
                    last = [s.lineno for s in statements if any(map(counts, _own([s])))][-1:]
                    for statement in statements:
                        if last and statement.lineno < last[0] and not _defines(statement):
                            lines.update(range(statement.lineno, statement.end_lineno + 1))
    return frozenset(lines)


def _defines(statement: ast.stmt) -> bool:
    return isinstance(statement, (*_FUNCTIONS, ast.ClassDef))


def _is_work(node: ast.AST) -> bool:
    if isinstance(node, ast.Return):  # the caller goes on with the value
        return node.value is not None and not isinstance(node.value, ast.Constant)
    return isinstance(node, ast.Call) and not hasattr(builtins, getattr(node.func, "id", "."))


def _own(body: Iterable[ast.AST]) -> Iterator[Any]:
    """These statements and all inside them, but for the bodies of functions that they define."""
    pending = list(body)
    while pending:
        node = pending.pop()
        yield node
        if not isinstance(node, _FUNCTIONS):
            pending += ast.iter_child_nodes(node)


def _name(node: ast.AST) -> str:
    """`c`, for `a.b.c` or `a.b.c(...)`."""
    node = node.func if isinstance(node, ast.Call) else node
    return str(getattr(node, "attr", None) or getattr(node, "id", ""))


def _listed(node: ast.expr, scope: Any) -> int | str | None:
    if isinstance(node, (ast.List, ast.Tuple)):
        return None if any(isinstance(item, ast.Starred) for item in node.elts) else len(node.elts)
    return node.id if isinstance(node, ast.Name) and isinstance(scope, ast.Module) else None


def _is_a_wait(statement: ast.stmt) -> bool:
    call = getattr(statement, "value", None) if isinstance(statement, ast.Expr) else statement
    if not isinstance(call, ast.Call):
        return isinstance(call, (ast.Pass, ast.Constant))
    owner = _name(call.func.value) if isinstance(call.func, ast.Attribute) else "time"
    is_plain = all(isinstance(argument, (ast.Constant, ast.Name)) for argument in call.args)
    return (owner, _name(call)) == ("time", "sleep") and is_plain
