"""`%%torchleak`: runs a cell once, as it would run anyway, and judges its loop."""

import ast
import importlib
import os
from typing import Any

from torchleak.api.cell_run import CellRun
from torchleak.probe.origin import register_source
from torchleak.probe.program.imports import no_waiting_afterwards
from torchleak.support.masking import Mask
from torchleak.support.text import printable
from torchleak.verdict.thresholds import MIN_STEPS

_NO_STEP = (
    f"inconclusive: the cell has no loop of {MIN_STEPS} steps or more. Put the work in one, or "
    "use %torchleak to see what is alive."
)
_NO_HOLDER = "  %torchleak shows who holds it."


def check_cell(shell: Any, cell: str) -> object:
    """The value of its last expression, which IPython shows."""
    importlib.import_module("torch")
    # Lines keep their numbers: the magic was the first, and IPython drops blank ones after it.
    blank = cell[: len(cell) - len(cell.lstrip())].count("\n")
    source = "\n" * (1 + blank) + shell.transform_cell(cell)
    file = shell.compile.cache(source, shell.execution_count)
    register_source(file, source)
    tree = shell.transform_ast(shell.compile.ast_parse(source, file))
    last = tree.body.pop() if tree.body and isinstance(tree.body[-1], ast.Expr) else None
    codes = [shell.compile(tree, file, "exec")]
    codes += [shell.compile(ast.Expression(last.value), file, "eval")] if last else []
    values: list[object] = []

    def work() -> None:
        for code in codes:
            values.append(eval(code, shell.user_global_ns, shell.user_ns))

    with no_waiting_afterwards(), CellRun(work, file, source) as run:
        try:
            run.run()
        finally:
            report, mask = run.report(), Mask(source=source)
            text = str(report or _NO_STEP).replace(f"{file}:", "line ")
            lines = text.replace(os.path.basename(file), "the cell").splitlines()
            lines += [_NO_HOLDER] * bool(report and report.verdict == "leak" and not report.holders)
            print(*(printable(mask.secrets(text)) for text in lines), sep="\n")
    value = values.pop()
    return None if cell.rstrip().endswith(";") else value
