"""A notebook's code cells as one script, and notes on how it was put together."""

import hashlib
import json
import re
import shlex
from collections.abc import Iterator
from pathlib import Path, PurePath
from typing import NamedTuple

from torchleak.support.errors import UsageError
from torchleak.support.files import write_atomically
from torchleak.support.paths import cache_dir
from torchleak.targets.pasted import install_notes, parses, repair, with_magics_joined

_CELL_MAGICS_AROUND_PYTHON = ("time", "timeit", "capture", "prun", "memit", "python", "python3")
_WRITES = re.compile(r"\s*%%(?:write)?file +(?P<append>(?:-a|--append) +)?(?P<path>\S.*)")
_LAUNCHER = re.compile(r"\b(python[\d.]*|executable|(torch|mpi|s)?run|accelerate|deepspeed)\}?\s")
_PLAIN_RUN = re.compile(
    r"(?:%run(?: +-[it])*|! *(?P<settings>(?:\w+=[\w,.:/-]* +)*)"
    r"(?:python[\d.]*|\{sys\.executable\})(?: +-[uB])*) +(?:-m +)?(?P<script>[\w./-]+)"
    r"(?P<arguments>(?: +(?:[^\s'\"\\#${}|;&<>*`]|'[^'${]*'|\"[^\"${`\\]*\")+)*)(?: +#.*)? *"
)


class CellLine(NamedTuple):
    text: str
    cell: int
    number: int
    """Within its cell, from 1."""


def from_notebook(cells: list[str], path: Path) -> tuple[list[CellLine], list[str]]:
    notebook = _Notebook(path, cells)
    lines = [line for number, cell in enumerate(cells, 1) for line in notebook.read(number, cell)]
    notebook.refuse_missing_data("\n".join(line.text for line in lines))
    if notebook.scripts_run:
        lines.sort(key=lambda line: not line.text.startswith("from __future__ import "))
    starts = {line.cell: n for n, line in enumerate(lines, 1) if line.number == 1}
    places = ", ".join(f"{cell}:{start}" for cell, start in starts.items())
    notes = [f"Lines are counted through the code cells (cell:first line): {places}."]
    if notebook.left_out:
        notes.append(f"Left out as not Python: code cell {', '.join(notebook.left_out)}.")
    notes += [
        f"{script} ran in the notebook's own process; its code follows the line that runs it."
        for script in dict.fromkeys(notebook.scripts_run)
    ]
    return lines, notes + install_notes("\n".join(cells))


class _Notebook:
    """Goes through the cells in order. `%%writefile` never writes into the user's folder."""

    def __init__(self, path: Path, cells: list[str]) -> None:
        self._path = path
        self._imports = "\n".join(re.findall(r"(?m)^.*import.*", "\n".join(cells)))
        self._written: dict[PurePath, list[CellLine]] = {}
        self.left_out: list[str] = []
        self.scripts_run: list[PurePath] = []

    def read(self, number: int, cell: str) -> Iterator[CellLine]:
        def numbered(text: str) -> list[CellLine]:
            return [CellLine(line, number, n) for n, line in enumerate(text.split("\n"), 1)]

        magic = re.match(r"\s*%%(\w+)", cell)
        is_python = not magic or magic[1] in _CELL_MAGICS_AROUND_PYTHON
        blanks = "\n" * cell.count("\n")
        if writes := _WRITES.match(cell):
            body = numbered(cell)[writes[0].count("\n") + 1 :]
            yield from numbered(self._write(writes, body, number) + blanks)
            return
        if magic and not is_python:
            self.left_out.append(f"{number} (%%{magic[1]})")
        typed = with_magics_joined(cell).split("\n")
        may_run = self._written and not parses(cell)
        for line, as_typed in zip(
            numbered(repair(cell) if is_python else blanks), typed, strict=True
        ):
            is_command = not is_python or as_typed.lstrip().startswith(("!", "%run"))
            yield from (may_run and is_command and self._run(line, as_typed)) or [line]

    def refuse_missing_data(self, code: str) -> None:
        for file in self._written:
            is_there = Path(file).exists() or (self._path.parent / file).exists()
            is_opened = re.search(rf"['\"/]{re.escape(file.name)}['\"]", code)
            if file.suffix != ".py" and is_opened and not is_there:
                raise UsageError(
                    f"{self._path.name} needs {file}, which a %%writefile cell would write into "
                    "your folder; run that cell in Jupyter, or save it as that file, and try again"
                )

    def _write(self, magic: re.Match[str], body: list[CellLine], cell: int) -> str:
        """The statement that stands for the cell: it lets later cells import the module."""
        file = PurePath(magic["path"].strip(" '\""))
        if file.is_absolute() or ".." in file.parts:  # such as Colab's /content
            file = PurePath(file.name)
        self._written[file] = (self._written.get(file, []) if magic["append"] else []) + body
        if file.suffix != ".py":
            self.left_out.append(f"{cell} (%%writefile)")
            return ""
        if not set(file.with_suffix("").parts) & set(re.findall(r"\w+", self._imports)):
            return ""
        return f"__import__('sys').path.insert(0, {str(self._keep_modules())!r})"

    def _keep_modules(self) -> Path:
        """As real files, which spawned workers and TorchScript need."""
        texts = {
            file: "".join(f"{line.text}\n" for line in lines)
            for file, lines in self._written.items()
            if file.suffix == ".py"
        }
        folder = cache_dir() / "notebooks" / hashlib.sha256(ascii(texts).encode()).hexdigest()[:16]
        for file, text in texts.items():
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            write_atomically(folder / file, text.encode())
        return folder

    def _run(self, line: CellLine, command: str) -> list[CellLine]:
        """Puts a written script in place of the `command` that runs it, so its loops are seen."""
        plain = _PLAIN_RUN.fullmatch(command)
        scripts = {file.stem: file for file in self._written if file.suffix == ".py"}
        if (
            plain
            and (stem := re.split(r"[./]", plain["script"].removesuffix(".py"))[-1]) in scripts
        ):
            self.scripts_run.append(scripts[stem])
            settings = dict(setting.split("=") for setting in (plain["settings"] or "").split())
            start = (
                f"import os, sys; os.environ.update({settings!r}); "
                f"sys.argv[1:] = {shlex.split(plain['arguments'])!r} "
                "+ globals().setdefault('__arguments__', sys.argv[1:])"
            )
            return [line._replace(text=start), *self._written[scripts[stem]]]
        for file in scripts.values():
            if _LAUNCHER.search(command) and re.search(rf"\b{re.escape(file.name)}\b", command):
                raise UsageError(
                    f"{self._path.name}, code cell {line.cell}: cannot follow "
                    f"`{command.strip()[:80]}`; write it unindented as `!python {file}` "
                    f"with plain arguments, or save {file} and pass that file"
                )
        return []


def code_cells(text: str, name: str) -> list[str]:
    try:
        notebook = json.loads(text)
        cells = notebook["cells"] if "cells" in notebook else notebook["worksheets"][0]["cells"]
        return [
            re.sub(
                r"\r\n?", "\n", "".join(cell.get("source") or cell.get("input", ""))
            ).removesuffix("\n")
            for cell in cells
            if cell["cell_type"] == "code"
        ]
    except json.JSONDecodeError as error:
        problem = f"line {error.lineno}: {error.msg}"
    except (LookupError, TypeError, AttributeError):
        problem = "it has no list of cells"
    raise UsageError(f"{name} is not a notebook ({problem}); save it again from Jupyter")
