"""`%torchleak` and `%%torchleak`. They work on the shell that they get, and import no IPython."""

import sys
from typing import Any


def register(shell: Any) -> None:
    from torchleak.ipython.alive import Notebook
    from torchleak.ipython.cell import check_cell

    notebook = Notebook(shell)

    def torchleak(line: str, cell: str | None = None) -> object:
        """%torchleak shows what is alive, who holds it and what frees it.

        %%torchleak runs the cell once, and says whether its loop leaks.
        """
        if line.partition("#")[0].strip():
            print(
                "torchleak takes no options here. Put %torchleak on a line of its own, or "
                "%%torchleak above a loop; the cell was not run.",
                file=sys.stderr,
            )
            return None
        if cell is not None:
            return check_cell(shell, cell)
        print(notebook.describe())
        return None

    shell.register_magic_function(torchleak, "line_cell")
