"""Reads from autograd's graph what is kept for backward, and the shapes of what backward makes."""

from __future__ import annotations

import contextlib
import weakref
from functools import lru_cache, partial
from typing import Any, Iterable, Iterator

import torch

from torchleak.probe.objects import tensors_in, walk_autograd
from torchleak.probe.peak.ledger import Ledger
from torchleak.protocol.findings import Frame

_SEEN = "torchleak"


class SavedTensorFinder:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self.leaves: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self.has_saving_hooks = False
        """With such hooks, looking at a saved tensor would recompute it or fetch it back."""

    def notice_saving_hooks(self) -> None:
        hooks = getattr(getattr(torch.autograd, "graph", None), "saved_tensors_hooks", None)
        if hooks:
            enter = hooks.__enter__

            def noting(context: Any) -> Any:
                self.has_saving_hooks = True
                return enter(context)

            hooks.__enter__ = noting

    def walk(self, tensors: Iterable[Any]) -> None:
        """Visits the nodes that no earlier walk did."""
        if not self._ledger.now() or self._ledger.device_type == "none":
            return
        saved: list[Any] = []

        def visit(node: Any, inputs: list[Any]) -> bool:
            if _SEEN in node.metadata:
                return False
            node.metadata[_SEEN] = True
            if type(node).__name__ == "AccumulateGrad":
                self.leaves[id(node.variable)] = node.variable
            else:
                node.register_hook(self._node_ran)
                if hasattr(node, "register_prehook"):  # from torch 1.13
                    site = self._ledger.forward_sites.of(node) or self._ledger.context.forward_site
                    node.register_prehook(partial(self._node_begins, type(node).__name__, site))
                saved.extend(() if self.has_saving_hooks else _saved_by(node))
            return True

        walk_autograd(tensors, visit)
        self._ledger.label(saved, "activations")

    def _node_begins(self, operator: str, site: Frame | None, given: tuple[Any, ...]) -> None:
        context = self._ledger.context
        self._ledger.enter(context._replace(operator=operator, forward_site=site))

    def _node_ran(self, made: tuple[Any, ...], given: tuple[Any, ...]) -> None:
        self._ledger.label(made)


def _saved_by(node: Any) -> Iterator[Any]:
    for name in _saving_attributes(node.__class__):
        with contextlib.suppress(RuntimeError):  # freed by an earlier pass
            yield from tensors_in(getattr(node, name))


@lru_cache(maxsize=1024)
def _saving_attributes(kind: type) -> tuple[str, ...]:
    names = [name[len("_raw") :] for name in dir(kind) if name.startswith("_raw_saved_")]
    return ("saved_tensors",) if hasattr(kind, "saved_tensors") else tuple(names)
