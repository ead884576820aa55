"""What a process of a trial run lets the keeper know about itself."""

from __future__ import annotations

import contextlib
import importlib
import os
import sys
from importlib.machinery import FileFinder
from types import SimpleNamespace
from typing import Any

from torchleak.probe.program.imports import after_import
from torchleak.protocol.jobs import IMPORTERS_MARK, KERNEL_QUESTION, UNSEEN_FILE, Guard


def join_trial(guard: Guard | None, folder: str, *, is_fork: bool = False) -> None:
    """`is_fork`: of the server, whose own imports the keeper has not seen."""
    if guard is None or not guard.undoes:
        return
    try:
        os.rmdir(os.path.join(folder, KERNEL_QUESTION))
    except FileNotFoundError:
        with contextlib.suppress(OSError):
            os.close(os.open(os.path.join(folder, UNSEEN_FILE), os.O_CREAT, 0o600))
        return
    if guard.notes_reads:
        _mark_listings_for_modules()
        for name in ("importlib.metadata", "importlib_metadata"):
            after_import(name, _mark_listings_for_metadata)
        if is_fork:
            _look_at_imports_again()


def _mark_listings_for_modules() -> None:
    """Or a new report.md beside the script would count as a change in what the program read."""
    fill_cache = FileFinder._fill_cache  # type: ignore[attr-defined]

    def _fill_cache(finder: Any) -> None:
        if all(suffix.endswith((".py", ".pyc", ".so")) for suffix, _ in finder._loaders):
            marked = SimpleNamespace(path=(finder.path or os.getcwd()) + IMPORTERS_MARK)
            fill_cache(marked)
            vars(finder).update(vars(marked), path=finder.path)
        else:
            fill_cache(finder)

    FileFinder._fill_cache = _fill_cache  # type: ignore[attr-defined]


def _mark_listings_for_metadata(module: Any) -> None:
    """Importing torch searches every folder of `sys.path` for plug-ins."""
    if list_children := getattr(getattr(module, "FastPath", None), "children", None):

        def children(folder: Any) -> Any:
            with contextlib.suppress(OSError, TypeError):
                if folder.root:
                    return os.listdir(folder.root + IMPORTERS_MARK)
            return list_children(folder)

        module.FastPath.children = children


def _look_at_imports_again() -> None:
    importlib.invalidate_caches()
    for folder in sys.path:
        with contextlib.suppress(OSError):
            os.listdir(folder + IMPORTERS_MARK)
    for module in list(sys.modules.values()):
        with contextlib.suppress(Exception):
            os.access(object.__getattribute__(module, "__dict__")["__file__"], os.F_OK)
