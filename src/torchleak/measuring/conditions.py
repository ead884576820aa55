"""All else that may decide the verdict on a user's program, as one digest. No value is kept."""

import hashlib
import os
import platform
from collections.abc import Iterable, Iterator, Mapping

from torchleak.measuring.inputs import fingerprint, is_unsure, shortened
from torchleak.measuring.runner import AnyRunner
from torchleak.records.machine import operating_system
from torchleak.records.model import Entry, Record
from torchleak.support.masking import Mask
from torchleak.targets.target import Target

# They differ from one terminal, login or command to the next, and steer no program.
_IGNORED = ("_", "OLDPWD", "PWD", "SHLVL", "COLUMNS", "LINES", "DISPLAY", "WINDOWID", "STY", "TERM")
_IGNORED_PREFIXES = (
    "TERM_",
    "SSH_",
    "TMUX",
    "XDG_SESSION",
    "GPG_",
    "DBUS_",
    "TORCHLEAK_",
    "VSCODE_",
)
_NOT_REUSABLE = "unknown"


def conditions(target: Target, modules: Iterable[str]) -> str:
    """Empty for the catalogue, whose scenarios stand alone."""
    if target.catalogued and not target.requirements:
        return ""
    variables = sorted(
        (name, value)
        for name, value in os.environ.items()
        if name not in _IGNORED and not name.startswith(_IGNORED_PREFIXES)
    )
    files = [(path, fingerprint(path)) for path in _inputs(target, modules)]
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


def describe_inputs(job: AnyRunner, started: float) -> tuple[str, list[str]]:
    """The digest of a finished run, and the paths in it. Its writes must have been undone."""
    target = job.request.target
    if target.catalogued:
        return conditions(target, []), []
    if job.reads is None or job.killed_for == "refusal":
        return _NOT_REUSABLE, []
    undone = set(job.request.undoing.undone)
    reads = set(job.reads) - {str(target.path)}  # whose workload hash stands for it
    if any(is_unsure(path, started, undone) for path in reads):
        return _NOT_REUSABLE, []
    mask = Mask([*target.requirements, *target.arguments], target.source)
    paths = shortened(reads, mask)
    return (_NOT_REUSABLE, []) if paths is None else (conditions(target, paths), paths)


def _inputs(target: Target, paths: Iterable[str]) -> Iterator[str]:
    yield from map(os.path.expanduser, paths)
    for word in (*target.arguments, *target.requirements):  # a configuration, script or wheel
        yield from filter(os.path.isfile, {word: 0, word.rpartition("=")[2]: 0})
