"""What a file needs besides torch: packages and environment variables."""

import ast
import os
import re
from collections.abc import Iterator

import msgspec

from torchleak.support.errors import UsageError
from torchleak.targets.scenario import is_main_block

# As PEP 723 has it: a block ends at the last `# ///` in its comments, and an unclosed one is none.
_METADATA = re.compile(r"(?m)^# /// ([a-zA-Z0-9-]+)\n((?:#(?: .*)?\n)*)# ///$")
# These are read only when a process starts. A script's own setting of one has no effect, so
# setting it beforehand would change the program.
_START_UP_VARIABLES = ("PYTHON", "LD_", "DYLD_", "GLIBC_", "MALLOC_")


class _Metadata(msgspec.Struct):
    dependencies: list[str] = []


def inline_requirements(source: str, name: str) -> list[str]:
    """The dependencies in a PEP 723 block."""
    blocks = [block for block in _METADATA.finditer(source) if block[1] == "script"]
    if not blocks:
        return []
    block = blocks[-1]
    place = f"{name}, line {source.count(chr(10), 0, block.start()) + 1}"
    if len(blocks) > 1:
        raise UsageError(f"{place}: a second `# /// script` block is not allowed; merge them")
    try:
        return msgspec.toml.decode(re.sub(r"(?m)^# ?", "", block[2]), type=_Metadata).dependencies
    except msgspec.ValidationError:
        raise UsageError(f'{place}: write dependencies as a list, such as ["tqdm"]') from None
    except msgspec.DecodeError as error:
        raise UsageError(f"{place}: the `# /// script` block is not TOML: {error}") from None


def environment(tree: ast.Module) -> dict[str, str]:
    """Literal settings that the file always makes, at its top level."""
    found: dict[str, str] = {}
    for outer in tree.body:
        for statement in outer.body if is_main_block(outer) else [outer]:
            for key, value, overrides in _settings(statement):
                name, text = _text(key), _text(value)
                if not name or text is None or "=" in name or name.startswith(_START_UP_VARIABLES):
                    continue
                if overrides or (name not in os.environ and name not in found):
                    found[name] = text
    return found


def _settings(statement: ast.stmt) -> Iterator[tuple[ast.expr | None, ast.expr, bool]]:
    match statement:
        case ast.Assign(targets=targets, value=value):
            for target in targets:
                if isinstance(target, ast.Subscript) and _is_environ(target.value):
                    yield target.slice, value, True
        case ast.Expr(ast.Call(ast.Attribute(owner, "setdefault"), [key, value])):
            if _is_environ(owner):
                yield key, value, False
        case ast.Expr(ast.Call(ast.Attribute(owner, "update"), [ast.Dict(keys, values)])):
            if _is_environ(owner):
                yield from ((k, v, True) for k, v in zip(keys, values, strict=True))


def _is_environ(node: ast.expr) -> bool:
    return ast.unparse(node) in ("os.environ", "environ")


def _text(node: ast.expr | None) -> str | None:
    if isinstance(node, ast.Constant) and isinstance(node.value, str) and "\0" not in node.value:
        return node.value
    return None
