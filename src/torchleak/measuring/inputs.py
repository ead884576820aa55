"""The paths that a program read or looked for, as a short list, and what each holds today.

An entry that ends in `/` is a folder that it listed, in `/*.py` one that was searched for modules,
and in `/**` an installed package or the standard library, with everything in it.
"""

import contextlib
import hashlib
import os
import re
import stat
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from torchleak.protocol.jobs import IMPORTERS_MARK
from torchleak.support.masking import Mask
from torchleak.support.text import encodable
from torchleak.support.units import MIB
from torchleak.undo.places import is_under

_MODULES, _EVERYTHING = "/*.py", "/**"
_LARGEST_READ = 4 * MIB
_NOT_IN_A_LIBRARY = ("site-packages", "dist-packages", "__pycache__")
_LIBRARY = re.compile(
    r".*/(?:site|dist)-packages/[^/]+(?=/)|.*/lib(?:64)?/python3[^/]*(?=/(?!\w+-packages))"
)
_IMPORTABLE = (".py", ".pyc", ".so", ".dist-info", "egg-info")


def is_unsure(path: str, started: float, undone: Collection[str]) -> bool:
    """Whether it is unknown what the program got there: from a pipe, or a file changed since."""
    try:
        status = os.stat(path)
    except OSError:
        return False
    if stat.S_ISREG(status.st_mode) and max(status.st_mtime, status.st_ctime) > started:
        return status.st_mtime > started or os.path.realpath(path) not in undone
    return stat.S_ISFIFO(status.st_mode)


def shortened(reads: Iterable[str], mask: Mask) -> list[str] | None:
    """None where they cannot be told without a secret, or somebody's home folder."""
    entries = set(map(_entry_for, reads)) - {""}  # which is the root folder
    # An entry that exists vouches for the folders above it.
    present = (each for each in entries if os.path.exists(each.partition("/*")[0]))
    entries -= {str(above) for each in (*present, os.getcwd()) for above in Path(each).parents}
    paths = set()
    for entry in entries:
        path = _portable(entry)
        if not _may_be_stored(path, mask) and not os.path.lexists(entry.partition("/*")[0]):
            path = _portable(os.path.dirname(entry).rstrip(os.sep) + os.sep)
        if not _may_be_stored(path, mask):
            return None
        paths.add(path)
    return sorted(paths)


def fingerprint(path: str) -> object:
    with contextlib.suppress(OSError):
        if os.path.lexists(path):  # whatever its name may look like
            status = os.stat(path)
            if path.endswith(os.sep):
                return sorted(set(os.listdir(path)) - {"__pycache__"})
            if not stat.S_ISREG(status.st_mode):
                return stat.S_IFMT(status.st_mode)
            if status.st_size > _LARGEST_READ:
                return status.st_ino, status.st_size, status.st_mtime_ns
            return hashlib.sha256(Path(path).read_bytes()).hexdigest()
        if path.endswith(_MODULES):
            with os.scandir(path.removesuffix(_MODULES) or os.sep) as entries:
                return sorted(entry.name for entry in entries if _is_importable(entry))
        if path.endswith(_EVERYTHING):
            return sorted(_all_in(path.removesuffix(_EVERYTHING)))
    return None


def _entry_for(read: str) -> str:
    path, is_search, _ = read.partition(IMPORTERS_MARK)
    if path and not os.path.lexists(path):  # and so it stays while the first missing folder does
        path = path.rstrip(os.sep)
        while (above := os.path.dirname(path)) and not os.path.lexists(above):
            path = above
    elif is_search:
        path = path.rstrip(os.sep) + _MODULES
    if (library := _LIBRARY.match(path)) and os.path.isdir(library[0]):
        inside = path[library.end() :]
        is_linked = os.path.realpath(path) != os.path.realpath(library[0]) + inside.rstrip(os.sep)
        if not is_linked and not any(name in inside for name in _NOT_IN_A_LIBRARY):
            return library[0] + _EVERYTHING
    return path


def _portable(path: str) -> str:
    """From the current folder, or else from `~`."""
    home = os.path.expanduser("~")
    for base, name in ((os.getcwd(), os.curdir), (home, "~"), (os.path.realpath(home), "~")):
        if base.rstrip(os.sep) and is_under(path, [base]):
            return name + path[len(base.rstrip(os.sep)) :]
    return path


def _may_be_stored(path: str, mask: Mask) -> bool:
    is_anothers = path.startswith(os.sep) and mask.homes(path) != path
    return not is_anothers and mask.secrets(path) == path == encodable(path)


def _is_importable(entry: os.DirEntry[str]) -> bool:
    is_package = "." not in entry.name and entry.name != "__pycache__" and entry.is_dir()
    return is_package or entry.name.lower().endswith(_IMPORTABLE)


def _all_in(top: str) -> Iterator[tuple[str, int, int]]:
    for folder, folders, files in os.walk(top):
        folders[:] = (name for name in folders if name not in _NOT_IN_A_LIBRARY)
        yield from ((os.path.join(folder, name), 0, 0) for name in folders)
        for path in (os.path.join(folder, name) for name in files):
            with contextlib.suppress(OSError):
                status = os.stat(path)
                yield path, status.st_size, status.st_mtime_ns
