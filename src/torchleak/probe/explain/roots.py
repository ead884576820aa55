"""Where Python's references start: modules' globals and the variables of running functions."""

from __future__ import annotations

import inspect
import sys
import threading
import traceback
from dataclasses import dataclass, field
from types import FrameType, ModuleType
from typing import Any

from torchleak.probe.internals import variables_of
from torchleak.probe.origin import Origin, origin_of, origin_of_globals
from torchleak.probe.scenario import LoadedScenario, drive


@dataclass
class Root:
    key: str
    """The same in every census."""
    origin: Origin
    variables: dict[str, Any]
    prefix: str = ""
    """Goes before a variable's name."""
    scope: str = ""
    frame: FrameType | None = None

    @property
    def has_failed(self) -> bool:
        """It is a function that an error has ended."""
        return self.key.startswith("error/")


@dataclass
class Roots:
    roots: list[Root] = field(default_factory=list)
    barriers: list[object] = field(default_factory=list)
    """Modules and running frames: the walk stops at these, which are roots or the probe's."""
    user_modules: set[str] = field(default_factory=set)
    probe_types: set[int] = field(default_factory=set)
    """The ids of the probe's classes. Hooks lead to their instances, which are skipped."""


def find_roots(error: BaseException | None = None, main: int | None = None) -> Roots:
    """`error` adds the functions that were running when it was raised.

    `main` is the thread that the reader has in mind, if that is not the caller's.
    """
    found = Roots()
    # From the caller up: this frame would be a cycle that keeps the whole census alive.
    innermost = {**sys._current_frames(), threading.get_ident(): sys._getframe(1)}
    stacks = {
        str(thread): [frame for frame, _ in traceback.walk_stack(start)][::-1]
        for thread, start in innermost.items()
    }
    if error:
        stacks["error"] = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    frames = [frame for stack in stacks.values() for frame in stack]
    found.barriers += [*frames, sys.modules]
    _add_modules(found, frames)
    for thread, stack in stacks.items():
        for depth, frame in enumerate(stack):
            origin, name = origin_of(frame.f_code.co_filename), frame.f_code.co_name
            if origin == "probe":
                if frame.f_code is drive.__code__:
                    _add_scenario(found, variables_of(frame))
            elif frame.f_code.co_flags & inspect.CO_OPTIMIZED:
                key, variables = f"{thread}/{depth}/{name}", variables_of(frame)
                scope = f"local in {name}()"
                if thread not in (str(main or threading.get_ident()), "error"):
                    scope += " on another thread"
                found.roots.append(Root(key, origin, variables, scope=scope, frame=frame))
    return found


def _add_modules(found: Roots, frames: list[FrameType]) -> None:
    namespaces: dict[int, tuple[str, dict[str, Any]]] = {}
    for name, module in list(sys.modules.items()):
        if issubclass(type(module), ModuleType):
            found.barriers.append(module)
            variables = object.__getattribute__(module, "__dict__")
            namespaces.setdefault(id(variables), (name, variables))
    for frame in frames:  # code that runs under exec has globals but no module
        name = str(frame.f_globals.get("__name__"))
        namespaces.setdefault(id(frame.f_globals), (name, frame.f_globals))
    for identity, (name, variables) in namespaces.items():
        origin = origin_of_globals(variables, frames)
        if origin == "probe":
            found.barriers.append(variables)
            classes = (v for v in list(variables.values()) if issubclass(type(v), type))
            found.probe_types.update(id(kind) for kind in classes if kind.__module__ == name)
            continue
        is_target = origin == "user" and name in ("__main__", "__mp_main__", "__scenario__")
        prefix = "" if is_target else f"{name}."
        found.roots.append(Root(str(identity), origin, variables, prefix, "global"))
        if origin == "user":
            found.user_modules.add(str(variables.get("__name__")))


def _add_scenario(found: Roots, variables: dict[str, Any]) -> None:
    """What `setup` and `step` returned is in the probe's frame, but is the user's."""
    scenario = variables.get("scenario")
    if isinstance(scenario, LoadedScenario):
        names = inspect.signature(scenario.module.step).parameters
        state = dict(zip(names, scenario.arguments))
        found.roots.append(Root("state", "user", state, scope="returned by setup()"))
        output = dict(zip(["step()"], variables.get("output", ())))
        found.roots.append(Root("output", "user", output, scope="returned by step()"))
