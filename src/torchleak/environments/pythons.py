"""Finding a Python that a release has a wheel for."""

import os
import sys
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from torchleak.environments.installer import run_uv
from torchleak.releases.builds import Build
from torchleak.releases.table import (
    newest,
    this_platform,
    version_key,
    wheel_pythons,
    why_system_is_too_old,
)
from torchleak.support.errors import Unavailable
from torchleak.support.paths import cache_dir
from torchleak.support.progress import log

# The one Python that spans the most releases, so that neighbours differ in torch alone.
PREFERRED = "3.11"
_OLDEST_MEASURABLE = (3, 8)
_SECONDS = 120


def choose_python(version: str | Build, wanted: str | None = None) -> tuple[str, Path]:
    """The minor version and path of the Python to install this torch on."""
    if isinstance(version, Build):
        minors = by_preference(version.pythons or [wanted or PREFERRED])
    elif cause := why_system_is_too_old(version):
        raise Unavailable(f"{cause}. The newest release that installs here is {newest()}.")
    else:
        minors = by_preference(wheel_pythons(version))
    if not minors:
        raise Unavailable(
            f"torch {version} has no wheel for {this_platform()}. Choose another release."
        )
    if wanted and wanted not in minors:
        raise Unavailable(
            f"torch {version} has no wheel for Python {wanted}. Use {' or '.join(minors)}."
        )
    minors = [wanted] if wanted else minors
    for minor in minors:
        if path := find_python(minor) or (_download(minor) if minor == PREFERRED else None):
            return minor, path
    if path := _download(minors[0]):
        return minors[0], path
    raise Unavailable(
        f"torch {version} needs Python {' or '.join(minors)}; none is installed, and uv could not "
        "download one. Install one (with pyenv, conda or the system's packages) and put it on PATH."
    )


def by_preference(minors: Iterable[str]) -> list[str]:
    """Nearest to the preferred Python first; of two as near, the newer."""
    preferred = version_key(PREFERRED)[1]
    usable = [minor for minor in minors if version_key(minor) >= _OLDEST_MEASURABLE]
    usable.sort(key=version_key, reverse=True)
    return sorted(usable, key=lambda minor: abs(version_key(minor)[1] - preferred))


def find_python(minor: str) -> Path | None:
    """An installed CPython of this minor version: the one that runs us, else the first on PATH."""
    home = Path.home()
    # uv sees only the active version of a version manager.
    stores = (
        Path(os.environ.get("PYENV_ROOT") or home / ".pyenv") / "versions",
        cache_dir() / "pythons",
        Path(os.environ.get("XDG_DATA_HOME") or home / ".local/share") / "mise/installs/python",
        home / ".asdf/installs/python",
        Path("/Library/Frameworks/Python.framework/Versions"),
        Path("/opt/homebrew/opt"),
    )
    inactive = (p for store in stores for p in sorted(store.glob(f"*/bin/python{minor}"))[::-1])
    folders = [Path(sys.base_prefix, "bin"), *os.get_exec_path(), *(p.parent for p in inactive)]
    found = run_uv(
        *("python", "find", "--system", "--no-project", "--no-config"),
        f"cpython-{minor}-{this_platform()}".replace("arm64", "aarch64"),
        variables={"PATH": os.pathsep.join(map(str, folders)), "UV_PYTHON_PREFERENCE": "system"},
        timeout=_SECONDS,
    )
    return None if found.returncode else Path(found.stdout.strip()).resolve()


@cache
def _download(minor: str) -> Path | None:
    log.info(f"Python {minor} is not installed; trying to download it")
    run_uv(
        *("python", "install", "--no-bin", "--install-dir", cache_dir() / "pythons", minor),
        timeout=_SECONDS,
    )
    return find_python(minor)
