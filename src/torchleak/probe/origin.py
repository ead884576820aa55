"""Whose a file is: the user's, a library's or the probe's."""

from __future__ import annotations

import linecache
import os
import re
import sys
import sysconfig
from functools import lru_cache
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any, Iterable, Literal

from torchleak.protocol.findings import Frame

Origin = Literal["user", "library", "probe"]

_PACKAGE = os.path.dirname(os.path.dirname(os.path.realpath(__file__)))
_INSTALLED = {"site-packages", "dist-packages"}
# As in <ipython-input-1-9f2c>, and unlike <eval_with_key>.0 or <attrs generated init ...>.
_PROMPT = re.compile(r"<?([\w-]*[_-])?(input|cell|command)(?![a-z])", re.IGNORECASE)
_library_folders = [os.path.realpath(sysconfig.get_path(name)) for name in ("stdlib", "scripts")]
_targets: set[str] = set()
_cells: set[str] = set()


def register_source(path: str, source: str) -> None:
    """The target is the user's wherever it lies, and its text stands even for a notebook."""
    _targets.add(path)
    linecache.cache[path] = (len(source), None, source.splitlines(keepends=True), path)


def register_libraries(*folders: str) -> None:
    _library_folders.extend(map(os.path.realpath, folders))


def origin_of(file: str) -> Origin:
    """Whatever is not installed is the user's."""
    return "user" if file in _targets else _classify(file)


def origin_of_globals(variables: dict[str, Any], running: Iterable[FrameType] = ()) -> Origin:
    """A notebook's globals come from no file."""
    if type(file := variables.get("__file__")) is str:
        return origin_of(file)
    files = (frame.f_code.co_filename for frame in running if frame.f_globals is variables)
    is_main = variables.get("__name__") == "__main__"
    return "user" if is_main or "user" in map(origin_of, files) else "library"


def frame_at(function: str, file: str, line: int) -> Frame:
    """A cell's text is known only in this process, so its frames carry their line."""
    if origin_of(file) != "user":
        return Frame(function, file, line, "library")
    source = linecache.getline(file, line) if file in _cells else None
    return Frame(function, file, line, "user", source and source.strip())


def local_modules() -> tuple[str, ...]:
    modules = (m for m in list(sys.modules.values()) if issubclass(type(m), ModuleType))
    files = (object.__getattribute__(module, "__dict__").get("__file__") for module in modules)
    return tuple(os.path.abspath(f) for f in files if type(f) is str and origin_of(f) == "user")


@lru_cache(maxsize=None)
def _classify(file: str) -> Origin:
    path = os.path.abspath(file)
    if _INSTALLED & set(path.split(os.sep)) and os.sep + "torchleak" + os.sep not in path:
        return "library"
    if not os.path.isfile(path):
        if not _is_cell(file):  # generated code, or a frozen module
            return "library"
        _cells.add(file)
        return "user"
    path = os.path.realpath(path)
    if _is_under(path, _PACKAGE):
        return "probe"
    # A script at the root of a PyTorch checkout does not make torch the user's.
    torch = map(os.path.realpath, getattr(sys.modules.get("torch"), "__path__", []))
    generated = os.sep + "torchinductor_" in path
    installed = _INSTALLED & set(path.split(os.sep)) or generated
    if installed or any(_is_under(path, folder) for folder in (*_library_folders, *torch)):
        return "library"
    return "user"


def _is_cell(file: str) -> bool:
    """A shell registers its text, under a prompt's name or the path of a file that it may write."""
    entry: Any = linecache.cache.get(file, ())
    if len(entry) < 4 or entry[1] is not None:  # a time shows that it was read from disk
        return False
    if not os.path.isabs(file):
        return bool(_PROMPT.match(file))
    is_in_archive = any(map(os.path.isfile, Path(file).parents))
    return not is_in_archive and os.sep + "torchinductor_" not in file


def _is_under(path: str, folder: str) -> bool:
    return path.startswith(folder.rstrip(os.sep) + os.sep)
