"""Reads from the source what becomes of a value that a line reads back from the device.

The value is followed through expressions, variables and containers of its own function, into the
functions of its file, and through `return` to the callers. The program itself is not touched.
"""

from __future__ import annotations

import ast
import linecache
from functools import lru_cache
from typing import Callable, Iterator, Sequence, Tuple

Call = Tuple[str, str, int]

_READING_METHODS = {"item", "tolist", "numpy", "cpu", "copy_", "array", "asarray"}
_SAYS_NOTHING_OF_VALUES = {
    *("len", "isinstance", "type", "hasattr", "print", "str", "repr", "format"),
    *("shape", "size", "dim", "ndim", "numel", "dtype", "device", "keys"),
}
_MAKES = {"range", "arange", "randperm", "eye", "rand", "randn", "zeros", "ones", "empty", "full"}
_RESHAPES = {"view", "reshape", "expand", "repeat", "tile", "narrow", "split", "topk", "pad"}
_MODULES = {"torch", "F", "functional", "np", "numpy"}
_COLLECTS = {"append", "extend", "add", "update", "insert"}
_TESTS = (ast.If, ast.While, ast.IfExp)
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Module)


def uses_of_value(innermost_first: Sequence[Call]) -> set[str]:
    """Any of `branch` and `size`. Neither, for a value that is only logged."""
    found: set[str] = set()
    callee = None
    for function, file, line in innermost_first:
        uses = source_of(file).uses(line, callee)
        found |= uses - {"returned"}
        if function.startswith("<") and function != "<module>":
            continue  # a comprehension's frame, whose line is also its caller's
        if "returned" not in uses:
            break
        callee = function
    return found


@lru_cache(maxsize=32)
def source_of(file: str) -> Source:
    try:
        return Source(ast.parse("".join(linecache.getlines(file))))
    except (SyntaxError, ValueError, RecursionError):
        return Source(ast.parse(""))


