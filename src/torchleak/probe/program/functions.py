"""The step source for `--step MODULE:FUNCTION`."""

from __future__ import annotations

import functools
import inspect
from typing import Any, Callable

from torchleak.probe.program.imports import after_import
from torchleak.probe.program.skipped_like_importlib_bootstrap import wrap
from torchleak.probe.program.steps import Steps


def count_calls_of(function: str, steps: Steps, complain: Callable[[str], object]) -> None:
    module_name, path = function.split(":")

    def count(module: Any) -> None:
        *owners, name = path.split(".")
        try:
            owner = functools.reduce(getattr, owners, module)
            original = getattr(owner, name)
        except AttributeError:
            complain(f"--step: {module_name} has no {path}; check the name")
            return
        counted = wrap(original, lambda _: steps.report("function", before=True))

        @functools.wraps(original)
        async def awaited(*args: Any, **kwargs: Any) -> Any:
            return await counted(*args, **kwargs)

        hook: Any = awaited if inspect.iscoroutinefunction(original) else counted
        is_bound = isinstance(inspect.getattr_static(owner, name), (staticmethod, classmethod))
        setattr(owner, name, staticmethod(hook) if is_bound else hook)

    after_import(module_name, count)
