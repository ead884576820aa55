"""The files from which a program may take a secret that it later prints."""

import os
import re
from collections import deque
from collections.abc import Iterator, Sequence
from pathlib import Path

_MOST_FILES, _MOST_NAMES = 64, 2000
_LARGEST_FILE = 256 * 1024  # a larger one holds data, not settings
_FILE = re.compile(
    r"(?<![\w./~-])[\w./~-]{0,200}\.(?:py|ipynb|sh|env|ya?ml|toml|json|ini|cfg|conf)(?![\w.])"
)
_IMPORT = re.compile(r"(?:\bfrom +([\w.]{1,200}) +)?(?:\bimport|(?<!\S)-m) +\(?([\w., ]{1,500})")


def related_files(words: Sequence[str], source: str, folder: Path) -> dict[Path, str]:
    """`.env`, and the scripts, local modules and settings that are named, directly or in turn."""
    names = [".env", *filter(_is_named_file, words), *_names(" ".join(words)), *_names(source)]
    waiting = deque((folder, name) for name in names)
    tried: set[Path] = set()
    found: dict[Path, str] = {}
    while waiting and len(found) < _MOST_FILES and len(tried) < _MOST_NAMES:
        beside, name = waiting.popleft()
        for base in (beside, Path()):
            path = base / os.path.expanduser(name)
            if path not in tried and (text := _read(path)):
                found[path] = text
                if path.suffix != ".json":
                    waiting.extend((path.parent, name) for name in _names(text))
            tried.add(path)
    return found


def _is_named_file(word: str) -> bool:
    """A word of a command may hold spaces, which `_FILE` does not cross."""
    return bool(_FILE.fullmatch(os.path.splitext(word)[1]))


def _names(text: str) -> Iterator[str]:
    yield from _FILE.findall(text)
    for package, members in _IMPORT.findall(text):
        modules = (f"{package}.{member.strip().partition(' ')[0]}" for member in members.split(","))
        for module in (package, *modules):
            if stem := module.replace(".", "/").strip("/"):
                yield from (f"{stem}.py", f"{stem}/__init__.py", f"{stem}/__main__.py")


def _read(path: Path) -> str:
    try:
        if path.is_file() and path.stat().st_size <= _LARGEST_FILE:
            return path.read_text("utf-8-sig", errors="replace")
    except OSError:
        pass
    return ""
