"""The scenarios in repro/."""

import ast
from functools import cache
from pathlib import Path

from torchleak.support.errors import UsageError
from torchleak.support.paths import suite_dir
from torchleak.targets.scenario import read_scenario
from torchleak.targets.target import Target

IMPORT_TORCH = Target(
    name="import_torch",
    path=Path("import_torch"),
    kind="scenario",
    source="",
    version="import",
    catalogued=True,
    doc="Import torch in a fresh process.",
    devices={"cpu": "home"},
    timed=True,
)


def catalogue_paths() -> dict[str, Path]:
    return {path.stem: path for path in sorted((suite_dir() / "repro").glob("[!_.]*.py"))}


def catalogue() -> list[Target]:
    return [
        _read(path, path.read_text(encoding="utf-8-sig")) for path in catalogue_paths().values()
    ]


def catalogued(name: str) -> Target:
    path = catalogue_paths().get(name)
    if path is None:
        raise UsageError(f"no scenario is named {name!r}{suggestion(name)}")
    return _read(path, path.read_text(encoding="utf-8-sig"))


@cache
def _read(path: Path, source: str) -> Target:
    try:
        tree = ast.parse(source)
    except SyntaxError as error:
        raise UsageError(f"repro/{path.name}, line {error.lineno}: {error.msg}") from None
    return read_scenario(path, source, tree, catalogued=True)


def suggestion(name: str) -> str:
    from difflib import get_close_matches

    close = get_close_matches(name, list(catalogue_paths()), n=1)
    return f"; did you mean {close[0]}?" if close else "; `torchleak list` shows the scenarios"