class Source:
    def __init__(self, tree: ast.AST) -> None:
        self.parents = {child: node for node in ast.walk(tree) for child in _children(node)}
        self.functions = {n.name: n for n in self.parents if isinstance(n, ast.FunctionDef)}

    def uses(self, line: int, callee: str | None) -> set[str]:
        """With `callee`, of what that function has returned to this line."""
        nodes = [
            node
            for node in self.parents
            if isinstance(node, ast.expr) and node.lineno <= line <= (node.end_lineno or 0)
        ]
        calls = [node for node in nodes if isinstance(node, ast.Call)]
        if callee:
            named = [call for call in calls if name_of(call.func) == callee]
            return self._follow(named or calls)  # a module's `forward` is called by another name
        reads = [call for call in calls if _is_read(call)]
        return self._follow(reads) if reads else self._implicit_uses(nodes)

    def reached(
        self, seeds: Sequence[ast.AST], onwards: Callable[[ast.AST], Iterator[ast.AST]]
    ) -> list[ast.AST]:
        found, seen = list(seeds), set(seeds)
        for node in found:
            reached = set(onwards(node)) - seen
            seen |= reached
            found += reached
        return found

    def ancestors(self, node: ast.AST) -> Iterator[ast.AST]:
        while node in self.parents:
            node = self.parents[node]
            yield node

    def scope_of(self, node: ast.AST) -> ast.AST:
        return next(each for each in self.ancestors(node) if isinstance(each, _SCOPES))

    def _implicit_uses(self, nodes: Sequence[ast.expr]) -> set[str]:
        """As in `if tensor:` and `x[:tensor]`, where torch reads the value by itself."""
        if any(_is_test(node, self.parents[node]) or type(node) is ast.BoolOp for node in nodes):
            return {"branch"}
        if any(type(node) is ast.Subscript and type(node.ctx) is ast.Store for node in nodes):
            return set()  # it is copied into a tensor on the host
        for node in nodes:
            is_constant = isinstance(getattr(node, "operand", node), ast.Constant)
            is_one_hot = isinstance(node, ast.Call) and name_of(node.func) == "one_hot"
            if is_one_hot or (not is_constant and self.is_size(node)):
                return {"size"}
        return set()

    def _follow(self, seeds: Sequence[ast.AST]) -> set[str]:
        def onwards(node: ast.AST) -> Iterator[ast.AST]:
            return iter(()) if self._use(node) else self.flows_to(node, self.parents[node])

        # What a function returns to a line that passed it the value is followed on that line.
        scopes = set(map(self.scope_of, seeds))
        uses = ((self._use(node), self.scope_of(node)) for node in self.reached(seeds, onwards))
        return {use for use, scope in uses if use and (use != "returned" or scope in scopes)}

    def _use(self, node: ast.AST) -> str | None:
        parent = self.parents[node]
        if _is_test(node, parent):
            return "branch"
        if self.is_size(node):
            return "size"
        return "returned" if isinstance(parent, ast.Return) else None

    def flows_to(self, node: ast.AST, parent: ast.AST) -> Iterator[ast.AST]:
        for target in targets_of(node, parent):
            yield from self.reads_of(target)
        for parameter in self._parameters_given(node, parent):
            yield from self.reads_of(parameter)
        method = parent.func if isinstance(parent, ast.Call) and node is not parent.func else None
        if isinstance(method, ast.Attribute) and method.attr in _COLLECTS:
            yield from self.reads_of(method.value)
        name = name_of(parent.func if isinstance(parent, ast.Call) else parent)
        is_identity = isinstance(parent, ast.Compare) and type(parent.ops[0]) in (ast.Is, ast.IsNot)
        is_lost = name in _SAYS_NOTHING_OF_VALUES or isinstance(parent, ast.JoinedStr)
        if isinstance(parent, (ast.expr, ast.keyword)) and not is_lost and not is_identity:
            yield parent

    def _parameters_given(self, node: ast.AST, parent: ast.AST) -> list[ast.arg]:
        call = self.parents[parent] if isinstance(parent, ast.keyword) else parent
        if not isinstance(call, ast.Call) or not isinstance(call.func, ast.Name):
            return []
        if (function := self.functions.get(call.func.id)) is None:
            return []
        parameters = [*function.args.posonlyargs, *function.args.args]
        if isinstance(parent, ast.keyword):
            return [p for p in (*parameters, *function.args.kwonlyargs) if p.arg == parent.arg]
        return [p for p, argument in zip(parameters, call.args) if argument is node]

    def reads_of(self, target: ast.AST) -> Iterator[ast.AST]:
        if isinstance(target, (ast.Tuple, ast.List)):
            for part in target.elts:
                yield from self.reads_of(part)
            return
        while isinstance(target, (ast.Subscript, ast.Starred)):
            target = target.value
        pending = list(_children(self.scope_of(target)))
        wanted = target.arg if isinstance(target, ast.arg) else _dotted(target)
        for node in pending if wanted else ():
            if not isinstance(node, _SCOPES):
                pending += _children(node)
            if isinstance(getattr(node, "ctx", None), ast.Load) and _dotted(node) == wanted:
                yield node

    def is_size(self, node: ast.AST) -> bool:
        parent = self.parents[node]
        if isinstance(parent, ast.Slice):
            return True
        if isinstance(parent, ast.keyword):
            return parent.arg in ("size", "num_classes", "output_size", "k", "length")
        if isinstance(parent, (ast.Tuple, ast.List, ast.Starred)):
            return self.is_size(parent)
        if not isinstance(parent, ast.Call) or node not in parent.args:
            return False
        name, is_first = name_of(parent.func).replace("new_", ""), node is parent.args[0]
        if name in _MAKES:
            return is_first or name != "full"
        is_function = name_of(getattr(parent.func, "value", parent)) in _MODULES
        return name in _RESHAPES and not (is_function and is_first)


def _children(node: ast.AST) -> Iterator[ast.AST]:
    return (child for child in ast.iter_child_nodes(node) if child._fields)


def _is_read(call: ast.Call) -> bool:
    """`float()` reads, where `.float()` converts."""
    name = name_of(call.func)
    if isinstance(call.func, ast.Name):
        return name in ("float", "int", "bool")
    arguments = map(ast.dump, (*call.args, *call.keywords))
    return name in _READING_METHODS or (name == "to" and any("cpu" in a for a in arguments))


def _is_test(node: ast.AST, parent: ast.AST) -> bool:
    if isinstance(parent, ast.comprehension):
        return node in parent.ifs
    return isinstance(parent, _TESTS) and node is parent.test


def targets_of(node: ast.AST, parent: ast.AST) -> list[ast.expr]:
    if isinstance(parent, ast.Assign) and node is parent.value:
        return parent.targets
    if isinstance(parent, (ast.AugAssign, ast.AnnAssign, ast.NamedExpr)) and node is parent.value:
        return [parent.target]
    if isinstance(parent, (ast.For, ast.comprehension)) and node is parent.iter:
        return [parent.target]
    return []


def name_of(node: ast.AST) -> str:
    return str(getattr(node, "attr", None) or getattr(node, "id", ""))


def _dotted(node: ast.AST) -> str:
    """`a.b.c`, or empty for any other kind of expression."""
    if isinstance(node, ast.Attribute):
        owner = _dotted(node.value)
        return owner and f"{owner}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else ""
