"""Inductor works out a graph's uniform constants on the host, where they get their real values.

On nullcuda they would all be 0, and whatever is multiplied by one would drop out of the graph.
"""

from __future__ import annotations

import contextlib
from typing import Any

from torchleak.probe.program.imports import after_import


def fold_on_the_host() -> None:
    after_import("torch._inductor.fx_passes.joint_graph", _patch_folder)


def _patch_folder(module: Any) -> None:
    import torch
    from torch.utils._python_dispatch import TorchDispatchMode
    from torch.utils._pytree import tree_map

    def to_host(value: Any) -> Any:
        if isinstance(value, torch.device) and value.type == "cuda":
            return torch.device("cpu")
        return value.cpu() if type(value) is torch.Tensor and value.is_cuda else value

    class OnTheHost(TorchDispatchMode):  # type: ignore[misc]
        def __torch_dispatch__(
            self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            with contextlib.suppress(RuntimeError):  # the host lacks it for this type
                return operator(*tree_map(to_host, args), **tree_map(to_host, kwargs or {}))
            return operator(*args, **kwargs or {})

    if folder := getattr(module, "UniformValueConstantFolder", None):
        run = folder.run

        def run_on_the_host(*arguments: Any, **options: Any) -> Any:
            with OnTheHost():
                return run(*arguments, **options)

        folder.run = run_on_the_host
