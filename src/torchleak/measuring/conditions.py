"""All else that may decide the verdict on a user's program, as one digest. No value is kept."""

import contextlib
import hashlib
import os
import platform
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from torchleak.records.machine import operating_system
from torchleak.records.model import Entry, Record
from torchleak.support.text import encodable
from torchleak.support.units import MIB
from torchleak.targets.target import Target

# They differ from one terminal, login or command to the next, and steer no program.
_PASSING = ("_", "OLDPWD", "PWD", "SHLVL", "COLUMNS", "LINES", "DISPLAY", "WINDOWID", "STY", "TERM")
_PASSING_FAMILIES = (
    "TERM_",
    "SSH_",
    "TMUX",
    "XDG_SESSION",
    "GPG_",
    "DBUS_",
    "TORCHLEAK_",
    "VSCODE_",
)
_LARGEST_READ = 4 * MIB


def conditions(target: Target, modules: Iterable[str]) -> str:
    """Empty for the catalogue, whose scenarios stand alone."""
    if target.catalogued and not target.requirements:
        return ""
    variables = sorted(
        (name, value)
        for name, value in os.environ.items()
        if name not in _PASSING and not name.startswith(_PASSING_FAMILIES)
    )
    files = [(str(path), _fingerprint(path)) for path in _inputs(target, modules)]
    system = platform.system(), platform.release(), platform.mac_ver()[0]
    return hashlib.sha256(ascii((system, os.getcwd(), variables, files)).encode()).hexdigest()[:16]


def is_of_this_system(entry: Entry, system: str | None = None) -> bool:
    """An upgrade of macOS or of the C library can bring a leak, or mend one."""
    return entry.os in ("", system or operating_system())


def still_holds(entry: Entry, target: Target, extras: Mapping[str, str] | None = None) -> bool:
    """Whether a stored entry for this target was measured under the conditions of today."""
    if entry.build == "external" or not is_of_this_system(entry):
        return False
    return not isinstance(entry, Record) or (
        entry.details.get("packages", {}) == (extras or {})
        and entry.conditions == conditions(target, entry.modules)
    )


def changed_since(time: float, modules: Iterable[str]) -> bool:
    """An edit during the run leaves it unknown which text was measured."""
    return any(p.is_file() and p.stat().st_mtime > time for p in map(_located, modules))


def portable(files: Iterable[str], target: Target) -> list[str]:
    """Paths that name no home folder: from the current folder, or else from `~`."""
    found = set()
    for path in set(map(Path, files)) - {target.path}:  # whose workload hash stands for it
        for base, prefix in (
            (Path.cwd(), ""),
            (Path.home(), "~"),
            (Path(path.anchor), path.anchor),
        ):
            if path.is_relative_to(base):
                found.add(encodable(str(prefix / path.relative_to(base))))
                break
    return sorted(found)


def _located(module: str) -> Path:
    return Path(os.path.expanduser(module))


def _inputs(target: Target, modules: Iterable[str]) -> Iterator[Path]:
    yield from map(_located, modules)
    for word in (*target.arguments, *target.requirements):  # a configuration, script or wheel
        yield from map(Path, filter(os.path.isfile, {word: 0, word.rpartition("=")[2]: 0}))


def _fingerprint(path: Path) -> object:
    with contextlib.suppress(OSError):
        status = path.stat()
        if status.st_size > _LARGEST_READ:
            return status.st_size, status.st_mtime_ns
        return hashlib.sha256(path.read_bytes()).hexdigest()
    return None
