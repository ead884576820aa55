"""TARGET on the command line: a name in repro/, a path, or a command."""

import ast
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from torchleak.protocol.jobs import Step
from torchleak.support.errors import UsageError
from torchleak.targets.catalogue import catalogue_paths, catalogued, suggestion
from torchleak.targets.command import read_command
from torchleak.targets.kind import runs_as_scenario
from torchleak.targets.needs import environment, inline_requirements
from torchleak.targets.scenario import read_scenario, workload_version
from torchleak.targets.source import read_source
from torchleak.targets.step import checked
from torchleak.targets.target import Target


def load_target(
    text: str | None,
    *,
    step: Step = Step(),  # noqa: B008
    arguments: Sequence[str] = (),
    requirements: Sequence[str] = (),
) -> Target:
    """With no `text`, the arguments are a command."""
    if text is None:
        target = read_command(arguments, step)
    elif text in catalogue_paths():
        if step.source:
            raise UsageError(f"--loop and --step are for programs, and {text} is a scenario")
        target = catalogued(text)
    else:
        path = _find(text)
        try:
            target = _read_file(path, step)
        except (RecursionError, MemoryError):
            raise UsageError(
                f"{path.name} is nested too deeply to read; split its longest expression"
            ) from None
    wanted = tuple(dict.fromkeys([*target.requirements, *requirements]))
    return replace(target, arguments=tuple(arguments), requirements=wanted)


def _find(text: str) -> Path:
    path = os.path.expanduser(text)
    if os.path.isfile(path):
        return Path(path).resolve()
    if os.path.exists(path):
        raise UsageError(f"{text!r} is not a regular file; pass the path of a saved script")
    raise UsageError(f"{text!r} is neither a file nor a scenario{suggestion(text)}")


def _read_file(path: Path, step: Step) -> Target:
    source = read_source(path)
    if not step.source and runs_as_scenario(source.tree):
        target = read_scenario(path, source.text, source.tree, catalogued=False)
        target = replace(target, environment=environment(source.tree))
    else:
        # One level down, or the hash would leave out the `__main__` block as for a scenario.
        whole = ast.Module([ast.If(ast.Constant(True), source.tree.body, [])], [])
        if step.line and not step.file:
            step = replace(step, file=str(path))
        step = checked(step, source.tree if step.file == str(path) else None)
        target = Target(path.stem, path, "script", source.text, workload_version(whole), step=step)
    return replace(
        target,
        requirements=tuple(inline_requirements(source.text, path.name)),
        notes=(*source.notes, *target.notes),
    )
