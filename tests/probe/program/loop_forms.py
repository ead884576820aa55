"""Run by any Python: follows the loops of each form, and prints the steps that were counted."""

import json
import os
import sys
import textwrap
import types

package = sys.modules["torchleak"] = types.ModuleType("torchleak")
package.__path__ = [sys.argv[1]]

from torchleak.probe.program.loops import Loops  # noqa: E402
from torchleak.probe.program.steps import Steps  # noqa: E402


def on_step(counter):
    loop = counter.step_kind.loop
    lines = [each.line for each in loop.outwards()][::-1]
    name = ">".join(map(str, lines)) + "".join(f" case {n}" for n in loop.way_in[-1:] if cases)
    counted[name] = [counter.step, steps.loop.get().length]


steps, answers = Steps(on_step), {}
loops = Loops(steps)
for form, source in json.load(sys.stdin).items():
    path, source = os.path.abspath(f"form{len(answers)}.py"), textwrap.dedent(source).lstrip()
    counted = answers[form] = {}
    cases = "cases" in form
    with open(path, "w") as file:
        file.write(source)
    loops.watch(path, source)
    exec(compile(source, path, "exec"), {"__name__": "__main__"})
    assert steps.loop.get() is None, form
print(json.dumps(answers))
