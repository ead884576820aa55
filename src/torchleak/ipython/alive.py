"""`%torchleak`: what is alive in a notebook, who holds it, and what to type to free it."""

import re
import sys
import time
from typing import Any

from torchleak.measuring.holders import holders_seen, limits_reached
from torchleak.probe.explain.look import Bounds, take_look
from torchleak.probe.explain.roots import Root, Roots, find_roots
from torchleak.protocol.findings import LiveHolder
from torchleak.protocol.looks import MOST_OBJECTS, Look
from torchleak.report.holders import StyledTexts, device_lines, growth_lines, holder_lines
from torchleak.support.masking import Mask
from torchleak.support.text import printable

_LONGEST_LOOK = 30.0
_MOST_SHOWN = 15
_VARIABLES, _OUTPUTS = "variables", "outputs"
_PLAIN = {"Tensor", "ndarray", "list", "tuple", "dict"}
_TRACEBACK = "the last traceback"
_OUTPUT_NAME, _NUMBERED = re.compile(r"_{1,3}|_\d+"), re.compile(r"_\d+")


class Notebook:
    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self._last: Look | None = None

    def describe(self) -> str:
        mask = Mask()
        return "\n".join(printable(mask.secrets(text)) for text, _ in self._lines())

    def _lines(self) -> StyledTexts:
        began, earlier = time.monotonic(), self._last
        bounds = Bounds(MOST_OBJECTS, lambda: (time.monotonic() - began) / _LONGEST_LOOK, False)
        self._last = look = take_look(self._roots(), bounds, _advise)
        holders = holders_seen(look, earlier)
        yield "Alive in this notebook", ""
        yield from device_lines(*map(look.device.get, ("device_allocated", "device_reserved")))
        if earlier:
            yield from growth_lines(holders, look.time - earlier.time)
        yield from holder_lines(holders[:_MOST_SHOWN])
        yield from ((text, "") for text in limits_reached(look))

    def _roots(self) -> Roots:
        """The roots include the callers' frames, so a caller that stored them would be a cycle."""
        return self._set_apart(find_roots(getattr(sys, "last_value", None)))

    def _set_apart(self, found: Roots) -> Roots:
        """IPython's own variables are set apart from the user's, which have the first claim."""
        shell = self._shell
        namespace, hidden = shell.user_ns, shell.user_ns_hidden
        history = shell.history_manager.output_hist
        own = {k: v for k, v in namespace.items() if k not in hidden or hidden[k] is not v}
        outputs = {f"Out[{number}]": value for number, value in history.items()}
        outputs |= {
            k: v for k, v in namespace.items() if k not in own and _OUTPUT_NAME.fullmatch(k)
        }
        others = [root for root in found.roots if root.variables is not namespace]
        for root in others:
            if root.has_failed:
                root.scope += f", kept by {_TRACEBACK}"
        found.roots = [
            Root(_VARIABLES, "user", own, scope="variable"),
            Root(_OUTPUTS, "user", outputs, scope="a cell's output, kept by IPython"),
            *others,
        ]
        found.barriers += [namespace, hidden, history, shell, shell.displayhook]
        return found


def _advise(holder: LiveHolder, keepers: list[tuple[Root, str]]) -> None:
    """It is freed only once every one of its keepers has let go."""
    names = [_TRACEBACK if _is_traceback(*each) else each[0].prefix + each[1] for each in keepers]
    holder.also_held_by = tuple(
        name for name in dict.fromkeys(names) if name != names[0] and not _NUMBERED.fullmatch(name)
    )
    (root, variable), expression = keepers[0], holder.chain[0]
    variables = [name for root, name in keepers if root.key == _VARIABLES]
    is_inside = root.key == _VARIABLES and expression != variable and holder.entries
    can_be_typed = not re.search(r"<|\.\.\.", expression)
    commands, may_be_in_a_cycle = [], any(_is_traceback(*each) for each in keepers)
    if is_inside and can_be_typed and len(variables) == 1:
        commands.append(f"{expression}.clear()")
    elif variables:
        commands.append(f"del {', '.join(variables)}")
        may_be_in_a_cycle |= not set(holder.chain[1:]) <= _PLAIN
    # Not `%reset out`, which drops every output and yet keeps the last three alive.
    outputs = [name for root, name in keepers if root.key == _OUTPUTS]
    commands += [f"%xdel {name}" for name in [*filter(_NUMBERED.fullmatch, outputs)] or outputs[:1]]
    if any(_is_traceback(*each) for each in keepers):
        commands.append("1/0  (a new error replaces the traceback)")
    commands += ["import gc; gc.collect()"] * may_be_in_a_cycle
    if commands:
        holder.advice = f"To free it: {', then '.join(commands)}"
        out_of_reach = (
            name
            for name, (root, _) in zip(names, keepers, strict=True)
            if root.key not in (_VARIABLES, _OUTPUTS) and name != _TRACEBACK
        )
        if others := ", ".join(dict.fromkeys(out_of_reach)):
            holder.advice += f"; {others} must let go of it too"


def _is_traceback(root: Root, name: str) -> bool:
    return root.has_failed or (root.prefix == "sys." and name.startswith("last_"))
