"""All else that may decide the verdict on a user's program, as one digest. No value is kept."""

import contextlib
import hashlib
import os
import platform
import re
import stat
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from torchleak.measuring.supervisor import Supervisor
from torchleak.records.machine import operating_system
from torchleak.records.model import Entry, Record
from torchleak.support.text import encodable
from torchleak.support.units import MIB
from torchleak.targets.target import Target
from torchleak.undo.places import is_under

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
_NEVER_AGAIN = "unknown"
# What comes and goes in a project's folder: bytecode, editors' files, and our own output.
_NOT_INPUTS = re.compile(r"__pycache__$|\..*\.sw.$|torchleak(-\w+)?\.(png|html|pickle)$")


def conditions(target: Target, modules: Iterable[str]) -> str:
    """Empty for the catalogue, whose scenarios stand alone."""
    if target.catalogued and not target.requirements:
        return ""
    variables = sorted(
        (name, value)
        for name, value in os.environ.items()
        if name not in _PASSING and not name.startswith(_PASSING_FAMILIES)
    )
    files = [(path, _fingerprint(path)) for path in _inputs(target, modules)]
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


def describe_inputs(job: Supervisor, started: float) -> tuple[str, list[str]]:
    """The digest of a finished run, and the paths in it. Its writes must have been undone."""
    target = job.request.target
    if target.catalogued:
        return conditions(target, []), []
    if job.reads is None or job.killed_for == "refusal":
        return _NEVER_AGAIN, []
    paths = _portable(job.reads, target)
    is_unsure = any(path != encodable(path) or _was_written_since(started, path) for path in paths)
    return (_NEVER_AGAIN, []) if is_unsure else (conditions(target, paths), paths)


def _was_written_since(time: float, path: str) -> bool:
    """Then it is not known which text was measured."""
    return os.path.isfile(file := os.path.expanduser(path)) and os.path.getmtime(file) > time


def _portable(reads: Iterable[str], target: Target) -> list[str]:
    """Paths that name no home folder: from the current folder, or else from `~`."""
    bases = (os.getcwd(), os.curdir), (str(Path.home()), "~")
    found = set()
    for path in set(reads) - {str(target.path)}:  # whose workload hash stands for it
        inside = (name + path[len(base) :] for base, name in bases if is_under(path, [base]))
        found.add(next(inside, path))
    return sorted(found)


def _inputs(target: Target, paths: Iterable[str]) -> Iterator[str]:
    yield from map(os.path.expanduser, paths)
    for word in (*target.arguments, *target.requirements):  # a configuration, script or wheel
        yield from filter(os.path.isfile, {word: 0, word.rpartition("=")[2]: 0})


def _fingerprint(path: str) -> object:
    """A path with a final slash is a folder that the program listed."""
    with contextlib.suppress(OSError):
        status = os.stat(path)
        if path.endswith(os.sep):
            return sorted(name for name in os.listdir(path) if not _NOT_INPUTS.match(name))
        if not stat.S_ISREG(status.st_mode):
            return stat.S_IFMT(status.st_mode)
        if status.st_size > _LARGEST_READ or "/site-packages/" in path:
            return status.st_ino, status.st_size, status.st_mtime_ns
        return hashlib.sha256(Path(path).read_bytes()).hexdigest()
    return None
