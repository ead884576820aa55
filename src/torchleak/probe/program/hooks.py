"""General hooks in torch that see a step end. They know no framework."""

from __future__ import annotations

import functools
import importlib
import sys
import threading
import weakref
from types import CodeType, FrameType
from typing import Callable

from torchleak.probe.internals import variables_of
from torchleak.probe.program import compiler, events
from torchleak.probe.program.lengths import items_left
from torchleak.probe.program.skipped_like_importlib_bootstrap import End, wrap
from torchleak.probe.program.steps import RunningLoop, Steps

_BEFORE_CALLS = ("before_backward", "before_model", "before_pass", "before_batch")
_AFTER_CALLS = ("_backward_ended", "_batch_ended")
_is_method: dict[CodeType, bool] = {}


def install_hooks(steps: Steps) -> Callable[[], object]:
    """Call it after `import torch`. It returns the function that takes the hooks out again."""
    hooks = _Hooks(steps)
    undo: list[Callable[[], object]] = []
    for module, owner, name, begin in (
        ("torch.nn.modules.module", "Module", "__call__", hooks.before_model),
        ("torch", "autograd", "backward", hooks.before_backward),
        ("torch.utils.data.dataloader", "DataLoader", "__iter__", hooks.before_pass),
        ("torch.utils.data.dataloader", "_BaseDataLoaderIter", "__next__", hooks.before_batch),
    ):
        holder = getattr(sys.modules.get(module), owner, None)
        if holder is not None:
            original = getattr(holder, name)
            setattr(holder, name, hook := wrap(original, begin))
            compiler.hide(hook)
            undo.append(functools.partial(setattr, holder, name, original))
    if "torch.optim.optimizer" in sys.modules:
        optimizers = importlib.import_module("torch.optim.optimizer")
        if hasattr(optimizers, "register_optimizer_step_post_hook"):  # from torch 2.0
            compiler.hide(hooks.after_optimizer)
            undo.append(optimizers.register_optimizer_step_post_hook(hooks.after_optimizer).remove)
    return lambda: [step() for step in undo]


def outermost_model_method(frame: FrameType | None) -> FrameType | None:
    """Such as `generate`: however many forward passes it makes, it is one call."""
    module = getattr(sys.modules.get("torch.nn"), "Module", None)
    found = None
    while frame and module:
        code = frame.f_code
        if code.co_argcount and code.co_varnames[0] == "self":
            if code not in _is_method:
                _is_method[code] = issubclass(type(variables_of(frame).get("self")), module)
            if _is_method[code]:
                found = frame
        frame = frame.f_back
    return found


class _Rounds:
    """Where several objects take turns, as a GAN's optimizers do, a step is one round of them."""

    def __init__(self) -> None:
        self._known: weakref.WeakValueDictionary[int, object] = weakref.WeakValueDictionary()
        self._lead = 0
        self._others: set[int] = set()

    def is_completed_by(self, actor: object) -> bool:
        key = id(actor)
        if key not in self._known:  # it may be one that is made afresh for every step
            self._known[key] = actor
            self._lead = self._lead or key
        elif key == self._lead or key in self._others:
            self._lead = key
        else:
            self._others.add(key)
            return False
        self._others.clear()
        return True


class _Hooks:
    """Training hides the model's calls that it makes, and a model's call hides its batch."""

    def __init__(self, steps: Steps) -> None:
        self._steps = steps
        self._optimizers, self._models = _Rounds(), _Rounds()
        self._in_backward = self._optimized_in_backward = False
        self._optimized_at = self._called_at = self._loaded_at = 0
        self._has_optimizer = False
        compiler.hide(events.Mark.__call__, *(vars(_Hooks)[name] for name in _BEFORE_CALLS))
        for method in ("_model_begins", "_model_ended", "_optimizer_ended", *_AFTER_CALLS):
            compiler.never_compile(self, method)

    def after_optimizer(self, optimizer: object, args: object, kwargs: object) -> None:
        if not compiler.is_tracing():
            self._optimizer_ended(optimizer)

    def before_backward(self, tensors: object) -> End | None:
        # A checkpoint's backward pass runs inside another, on a device's own thread.
        if self._in_backward or self._steps.thread.is_in_call:
            return None
        self._in_backward = self._steps.thread.is_in_call = True
        return self._backward_ended

    def before_model(self, model: object) -> End | None:
        if self._steps.thread.is_in_call or self._in_backward:
            return None
        return self._model_begins(model, sys._getframe(2))

    def before_pass(self, loader: object) -> End | None:
        steps = self._steps
        if steps.thread.is_in_call:
            return None
        steps.loader_passes += 1
        steps.loader = RunningLoop(None, None)
        return bool  # so that the workers that it forks follow no loops

    def before_batch(self, iterator: object) -> End | None:
        if self._steps.thread.is_in_call:
            return None
        self._steps.thread.is_in_call = True  # a transform may be a module, and is no model
        return functools.partial(self._batch_ended, iterator)

    def _backward_ended(self, has_returned: bool) -> None:
        steps = self._steps
        self._in_backward = steps.thread.is_in_call = False
        has_optimized, self._optimized_in_backward = self._optimized_in_backward, False
        if has_returned:
            follows_optimizer = self._has_optimizer and self._optimized_at == steps.backward_passes
            steps.backward_passes += 1
            steps.work += 1
            if steps.only or not follows_optimizer:
                steps.report("backward")
            if has_optimized:
                self._has_optimizer, self._optimized_at = True, steps.backward_passes
                steps.report("optimizer")

    def _batch_ended(self, iterator: object, has_returned: bool) -> None:
        steps = self._steps
        steps.thread.is_in_call = False
        if has_returned:
            if loader := steps.loader:
                loader.count(steps.now())
                if loader.done <= 2:
                    loader.measure(loader.done, items_left(iterator))
            only_loads, self._loaded_at = self._loaded_at == steps.work, steps.work
            if steps.only or only_loads:
                steps.report("batch")

    def _optimizer_ended(self, optimizer: object) -> None:
        steps = self._steps
        if self._in_backward:  # one for each parameter, and the step ends with the pass
            self._optimized_in_backward = True
            return
        # An optimizer that wraps another steps twice on one gradient.
        again = self._has_optimizer and self._optimized_at == steps.backward_passes > 0
        self._has_optimizer, self._optimized_at = True, steps.backward_passes
        steps.work += 1
        if not again and self._optimizers.is_completed_by(optimizer):
            steps.report("optimizer")

    def _model_begins(self, model: object, caller: FrameType) -> End:
        """A forward pass inside a model's method is no step. The next call shows that one's end."""
        steps = self._steps
        steps.work += 1
        method = outermost_model_method(caller)
        if method and not (mark := events.mark_of(method)).is_seen:
            mark.is_seen = True
            self._report_model(before=True)
        with steps.gate:
            steps.thread.is_in_call = True
            steps.calls.add(threading.get_ident())
        return functools.partial(self._model_ended, None if method else model)

    def _model_ended(self, whole: object, has_returned: bool) -> None:
        self._steps.thread.is_in_call = False
        self._steps.calls.discard(threading.get_ident())
        if has_returned and whole is not None and self._models.is_completed_by(whole):
            self._report_model(before=False)

    def _report_model(self, *, before: bool) -> None:
        steps = self._steps
        trains, self._called_at = self._called_at != steps.backward_passes, steps.backward_passes
        if steps.only or not trains:
            steps.report("model", before=before)
