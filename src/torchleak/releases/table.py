"""The official torch releases, as `scripts/refresh_releases.py` last saw them."""

import json
import os
import platform
import re
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from packaging.version import Version

TABLE_FILE = Path(__file__).with_name("releases.json")


@dataclass(frozen=True)
class Release:
    version: str
    date: str
    pythons: Mapping[str, list[str]]
    """For each platform, such as `linux-x86_64`, the Pythons that have a wheel."""
    oldest_systems: Mapping[str, str] = field(default_factory=dict)
    """For each platform, the version of macOS or of glibc that its wheels' tags ask for."""


def is_release(text: str) -> bool:
    return bool(re.fullmatch(r"[0-9]{1,4}\.[0-9]{1,4}\.[0-9]{1,4}", text))


def version_key(version: str) -> tuple[int, ...]:
    """The numbers that it begins with: `2.17.0rc1` gives those of 2.17.0."""
    numbers = re.match(r"[0-9]+(\.[0-9]+)*", version)
    return tuple(map(int, numbers[0].split("."))) if numbers else ()


def version_order(version: str) -> "Version":
    """Sorts builds among releases: a nightly, a candidate, the release, then its `+cpu`."""
    from packaging.version import Version  # slow to import, seldom needed

    return Version(version)


def this_platform() -> str:
    system = "macos" if sys.platform == "darwin" else sys.platform
    return f"{system}-{platform.machine().lower()}"


def _this_system() -> tuple[str, str]:
    """What a wheel's tag is held against, and its version where that can be told."""
    if this_platform().startswith("macos"):
        # A Python that was built for an old macOS is told that every later one is 10.16.
        version = platform.mac_ver()[0]
        return "macOS", "" if version == "10.16" else version
    with suppress(ValueError, OSError):
        return "glibc", (os.confstr("CS_GNU_LIBC_VERSION") or "").partition(" ")[2]
    return "glibc", ""


def why_system_is_too_old(version: str) -> str | None:
    release, (name, have) = _by_version().get(version), _this_system()
    needed = release.oldest_systems.get(this_platform()) if release else None
    if needed and have and (*version_key(have), 0) < version_key(needed):
        return f"torch {version} needs {name} {needed} or later, and this machine has {have}"
    return None


def all_releases() -> list[Release]:
    """Every release on any platform, oldest version first."""
    return list(_by_version().values())


def available_versions() -> list[str]:
    """The releases with a wheel that installs on this machine, oldest first."""
    here = this_platform()
    versions = (release.version for release in all_releases() if here in release.pythons)
    return [version for version in versions if not why_system_is_too_old(version)]


def newest() -> str:
    """The newest release with a wheel for this platform."""
    return (available_versions() or list(_by_version()))[-1]


def release_date(version: str) -> str | None:
    release = _by_version().get(version)
    return release.date if release else None


def wheel_pythons(version: str) -> list[str]:
    """The Pythons with a wheel here. One newer than the table is taken to be like its last."""
    release = _by_version().get(version) or _by_version()[newest()]
    return release.pythons.get(this_platform(), [])


@cache
def _by_version() -> dict[str, Release]:
    releases = [Release(**row) for row in json.loads(TABLE_FILE.read_bytes())]
    releases.sort(key=lambda release: version_key(release.version))
    return {release.version: release for release in releases}
