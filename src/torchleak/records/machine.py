"""This machine's name in results/: its platform and a random id, never its host name."""

import contextlib
import hashlib
import os
import platform
import re
import secrets
import uuid

import platformdirs
from filelock import FileLock

from torchleak.support.errors import UsageError
from torchleak.support.files import write_atomically

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}")


def machine_name(chosen: str | None = None, *, create: bool = True) -> str:
    """`chosen` is `--machine`; TORCHLEAK_MACHINE does the same for stock asv.

    Without `create` nothing is written, and a machine that never measured has no lasting name.
    """
    name = chosen_name(chosen)
    if not name:
        return f"{platform.system().lower()}-{platform.machine()}-{_machine_id(create)}"
    if not _NAME.fullmatch(name):
        raise UsageError(
            f"{name!r} cannot name a machine: use up to 64 letters, digits, dots, dashes and "
            "underscores, starting with a letter or digit"
        )
    return name


def chosen_name(option: str | None) -> str | None:
    return option or os.environ.get("TORCHLEAK_MACHINE")


def operating_system() -> str:
    """What bears on memory: macOS ships the GPU framework, and on Linux the C library allocates."""
    if platform.system() == "Darwin":
        return f"macOS {platform.mac_ver()[0]}"
    libc = ""
    with contextlib.suppress(ValueError, OSError):
        libc = os.confstr("CS_GNU_LIBC_VERSION") or ""
    return f"{platform.system()} {libc}".strip()


def _machine_id(create: bool) -> str:
    # Not in the cache, which people move and empty.
    path = platformdirs.user_state_path("torchleak") / "machine-id"
    try:
        if not create:
            return path.read_text(errors="replace")
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock")):
            if not path.exists() or not re.fullmatch(rb"[0-9a-f]{6}", path.read_bytes()):
                write_atomically(path, secrets.token_hex(3).encode())
            return path.read_text()
    except OSError:  # a read-only home
        return hashlib.sha256(str(uuid.getnode()).encode()).hexdigest()[:6]
