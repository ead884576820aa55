"""asv's benchmark.py for a release's interpreter, which has neither asv_runner nor torchleak.

Runs on Python 3.8. Its first argument is JSON: asv's script, the packages that asv lends, and the
module that is not for this interpreter. The other arguments are the script's.
"""

from __future__ import annotations

import importlib
import json
import os
import pkgutil
import runpy
import sys
import traceback
from collections.abc import Iterator
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any


class LentPackageFinder:
    """Finds the named packages alone: the rest of their folder is built for another Python."""

    def __init__(self, folders: dict[str, str]) -> None:
        self._folders = folders

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return PathFinder.find_spec(name, [self._folders[name]]) if name in self._folders else None


def discover_file_by_file(left_out: str) -> list[str]:
    """So that one broken file hides no other. The list that is returned collects their names."""
    from asv_runner import discovery

    in_module, broken = discovery.disc_benchmarks, []

    def walk(name: str) -> Iterator[Any]:
        try:
            found = list(in_module(name))
        except (Exception, SystemExit) as error:
            broken.append(name)
            frames = traceback.extract_tb(error.__traceback__)
            lines = traceback.format_list([f for f in frames if f.name == "<module>"][:1])
            lines += traceback.format_exception_only(type(error), error)
            print(f"{name} cannot be loaded:\n", *lines, sep="", end="", file=sys.stderr)
            return
        yield from found
        for child in pkgutil.iter_modules(getattr(sys.modules[name], "__path__", []), f"{name}."):
            if child.name.partition(".")[2] != left_out:
                yield from walk(child.name)

    discovery.disc_modules = lambda name, **unused: [importlib.import_module(name)]
    discovery.disc_benchmarks = lambda root, **unused: walk(os.path.basename(root))
    return broken


def main() -> None:
    settings = json.loads(sys.argv.pop(1))
    sys.path[:] = [folder for folder in sys.path if folder != os.path.dirname(__file__)]
    only_reads = sys.argv[1] in ("discover", "check")
    sys.dont_write_bytecode |= only_reads
    sys.meta_path.insert(0, LentPackageFinder(settings["lent"]))
    broken = discover_file_by_file(settings["left_out"])
    try:
        runpy.run_path(settings["script"], run_name="__main__")
    except SystemExit as end:
        sys.exit(end.code or int(only_reads and bool(broken)))


if __name__ == "__main__":
    main()
