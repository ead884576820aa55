"""Installs a release in the background, in a process so that a wrong guess can be dropped."""

import contextlib
import subprocess
import sys

from torchleak.environments.processes import tethered

# `-c` puts the current folder on the path, where a user's file could shadow a module.
_ENTRY = (
    "import sys; sys.path[:] = filter(None, sys.path); "
    "from torchleak.environments.cache import prefetch; prefetch(*sys.argv[1:])"
)


class Prefetcher:
    """One release at a time. The cache's locks make whoever needs it wait for the same install."""

    def __init__(self, device: str) -> None:
        self._device, self._held = device, contextlib.ExitStack()
        self._process: subprocess.Popen[str] | None = None
        self.release: str | None = None

    def fetch(self, release: str) -> None:
        if release != self.release:
            self.close()
            with contextlib.suppress(OSError):  # the release is then merely installed later
                command = [sys.executable, "-c", _ENTRY, release, self._device]
                self._process, self.release = self._held.enter_context(tethered(command)), release

    def wait(self) -> None:
        if self._process:
            self._process.communicate()

    def close(self) -> None:
        """The cache clears away a half-made environment by itself."""
        self._process = self.release = None
        self._held.close()
