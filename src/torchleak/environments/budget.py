"""Keeping the cache within its disk budget."""

import math
import os
from collections import Counter
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path

from torchleak.environments import store
from torchleak.environments.store import CacheEntry
from torchleak.support.errors import UsageError

DEFAULT_GB = 20
# Below this share of the budget, downloads are worth more than the room that they take.
_DOWNLOADS_SHARE = 0.05


def budget_bytes() -> int:
    text = os.environ.get("TORCHLEAK_CACHE_GB") or str(DEFAULT_GB)
    with suppress(ValueError):
        if 0 <= (size := float(text) * 1e9) < math.inf:
            return int(size)
    raise UsageError(f"TORCHLEAK_CACHE_GB is {text!r}. Set it to a number of GB, such as 20.")


class DiskUsage:
    """Disk space of some folders, a file with several hard links counted once."""

    def __init__(self, folders: Iterable[Path]) -> None:
        self._files = {folder: _file_sizes(folder) for folder in folders}
        self._holders = Counter(inode for files in self._files.values() for inode in files)
        everything = {inode: n for files in self._files.values() for inode, n in files.items()}
        self.total = sum(everything.values())

    def size(self, folder: Path) -> int:
        return sum(self._files.get(folder, {}).values())

    def unshared(self, folder: Path) -> int:
        """What deleting this folder would free."""
        files = self._files.get(folder, {})
        return sum(size for inode, size in files.items() if self._holders[inode] == 1)

    def forget(self, folder: Path) -> None:
        self.total -= self.unshared(folder)
        self._holders.subtract(self._files.pop(folder, {}).keys())


def measure(entries: Iterable[CacheEntry]) -> DiskUsage:
    return DiskUsage([*(entry.folder for entry in entries), store.downloads_dir()])


def shrink_to(budget: int) -> tuple[list[CacheEntry], bool]:
    """Drop what was used least recently. Returns what went, and whether the rest fits.

    The environment used last always stays, or a small budget would mean a download per command.
    """
    built = [e for e in store.entries() if e.manifest() or not e.remove(only_unbuilt=True)]
    usage = measure(built)
    last_environment = [entry for entry in built if entry.kind == "envs"][-1:]
    removed = []
    for entry in built:
        if usage.unshared(store.downloads_dir()) > budget * _DOWNLOADS_SHARE:
            _clear_downloads_if_over(budget, usage)
        if usage.total > budget and entry not in last_environment and entry.remove():
            usage.forget(entry.folder)
            removed.append(entry)
    _clear_downloads_if_over(budget, usage)
    return removed, usage.total <= budget


def prune(versions: Collection[str] | None) -> tuple[list[CacheEntry], list[CacheEntry]]:
    """Remove these releases, or all, and the downloads. Returns what went and what is in use."""
    removed: list[CacheEntry] = []
    busy: list[CacheEntry] = []
    for entry in store.entries():
        manifest = entry.manifest()
        if manifest is None:
            entry.remove(only_unbuilt=True)
        elif versions is None or manifest.torch in versions:
            (removed if entry.remove() else busy).append(entry)
    store.clear_downloads()
    return removed, busy


def _clear_downloads_if_over(budget: int, usage: DiskUsage) -> None:
    if usage.total > budget and store.clear_downloads():
        usage.forget(store.downloads_dir())


def _file_sizes(folder: Path) -> dict[int, int]:
    """Bytes on disk by inode. Files may vanish meanwhile."""
    sizes = {}
    pending = [str(folder)]
    while pending:
        with suppress(OSError), os.scandir(pending.pop()) as children:
            for child in children:
                status = child.stat(follow_symlinks=False)
                sizes[status.st_ino] = status.st_blocks * 512
                if child.is_dir(follow_symlinks=False):
                    pending.append(child.path)
    return sizes
