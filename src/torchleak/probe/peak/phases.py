"""Hooks that tell the ledger what the program is doing, and what its tensors are for."""

from __future__ import annotations

import contextlib
import functools
import importlib
import sys
import threading
import weakref
from collections import Counter
from typing import Any, Callable

import torch

from torchleak.probe.internals import without_torch_overrides
from torchleak.probe.objects import live_tensors, tensors_in
from torchleak.probe.peak.graph import SavedTensorFinder
from torchleak.probe.peak.ledger import Context, Ledger, calls_from, site_of
from torchleak.probe.program import compiler
from torchleak.protocol.findings import Frame
from torchleak.protocol.peak import Phase

_EVENTS_BETWEEN_READINGS = 100_000


class _ModuleDepth(threading.local):
    depth = 0


class PhaseHooks:
    def __init__(self, ledger: Ledger) -> None:
        self.ledger, self.graphs = ledger, SavedTensorFinder(ledger)
        self.backward_passes = self.optimizer_steps = 0
        self.elements_fed: Counter[Phase] = Counter()
        """All that models were ever given."""
        self.empty_input: Frame | None = None
        """The line that gave a model nothing to work on."""
        self._batches: dict[tuple[Phase, int], int] = {}
        self.optimizers: weakref.WeakSet[Any] = weakref.WeakSet()
        self.uses_autocast = self.recomputes = self.has_shards = False
        self.zero_stage: int | None = None
        self._names: dict[int, tuple[weakref.ref[Any], str]] = {}
        self._owners: dict[int, str] = {}
        self._thread = _ModuleDepth()
        self._in_optimizer = False
        self._backward: Context | None = None
        """That of the pass under way, which goes on after an optimizer's step inside it."""

    def install(self) -> None:
        self.graphs.notice_saving_hooks()
        for method in ("_module_begins", "_module_ended", "_step_begins", "_step_ended"):
            compiler.never_compile(self, method)
        for holder, name, wrap in (
            (torch.nn.Module, "__call__", self._around_module),
            (torch.autograd, "backward", self._around_backward),
            (torch.autograd, "grad", self._around_backward),
            (torch.optim.Optimizer, "__init__", self._around_new_optimizer),
        ):
            original = getattr(holder, name)
            hook = wrap(original)
            compiler.hide(hook)
            setattr(holder, name, functools.wraps(original)(hook))
        optimizers = importlib.import_module("torch.optim.optimizer")
        if hasattr(optimizers, "register_optimizer_step_pre_hook"):  # from torch 2.0
            compiler.hide(self._before_step, self._after_step)
            optimizers.register_optimizer_step_pre_hook(self._before_step)
            optimizers.register_optimizer_step_post_hook(self._after_step)

    def label_everything(self) -> None:
        """Also what no hook has seen: a model that was never called, or a step that broke off."""
        tensors = live_tensors()
        self.ledger.label(tensors)
        self.graphs.walk(tensors)
        self._label_parameters([t for t in tensors if issubclass(type(t), torch.nn.Parameter)])
        for optimizer in self.optimizers:
            self._label_optimizer(optimizer)

    def batch_in(self, phase: Phase) -> int | None:
        """The least of the models' own: a head may be given a body's tokens as its batch."""
        wanted = "evaluation" if phase == "evaluation" else "forward"
        return min((n for (each, _), n in self._batches.items() if each == wanted), default=None)

    def _enter(self, phase: Phase, module: str | None = None) -> None:
        self.ledger.enter(Context(phase, module, site_of(calls_from(sys._getframe()))))

    def _around_module(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def __call__(module: Any, /, *args: Any, **kwargs: Any) -> Any:
            if compiler.is_tracing():
                return original(module, *args, **kwargs)
            outer, result = self._module_begins(module, args, kwargs), None
            try:
                result = original(module, *args, **kwargs)
            finally:
                self._module_ended(outer, result)
            return result

        return __call__

    def _module_begins(self, module: Any, inputs: tuple[Any, ...], named: object) -> Context:
        """Gives the context to go back to."""
        ledger, outer = self.ledger, self.ledger.context
        self.uses_autocast |= torch.is_autocast_enabled()
        if self._backward:
            self.recomputes = True
        elif not self._thread.depth and self._label_model(module):
            trains = module.training and torch.is_grad_enabled()
            outer = Context("forward" if trains else "evaluation")
            self._note_inputs(outer.phase, module, list(tensors_in((inputs, named), 4)))
        self._thread.depth += 1
        ledger.label(tensors_in(inputs))
        ledger.enter(outer._replace(module=self._name_of(module)))
        return outer

    def _note_inputs(self, phase: Phase, model: object, inputs: list[Any]) -> None:
        with contextlib.suppress(Exception), without_torch_overrides():  # a nested tensor's shape
            self.elements_fed[phase] += sum(int(tensor.numel()) for tensor in inputs)
            if inputs and not inputs[0].numel():
                self.empty_input = site_of(calls_from(sys._getframe()))
            if inputs and inputs[0].dim() > 1:
                key = phase, id(model)
                self._batches[key] = max(self._batches.get(key, 0), int(inputs[0].shape[0]))

    def _module_ended(self, outer: Context, result: Any) -> None:
        ledger = self.ledger
        self._thread.depth -= 1
        is_outermost = not self._thread.depth and not self._backward
        outputs = list(tensors_in(result))
        ledger.forward_sites.note()  # compiled code shows no single operator
        ledger.label(outputs, "output" if is_outermost else None)
        ledger.enter(outer)  # after the outermost, the loss is part of the same phase
        if is_outermost:
            self.graphs.walk(outputs)
            if ledger.now() - ledger.clock > _EVENTS_BETWEEN_READINGS:
                ledger.catch_up()

    def _name_of(self, module: Any) -> str:
        reference, name = self._names.get(id(module), (None, ""))
        return name if reference and reference() is module else type(module).__name__

    def _label_model(self, model: Any) -> bool:
        """False for a module with no parameters, such as a loss or a transform."""
        pending, seen = [(model, self._name_of(model))], set()
        parameters, buffers = [], []
        for module, name in pending:
            if module is None or id(module) in seen:
                continue
            seen.add(id(module))
            self._names[id(module)] = weakref.ref(module), name
            if hasattr(type(module), "zero_optimization_stage"):  # DeepSpeed's engine
                self.zero_stage = int(module.zero_optimization_stage())
            for parameter in module._parameters.values():
                if parameter is not None:
                    parameters.append(parameter)
                    self._owners[id(parameter)] = name
            buffers += [(buffer, name) for buffer in module._buffers.values()]
            repeats = isinstance(module, torch.nn.ModuleList)
            for key, child in module._modules.items():
                pending.append((child, f"{name}.{'*' if repeats else key}"))
        self.ledger.label_owned(buffers, "buffers")
        self._label_parameters(parameters)
        return bool(parameters)

    def _label_parameters(self, parameters: list[Any]) -> None:
        owned = [(parameter, self._owners.get(id(parameter))) for parameter in parameters]
        self.has_shards |= any(type(each).__name__ == "DTensor" for each in parameters)
        self.ledger.label_owned(owned, "parameters")
        self._label_gradients(parameters)

    def _label_gradients(self, tensors: list[Any]) -> None:
        leaves = (tensor for tensor in tensors if tensor.is_leaf)
        self.ledger.label_owned(((t.grad, self._owners.get(id(t))) for t in leaves), "gradients")

    def _label_optimizer(self, optimizer: Any) -> None:
        groups = getattr(optimizer, "param_groups", ())
        self._label_parameters([parameter for group in groups for parameter in group["params"]])
        kept = (
            (tensor, self._owners.get(id(parameter)))
            for parameter, state in list(getattr(optimizer, "state", {}).items())
            for tensor in tensors_in(state)
        )
        self.ledger.label_owned(kept, "optimizer")

    def _around_backward(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def backward_with_phases(*args: Any, **kwargs: Any) -> Any:
            if compiler.is_tracing():
                return original(*args, **kwargs)
            self.graphs.walk(tensors_in([args[:1], kwargs.get("tensors"), kwargs.get("outputs")]))
            if self._backward:  # a checkpoint's
                return original(*args, **kwargs)
            outer = self.ledger.context
            self._enter("backward")
            self._backward = self.ledger.context
            self.backward_passes += 1
            self.ledger.mark("backward_start")
            try:
                return original(*args, **kwargs)
            finally:
                self._backward = None
                self.ledger.mark("backward_end")
                self._label_gradients(list(self.graphs.leaves.values()))
                after = Context("optimizer" if self._in_optimizer else "step")
                self.ledger.enter(outer if self._thread.depth else after)

        return backward_with_phases

    def _around_new_optimizer(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def __init__(optimizer: Any, /, *args: Any, **kwargs: Any) -> None:
            original(optimizer, *args, **kwargs)
            self.optimizers.add(optimizer)

        return __init__

    def _before_step(self, optimizer: Any, args: object, kwargs: object) -> None:
        if not compiler.is_tracing():
            self._step_begins()

    def _after_step(self, optimizer: Any, args: object, kwargs: object) -> None:
        if not compiler.is_tracing():
            self._step_ended(optimizer)

    def _step_begins(self) -> None:
        self._in_optimizer = True
        self.optimizer_steps += 1
        self._enter("optimizer")

    def _step_ended(self, optimizer: Any) -> None:
        self._in_optimizer = False
        self._label_optimizer(optimizer)
        self.ledger.enter(self._backward or Context("step"))
