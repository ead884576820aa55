"""A file as it was: its attributes and its content, read and written back."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import shutil
import stat
import sys
from typing import Callable, Iterator, Mapping, NamedTuple

_BLOCK = 1 << 20
_FICLONE = 0x40049409
_SHARE_OF_FREE_SPACE = 0.9


class Original(NamedTuple):
    mode: int
    device: int
    number: int
    size: int
    owner: int
    group: int
    accessed: int
    modified: int
    target: str
    """Of a symbolic link."""
    extended: Mapping[str, str | None]
    """Extended attributes, which hold access lists too, in hexadecimal. None if unreadable."""

    @property
    def inode(self) -> str:
        return f"{self.device}:{self.number}"


def look_at(path: str) -> os.stat_result | None:
    try:
        return os.lstat(path)
    except (OSError, ValueError):
        return None


def inode_of(status: os.stat_result) -> str:
    return f"{status.st_dev}:{status.st_ino}"


def describe(path: str, status: os.stat_result) -> Original:
    return Original(
        *(status.st_mode, status.st_dev, status.st_ino, status.st_size),
        *(status.st_uid, status.st_gid, status.st_atime_ns, status.st_mtime_ns),
        target=os.readlink(path) if stat.S_ISLNK(status.st_mode) else "",
        extended=_extended_attributes(path),
    )


def set_attributes(path: str, original: Original) -> bool:
    """Whether any differed. Some only a file's owner may set, and some a file system lacks."""
    now = describe(path, os.lstat(path))
    with contextlib.suppress(PermissionError):
        if (now.owner, now.group) != (original.owner, original.group):
            os.chown(path, original.owner, original.group, follow_symlinks=False)
    if sys.platform == "linux" and now.extended != original.extended:
        with contextlib.suppress(PermissionError):
            allow_owner(path, stat.S_IWUSR)
        for name in {*now.extended, *original.extended}:
            with contextlib.suppress(OSError):
                if name not in original.extended:
                    os.removexattr(path, name, follow_symlinks=False)
                elif (value := original.extended[name]) is not None:
                    os.setxattr(path, name, bytes.fromhex(value), follow_symlinks=False)
    with contextlib.suppress(PermissionError):
        if os.lstat(path).st_mode != original.mode and not stat.S_ISLNK(original.mode):
            os.chmod(path, stat.S_IMODE(original.mode))
    with contextlib.suppress(PermissionError):
        if now.modified != original.modified:
            os.utime(path, ns=(original.accessed, original.modified), follow_symlinks=False)
    return any(
        getattr(now, name) != getattr(original, name)
        for name in ("mode", "owner", "group", "extended", "modified")
    )


def allow_owner(path: str, rights: int) -> None:
    mode = os.lstat(path).st_mode
    if not stat.S_ISLNK(mode) and not os.access(path, rights >> 6):
        os.chmod(path, mode | rights)


def copy_content(source: str, copy: str, on_block: Callable[[], object] = lambda: None) -> None:
    """Holes stay holes, and a file system that can share blocks does."""
    with open(source, "rb", buffering=0) as old:
        descriptor = os.open(copy, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        try:
            with open(descriptor, "wb") as new:
                if sys.platform == "linux":
                    with contextlib.suppress(OSError):
                        fcntl.ioctl(new, _FICLONE, old.fileno())
                        return
                status = os.fstat(old.fileno())
                needed = min(status.st_size, status.st_blocks * 512)
                if needed > _SHARE_OF_FREE_SPACE * shutil.disk_usage(copy).free:
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
                new.truncate(status.st_size)
                for offset in _blocks_with_data(old.fileno()):
                    new.seek(offset)
                    new.write(os.pread(old.fileno(), _BLOCK, offset))
                    on_block()
        except BaseException:
            with contextlib.suppress(OSError):
                os.unlink(copy)
            raise


def differences(copy: str, path: str, size: int) -> Iterator[tuple[int, bytes]]:
    """The blocks of the copy's first `size` bytes that the file lacks, with their offsets."""
    with open(copy, "rb", buffering=0) as old, open(path, "rb", buffering=0) as new:
        offsets = {*_blocks_with_data(old.fileno()), *_blocks_with_data(new.fileno())}
        for offset in sorted(each for each in offsets if each < size):
            block = os.pread(old.fileno(), min(_BLOCK, size - offset), offset)
            if block != os.pread(new.fileno(), len(block), offset):
                yield offset, block


def write_back(copy: str | None, path: str, size: int, on_block: Callable[[], object]) -> None:
    """In place, so that other names of the file, and whoever has it open, get it back too."""
    with open(path, "r+b") as file:
        file.truncate(size)
        for offset, block in differences(copy, path, size) if copy else ():
            file.seek(offset)
            file.write(block)
            file.flush()
            on_block()


def _blocks_with_data(descriptor: int) -> Iterator[int]:
    offset, size = 0, os.fstat(descriptor).st_size
    while offset < size:
        try:
            offset = os.lseek(descriptor, offset, os.SEEK_DATA) // _BLOCK * _BLOCK
        except OSError as error:
            if error.errno == errno.ENXIO:  # only a hole is left
                return
        yield offset
        offset += _BLOCK


def _extended_attributes(path: str) -> dict[str, str | None]:
    found: dict[str, str | None] = {}
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            found = dict.fromkeys(os.listxattr(path, follow_symlinks=False))
        for name in found:
            with contextlib.suppress(OSError):
                found[name] = os.getxattr(path, name, follow_symlinks=False).hex()
    return found
