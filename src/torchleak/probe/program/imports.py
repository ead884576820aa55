"""Calls a function as soon as the program has imported a module."""

from __future__ import annotations

import contextlib
import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, Callable, Iterator

Around = Callable[[Callable[..., Any]], Callable[..., Any]]


def after_import(name: str, then: Callable[[Any], None], around: Around | None = None) -> None:
    """`around` wraps the function that runs the module."""
    if name in sys.modules:
        then(sys.modules[name])
    else:
        sys.meta_path.insert(0, _Finder(name, then, around))


@contextlib.contextmanager
def no_waiting_afterwards() -> Iterator[None]:
    """What begins to wait for an import inside it ends with it."""
    before = list(sys.meta_path)
    try:
        yield
    finally:
        sys.meta_path[:] = [f for f in sys.meta_path if f in before or type(f) is not _Finder]


class _Finder:
    def __init__(self, name: str, then: Callable[[Any], None], around: Around | None) -> None:
        self._name, self._then, self._around = name, then, around
        self._is_idle = False

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != self._name or self._is_idle:
            return None
        self._is_idle = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_idle = False
        if spec and hasattr(spec.loader, "exec_module"):
            spec.loader = _Loader(spec.loader, self._loaded, self._around)  # type: ignore[assignment]
        return spec

    def _loaded(self, module: ModuleType) -> None:
        self._is_idle = True
        self._then(module)


class _Loader:
    """Steps aside before the module runs, so that the module sees only its own loader."""

    def __init__(
        self, loader: Any, then: Callable[[ModuleType], None], around: Around | None
    ) -> None:
        self._loader, self._then, self._around = loader, then, around

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        run = self._loader.exec_module
        (self._around(run) if self._around else run)(module)
        self._then(module)
