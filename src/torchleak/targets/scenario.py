"""Reads a scenario's declarations without running it."""

import ast
import hashlib
import pickle
from pathlib import Path
from typing import Any, TypeGuard

from torchleak.support.errors import UsageError
from torchleak.targets.target import Target, Variant

_DESCRIPTIVE = ("VARIANTS", "DEVICES", "UPSTREAM", "TIMED", "ALSO_REPORT_SIZE_ON", "TIMING_SIZE")
_DECLARED = (*_DESCRIPTIVE, "SIZES", "REPORT_SIZE_ON", "PRELOAD")


def is_scenario(tree: ast.Module) -> bool:
    """A top-level `step` that torchleak can call. A script's own `step(model, batch)` is not."""
    functions = {node.name: node for node in tree.body if isinstance(node, ast.FunctionDef)}
    if "step" not in functions:
        return False
    step = functions["step"].args
    required = len(step.posonlyargs) + len(step.args) - len(step.defaults)
    return required <= ("setup" in functions)


def read_scenario(path: Path, source: str, tree: ast.Module, *, catalogued: bool) -> Target:
    declared = _declarations(path, tree)
    upstream = declared.get("UPSTREAM") or {}
    timing_size = declared.get("TIMING_SIZE")
    try:
        return Target(
            name=path.stem,
            path=path,
            kind="scenario",
            source=source,
            version=workload_version(tree),
            catalogued=catalogued,
            doc=ast.get_docstring(tree) or "",
            variants=_variants(declared.get("VARIANTS", ())),
            sizes=_as_mapping(declared.get("SIZES", ())),
            devices=_devices(declared.get("DEVICES", ())),
            upstream={"url": upstream} if isinstance(upstream, str) else dict(upstream),
            report_size_on=_names(declared.get("REPORT_SIZE_ON", ()))
            + _names(declared.get("ALSO_REPORT_SIZE_ON", ())),
            timed=bool(declared.get("TIMED")),
            timing_size=_digest(ascii(timing_size))[:6] if timing_size else "",
            preload=_names(declared.get("PRELOAD", ())),
        )
    except (TypeError, ValueError) as error:
        raise UsageError(
            f"{path.name}: VARIANTS, SIZES and DEVICES must be dicts or lists of names, and "
            f"UPSTREAM a dict or a link ({error}); see docs/scenarios.md"
        ) from None


def workload_version(tree: ast.Module) -> str:
    """A hash of what a scenario runs: no comments, docstrings, annotations or `__main__` block."""
    body = [node for node in tree.body if not is_main_block(node)]
    unused = set(_DESCRIPTIVE) - _names_read(body)
    body = [node for node in body if _assigned_name(node) not in unused]
    copy = pickle.loads(pickle.dumps(ast.Module(body, [])))  # several times as fast as deepcopy
    stripped = _StripDescriptions().visit(copy)
    return _digest(_canonical(stripped))


def without_declarations(source: str) -> dict[int, str]:
    """A scenario's lines by number, less those that only torchleak reads."""
    body, lines = ast.parse(source).body, dict(enumerate(source.split("\n"), 1))
    unused = set(_DECLARED) - _names_read(body)
    for node in body:
        if _assigned_name(node) in unused:
            for number in range(node.lineno, (node.end_lineno or node.lineno) + 1):
                del lines[number]
            above = node.lineno - 1
            while lines.get(above, "").startswith("#"):
                del lines[above]
                above -= 1
    return lines


def _names_read(body: list[ast.stmt]) -> set[str]:
    names = (each for node in body for each in ast.walk(node) if isinstance(each, ast.Name))
    return {name.id for name in names if isinstance(name.ctx, ast.Load)}


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:12]


class _StripDescriptions(ast.NodeTransformer):
    """Drops what only describes, and numbers each function's locals so that renaming is free."""

    def visit_Expr(self, node: ast.Expr) -> ast.AST | None:
        return None if isinstance(node.value, ast.Constant) else self.generic_visit(node)

    def visit_ImportFrom(self, node: ast.ImportFrom) -> ast.AST | None:
        return None if node.module in ("typing", "__future__") else node

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.AST | None:
        return self.generic_visit(ast.Assign([node.target], node.value)) if node.value else None

    def visit_arg(self, node: ast.arg) -> ast.AST:
        return ast.arg(node.arg)

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        node.returns = None
        self.generic_visit(node)
        names = [inner for inner in ast.walk(node) if isinstance(inner, ast.Name)]
        bound_otherwise = {inner.arg for inner in ast.walk(node) if isinstance(inner, ast.arg)}
        for inner in ast.walk(node):
            if isinstance(inner, ast.Global | ast.Nonlocal):
                bound_otherwise.update(inner.names)
        stored = (name.id for name in names if isinstance(name.ctx, ast.Store))
        local = [name for name in dict.fromkeys(stored) if name not in bound_otherwise]
        for name in names:
            if name.id in local:
                name.id = f"{node.name}#{local.index(name.id)}"
        return node


def _canonical(node: object) -> str:
    """Like `ast.dump`, but the same under every Python: empty fields, which vary, are left out."""
    if isinstance(node, list):
        return "[" + ",".join(map(_canonical, node)) + "]"
    if isinstance(node, ast.Constant):
        return ascii(node.value)
    if isinstance(node, ast.AST):
        fields = (f"{k}={_canonical(v)}" for k, v in ast.iter_fields(node) if v not in (None, []))
        return f"{type(node).__name__}({','.join(fields)})"
    return ascii(node)


def _declarations(path: Path, tree: ast.Module) -> dict[str, Any]:
    declared = {}
    for node in tree.body:
        name = _assigned_name(node)
        if name in _DECLARED and isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
            try:
                declared[name] = ast.literal_eval(node.value)
            except (ValueError, TypeError):
                if name != "SIZES":  # only the workload needs its values, such as `4 * 1024`
                    raise UsageError(
                        f"{path.name}, line {node.lineno}: {name} is read without running the "
                        "file, so write it as a plain literal"
                    ) from None
    return declared


def _assigned_name(node: ast.stmt) -> str | None:
    target: ast.expr | None = node.target if isinstance(node, ast.AnnAssign) else None
    if isinstance(node, ast.Assign):
        target = node.targets[0]
    return target.id if isinstance(target, ast.Name) else None


def is_main_block(node: ast.stmt) -> TypeGuard[ast.If]:
    return isinstance(node, ast.If) and ast.unparse(node.test) == "__name__ == '__main__'"


def _names(declared: Any) -> tuple[str, ...]:
    return (declared,) if isinstance(declared, str) else tuple(map(str, declared))


def _as_mapping(declared: Any) -> dict[str, Any]:
    if isinstance(declared, dict):
        return {str(name): value for name, value in declared.items()}
    return dict.fromkeys(_names(declared))


def _variants(declared: Any) -> dict[str, Variant]:
    return {name: _variant(entry) for name, entry in _as_mapping(declared).items()}


def _variant(entry: Any) -> Variant:
    fields = (
        entry if isinstance(entry, dict) else {"about": entry if isinstance(entry, str) else ""}
    )
    figure: Any = fields.get("figure")
    return Variant(
        role=str(fields.get("role", "case")),
        about=str(fields.get("about", "")),
        injected=bool(fields.get("injected")),
        figure=figure if figure in ("peak", "time") else "leak",
        belongs_to=_names(fields.get("for", ())),
        warning=str(fields.get("warning", "")),
        workaround=str(fields.get("workaround", "")),
    )


def _devices(declared: Any) -> dict[str, str]:
    roles = _as_mapping(declared).items()
    return {name: "control" if role == "control" else "home" for name, role in roles}
