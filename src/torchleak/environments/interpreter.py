"""A Python that has torch, ready to be measured."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from torchleak.environments.store import Manifest
from torchleak.releases.table import version_key

Install = Literal["lean", "full", "external"]


@dataclass(frozen=True)
class Interpreter:
    executable: Path
    build: Install = "external"
    release: str | None = None
    """The version that torchleak installed here; None for a user's own interpreter."""
    environment: Mapping[str, str] = field(default_factory=dict)
    """Variables that it must be started with."""
    package_dirs: tuple[Path, ...] = ()
    """Folders of extra packages, appended to `sys.path` so that they never shadow its torch."""
    extras: Mapping[str, str] = field(default_factory=dict)
    """The version of each package in those folders."""
    manifest: Manifest | None = field(default=None, compare=False)


def loader_variables(release: str) -> dict[str, str]:
    """Old releases ask for an executable stack, which glibc from 2.41 grants only when told to."""
    if version_key(release) >= (2,):
        return {}
    tunables = filter(None, ("glibc.rtld.execstack=2", os.environ.get("GLIBC_TUNABLES")))
    return {"GLIBC_TUNABLES": ":".join(tunables)}
