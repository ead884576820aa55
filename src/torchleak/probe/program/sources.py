"""Finds the file whose loops are followed, however Python comes to run it."""

from __future__ import annotations

import contextlib
import os
import runpy
import sys
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import CodeType
from typing import Any, Callable

from torchleak.probe.origin import origin_of, register_source
from torchleak.probe.program.loops import Loops
from torchleak.protocol.jobs import Program


class Sources:
    def __init__(self, program: Program, loops: Loops) -> None:
        self._program, self._loops = program, loops
        if program.path and program.source is not None:
            register_source(program.path, program.source)

    def install(self, run_target: Callable[[CodeType], None] | None = None) -> None:
        """`run_target` is called in place of a target file, whose text may be a notebook's."""
        started_with = sys.argv[0] if sys.argv else ""
        if run_target and os.path.abspath(started_with) == self._program.path:
            sys.path_hooks.insert(0, _MainFile(started_with, self._compile, run_target).path_hook)
        elif os.path.isfile(started_with):
            self._watch_main(started_with)
        # `python -m`, and a spawned child, which runs its parent's main file again.
        runpy._get_module_details = self._for_module(runpy._get_module_details)  # type: ignore[attr-defined]
        runpy._get_code_from_file = self._for_path(runpy._get_code_from_file)  # type: ignore[attr-defined]
        if self._program.step.file:
            self._watch(self._program.step.file)

    def _compile(self, path: str) -> CodeType:
        assert self._program.source is not None
        self._watch(path)
        return compile(self._program.source, path, "exec", dont_inherit=True)

    def _watch_main(self, path: str) -> None:
        if path.endswith(".py") and origin_of(path := os.path.abspath(path)) == "user":
            self._watch(path)

    def _watch(self, path: str) -> None:
        step, target = self._program.step, self._program.path
        named = step.line and (step.file is None or step.file == os.path.realpath(path))
        if not named and step.source not in (None, "run"):
            return
        if target and self._program.source and os.path.realpath(target) == os.path.realpath(path):
            self._loops.watch(target, self._program.source, step.line)
            return
        with contextlib.suppress(OSError), open(path, "rb") as file:
            self._loops.watch(path, file.read(), step.line)

    def _for_module(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def module_details(*args: Any) -> Any:
            name, spec, code = original(*args)
            self._watch_main(spec.origin or "")
            return name, spec, code

        return module_details

    def _for_path(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def code_from_file(*args: Any) -> Any:
            # Before Python 3.12 it took the module's name first, and gave the path back.
            is_old = original.__code__.co_varnames[0] == "run_name"
            path = os.path.abspath(os.fsdecode(args[is_old]))
            if path == self._program.path:
                return (self._compile(path), args[1]) if is_old else self._compile(path)
            self._watch_main(path)
            return original(*args)

        return code_from_file


class _MainFile:
    """Python asks the path hooks whether its script is an archive, and if so runs its __main__."""

    def __init__(
        self, path: str, code_of: Callable[[str], CodeType], run_main: Callable[[CodeType], None]
    ) -> None:
        self._path, self._code_of, self._run_main = os.path.abspath(path), code_of, run_main

    def path_hook(self, path: str) -> _MainFile:
        if os.path.abspath(path) != self._path:
            raise ImportError
        return self

    def find_spec(self, name: str, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name == "__main__" else None  # type: ignore[arg-type]

    def get_code(self, name: str) -> CodeType:
        return compile("__loader__.start()", __file__, "exec")

    def start(self) -> None:
        sys.path_hooks.remove(self.path_hook)
        sys.path_importer_cache.pop(sys.path[0], None)
        safe = getattr(sys.flags, "safe_path", False)
        sys.path[:1] = [] if safe else [os.path.dirname(os.path.realpath(self._path))]
        variables = vars(sys.modules["__main__"])
        loader = SourceFileLoader("__main__", self._path)
        variables.update(__file__=self._path, __spec__=None, __package__=None, __loader__=loader)
        self._run_main(self._code_of(self._path))
