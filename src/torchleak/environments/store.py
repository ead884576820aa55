"""The cache's folders and locks.

An entry is a folder that counts as built once its manifest is there. The manifest is written last
and deleted first, so an interrupted build or removal leaves only something that is built afresh.
The kernel drops a dead process's locks, so `kill -9` leaves none behind.
"""

import errno
import fcntl
import os
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import msgspec

from torchleak.support.errors import Unavailable
from torchleak.support.files import write_atomically
from torchleak.support.paths import cache_dir
from torchleak.support.progress import log

Kind = Literal["envs", "overlays"]

_KINDS: tuple[Kind, ...] = ("envs", "overlays")
_MANIFEST, _DOWNLOADS = "torchleak.json", "torchleak-downloads"
_EXCLUSIVE_IF_FREE = fcntl.LOCK_EX | fcntl.LOCK_NB
_DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@dataclass(frozen=True)
class Manifest:
    torch: str
    python: str
    packages: dict[str, str]
    """The version of each package in this folder."""
    build: str = ""
    shadows: bool = False
    """Whether an overlay replaces packages of the environment under it."""
    reported: str = ""
    """A wheel's `torch.__version__`, which need not be the version in its name."""
    commit: str = ""


@dataclass(frozen=True)
class CacheEntry:
    kind: Kind
    name: str

    @property
    def folder(self) -> Path:
        return cache_dir() / self.kind / self.name

    @property
    def python(self) -> Path:
        return self.folder / "bin" / "python"

    def manifest(self) -> Manifest | None:
        """None unless it is built, and the Python that it was built on is still there."""
        manifest = _read_manifest(self.folder)
        return manifest if self.kind == "overlays" or self.python.exists() else None

    def last_used(self) -> float:
        try:
            return (self.folder / _MANIFEST).stat().st_mtime
        except OSError:
            return 0.0

    def in_use(self) -> bool:
        if not _lock_file(f"{self.name}.use").exists():
            return False
        with _lock(f"{self.name}.use", _EXCLUSIVE_IF_FREE) as locked:
            return not locked

    @contextmanager
    def use(self, what: str, build: Callable[[], Manifest]) -> Iterator[tuple[Manifest, bool]]:
        """Hold it against eviction, built. Also tells whether this call had to build it."""
        if os.path.lexists(self.folder) and not _is_ours(self.folder):
            raise Unavailable(
                f"cannot install {what}: {self.folder} was not written by torchleak. "
                "Set TORCHLEAK_CACHE to another folder."
            )
        with _lock(f"{self.name}.use", fcntl.LOCK_SH):
            manifest = cached = self.manifest()
            if manifest is None:
                with _lock(f"{self.name}.build", fcntl.LOCK_EX, f"Waiting for {what} to install"):
                    manifest = self.manifest() or self._build(what, build)
            self._touch()
            try:
                yield manifest, cached is None
            finally:
                self._touch()

    def remove(self, *, only_unbuilt: bool = False) -> bool:
        """Delete it, unless it is in use. An unbuilt one is what a killed build left."""
        with _lock(f"{self.name}.use", _EXCLUSIVE_IF_FREE) as locked:
            if removes := locked and not (only_unbuilt and self.manifest()):
                self._delete()
            return removes

    def _build(self, what: str, build: Callable[[], Manifest]) -> Manifest:
        try:
            self._delete()
            self.folder.mkdir(parents=True)
            manifest = build()
            write_atomically(self.folder / _MANIFEST, msgspec.json.encode(manifest))
        except BaseException as error:
            self._delete()
            if isinstance(error, OSError):
                raise _unwritable(what, error) from None
            raise
        return manifest

    def _delete(self) -> None:
        with suppress(OSError):
            (self.folder / _MANIFEST).unlink()
        shutil.rmtree(self.folder, ignore_errors=True)

    def _touch(self) -> None:
        now = time.time_ns()  # finer than the time that the kernel would put
        with suppress(OSError):
            os.utime(self.folder / _MANIFEST, ns=(now, now))


def entries() -> list[CacheEntry]:
    """Built or not, least recently used first."""
    found = [
        CacheEntry(kind, folder.name)
        for kind in _KINDS
        for folder in (cache_dir() / kind).glob("*")
        if _is_ours(folder)
    ]
    return sorted(found, key=CacheEntry.last_used)


def downloads_dir() -> Path:
    return cache_dir() / _DOWNLOADS


@contextmanager
def using_downloads() -> Iterator[Path]:
    with _lock(_DOWNLOADS, fcntl.LOCK_SH):
        yield downloads_dir()


def clear_downloads() -> bool:
    """Empty uv's cache, unless an install is reading it. Environments keep their hard links."""
    with _lock(_DOWNLOADS, _EXCLUSIVE_IF_FREE) as locked:
        if locked:
            # Set aside first: uv would trust a half-deleted package.
            discarded = cache_dir() / f"{_DOWNLOADS}.discarded"
            shutil.rmtree(discarded, ignore_errors=True)
            with suppress(FileNotFoundError):
                downloads_dir().rename(discarded)
            shutil.rmtree(discarded, ignore_errors=True)
        return locked


def disk_full(what: str) -> Unavailable:
    return Unavailable(
        f"cannot install {what}: the disk that holds {cache_dir()} is full. Free some space "
        "(`torchleak envs --prune`) or set TORCHLEAK_CACHE to a folder on another disk."
    )


def _unwritable(what: str, error: OSError) -> Unavailable:
    if error.errno in _DISK_FULL:
        return disk_full(what)
    return Unavailable(
        f"cannot install {what}: {error.strerror or error} at {error.filename or cache_dir()}. "
        "Set TORCHLEAK_CACHE to a folder that you can write to."
    )


def _is_ours(folder: Path) -> bool:
    """TORCHLEAK_CACHE may name a folder with an `envs` of its own, such as conda's."""
    return bool(_read_manifest(folder)) or _lock_file(f"{folder.name}.use").exists()


def _read_manifest(folder: Path) -> Manifest | None:
    try:
        return msgspec.json.decode((folder / _MANIFEST).read_bytes(), type=Manifest)
    except (OSError, msgspec.DecodeError):
        return None


def _lock_file(name: str) -> Path:
    return cache_dir() / "locks" / f"{name}.lock"


@contextmanager
def _lock(name: str, mode: int, waiting_notice: str | None = None) -> Iterator[bool]:
    """Gives whether it is held, which is false only with LOCK_NB. filelock has no shared mode."""
    # Lock files are never deleted: two processes could then lock different files of one name.
    with ExitStack() as held:
        try:
            _lock_file(name).parent.mkdir(parents=True, exist_ok=True)
            file = held.enter_context(_lock_file(name).open("a+b"))
        except OSError as error:
            raise _unwritable("into the cache", error) from None
        is_held = True
        try:
            fcntl.flock(file, mode | fcntl.LOCK_NB)
        except BlockingIOError:
            if is_held := not mode & fcntl.LOCK_NB:
                if waiting_notice:
                    log.info(waiting_notice)
                fcntl.flock(file, mode)
        yield is_held
