"""Reads a script, a page or a notebook into Python that keeps the user's line numbers."""

import ast
import re
import warnings
from dataclasses import dataclass
from pathlib import Path

from torchleak.support.errors import UsageError
from torchleak.support.units import MIB
from torchleak.targets.documents import from_markdown, has_fences
from torchleak.targets.notebook import CellLine, code_cells, from_notebook
from torchleak.targets.pasted import install_notes, parse, parses, repair

_MARKDOWN = (".md", ".markdown", ".qmd")
_MOST_CODE = MIB
_MOST_FILE = 64 * MIB  # a notebook also holds its pictures


@dataclass(frozen=True)
class Source:
    text: str
    tree: ast.Module
    notes: list[str]


def read_source(path: Path) -> Source:
    text = _read_text(path)
    lines: list[CellLine] = []
    if path.suffix.lower() == ".ipynb" or re.match(r'\s*\{\s*"(cells|metadata|nbformat)"', text):
        cells = code_cells(text, path.name)
        _refuse_above(_MOST_CODE, sum(map(len, cells)), f"the code in {path.name}")
        lines, notes = from_notebook(cells, path)
        text = "\n".join(line.text for line in lines) + "\n"
    else:
        _refuse_above(_MOST_CODE, len(text), path.name)
        text, notes = _from_text(text, path)
    tree = _checked(text, path.name, lines)
    if all(isinstance(n, ast.Expr) and isinstance(n.value, ast.Constant) for n in tree.body):
        raise UsageError(f"{path.name} holds no code; pass the script that shows the growth")
    return Source(text, tree, notes)


def _read_text(path: Path) -> str:
    import chardet  # slow to import, and the catalogue does without

    try:
        _refuse_above(_MOST_FILE, path.stat().st_size, path.name)
        # UTF-7 and HZ are written in ASCII, so a plain script could pass for either.
        found = chardet.detect(
            path.read_bytes(), max_bytes=_MOST_FILE, exclude_encodings=["utf-7", "hz"]
        )
        text = path.read_text(found["encoding"], errors="replace")
    except OSError as error:
        raise UsageError(f"cannot read {path.name}: {error.strerror}") from None
    if "\0" in text:
        raise UsageError(f"{path.name} is not text; pass a Python script, Markdown or a notebook")
    return text


def _refuse_above(limit: int, size: int, what: str) -> None:
    if size > limit:
        raise UsageError(
            f"{what} is over the limit of {limit // MIB} MiB; "
            "move its data or most of its code to files that it loads"
        )


def _from_text(text: str, path: Path) -> tuple[str, list[str]]:
    repaired = repair(text)
    if not parses(text) and has_fences(text):
        # A script may have fences of its own, in a string.
        is_page = path.suffix != ".py" or not _fences_are_quoted(text)
    else:
        is_page = path.suffix.lower() in _MARKDOWN and not parses(repaired)
    code, notes = from_markdown(text, path.name) if is_page else (repaired, [])
    return code, notes + install_notes(text)


def _fences_are_quoted(text: str) -> bool:
    return not has_fences(re.sub(r"(?s)(\"\"\"|''').*?\1", "", text))


def _checked(text: str, name: str, notebook: list[CellLine]) -> ast.Module:
    try:
        tree = parse(text)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            compile(tree, name, "exec", dont_inherit=True)  # finds `return` outside a function
    except SyntaxError as error:
        line = error.lineno or 1
        place = f"line {line}"
        for origin in notebook[line - 1 : line]:
            place += f" (code cell {origin.cell}, its line {origin.number})"
        shown = "".join(text.split("\n")[line - 1 : line]).strip()[:80]
        raise UsageError(f"{name}, {place}: {error.msg}: {shown}") from None
    return tree
