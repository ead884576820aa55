"""Runs a script in a fork of the server, which has imported torch, as Python itself would."""

from __future__ import annotations

import atexit
import builtins
import os
import runpy
import sys
from types import ModuleType
from typing import NoReturn, Sequence

from torchleak.probe.program.trial_attachment import attach


def run_script(arguments: Sequence[str], folder: str) -> NoReturn:
    sys.argv = list(arguments)
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main)["__builtins__"] = builtins
    atexit._clear()  # the server's own, which would remove what its later forks need
    status = 1
    try:
        attach(folder)
        sys.path.insert(0, arguments[0])
        runpy._run_module_as_main("__main__", alter_argv=False)  # type: ignore[attr-defined]
        status = 0
    except SystemExit as leaving:  # from a process that the script forked
        status = leaving.code if isinstance(leaving.code, int) else int(leaving.code is not None)
    except BaseException:
        sys.excepthook(*sys.exc_info())
    atexit._run_exitfuncs()
    os._exit(status)
