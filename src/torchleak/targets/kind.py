"""Tells a scenario from a script that happens to define `step`."""

import ast
from collections.abc import Iterable, Iterator, Mapping
from typing import TypeGuard

from torchleak.targets.scenario import is_main_block, is_scenario

_DECLARATIONS = {"VARIANTS", "SIZES", "DEVICES", "UPSTREAM"}
_OFFERED_TO_SETUP = {"device", "variant", "size"}
_Loop = ast.For | ast.AsyncFor | ast.While
_Functions = Mapping[str, ast.FunctionDef]


def runs_as_scenario(tree: ast.Module) -> bool:
    """Whether calling `step` again and again leaves out nothing that the file itself would do."""
    if not is_scenario(tree):
        return False
    functions = {node.name: node for node in tree.body if isinstance(node, ast.FunctionDef)}
    step, setup = functions["step"], functions.get("setup")
    if setup and not _required(setup) <= _OFFERED_TO_SETUP:
        return False
    on_import = [node for node in tree.body if not is_main_block(node)]
    if _loops_around_step(_reached(on_import, functions), functions):
        return False
    if _DECLARATIONS & _bound(on_import):
        return True

    main = [node for node in tree.body if is_main_block(node)]
    called = _reached([*step.body, *(setup.body if setup else [])], functions)
    local = _bound(called) | {n.arg for n in ast.walk(tree) if isinstance(n, ast.arg)}
    if (_loaded(called) - local) & (_bound(main) - _bound(on_import)):
        return False
    reached = _reached(main, functions)
    loops = _loops_around_step(reached, functions)
    if any(_uses_result(loop, keeps_only=setup is not None) for loop in loops):
        return False
    loops_elsewhere = not loops and any(isinstance(node, _Loop) for node in reached)
    passes_arguments = any(_is_step_call(node) and node.args for node in reached)
    return setup is not None or not (loops_elsewhere or passes_arguments)


def _required(function: ast.FunctionDef) -> set[str]:
    positional = [*function.args.posonlyargs, *function.args.args]
    return {arg.arg for arg in positional[: len(positional) - len(function.args.defaults)]}


def _executed(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """Without the bodies of the functions that they define."""
    pending = list(nodes)
    while pending:
        yield (node := pending.pop())
        if not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            pending += ast.iter_child_nodes(node)


def _reached(nodes: Iterable[ast.AST], functions: _Functions) -> list[ast.AST]:
    """These nodes, and those of every top-level function that they lead to."""
    found, unseen = list(_executed(nodes)), dict(functions)
    for node in found:
        if isinstance(node, ast.Name) and node.id in unseen:
            found += _executed(unseen.pop(node.id).body)
    return found


def _bound(nodes: Iterable[ast.AST]) -> set[str]:
    names = set()
    for node in _executed(nodes):
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.add(node.id)
        elif isinstance(node, ast.alias):
            names.add(node.asname or node.name.partition(".")[0])
    return names


def _loaded(nodes: Iterable[ast.AST]) -> set[str]:
    return {n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Load)}


def _loops_around_step(nodes: list[ast.AST], functions: _Functions) -> list[_Loop]:
    loops = (node for node in nodes if isinstance(node, _Loop))
    return [loop for loop in loops if "step" in _loaded(_reached(loop.body, functions))]


def _is_step_call(node: ast.AST) -> TypeGuard[ast.Call]:
    return isinstance(node, ast.Call) and getattr(node.func, "id", "") == "step"


def _uses_result(loop: _Loop, *, keeps_only: bool) -> bool:
    """Whether the loop does work that `step` alone would not, such as `kept.append(step())`."""
    results = {"step"}
    for statement in _executed(loop.body):
        if isinstance(statement, ast.Assign) and _is_step_call(statement.value):
            results |= _bound([statement])
    for statement in _executed(loop.body):
        match statement:
            case ast.Expr(ast.Call(ast.Name("step" | "print"))):
                continue
            case ast.Assign([ast.Name() | ast.Tuple()], ast.Call(ast.Name("step"))):
                continue
            case ast.Expr(ast.Call(ast.Attribute(attr=method))) if (
                keeps_only and method != "append"
            ):
                continue
            case ast.Expr() | ast.Assign() | ast.AugAssign():
                if results & _loaded(_executed([statement])):
                    return True
    return False
