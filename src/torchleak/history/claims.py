"""What a scenario's report says of a release. None of it was measured here."""

import re
from dataclasses import dataclass
from typing import Literal

from torchleak.releases.table import all_releases, version_key
from torchleak.targets.target import Target

_FIRST_WITH_MPS = (1, 12, 0)


@dataclass(frozen=True)
class Claim:
    target: Target

    @property
    def device(self) -> str:
        return str(self.target.upstream.get("device") or "")

    @property
    def is_about_a_gpu(self) -> bool:
        """Without a link there is no report, and `claim` only says so."""
        upstream = self.target.upstream
        return self.device in ("cuda", "mps") and bool(
            upstream.get("claim") and upstream.get("url")
        )

    def covers(self, release: str) -> Literal["yes", "no", "unknown"]:
        key = version_key(release)
        introduced, fixed = self._release("introduced"), self._release("fixed")
        if self.device == "mps" and key < _FIRST_WITH_MPS:
            return "no"
        if (introduced and key < introduced) or (fixed and key >= fixed):
            return "no"
        return "yes" if introduced or key == self._release("seen") else "unknown"

    @property
    def affected_release(self) -> str | None:
        """The one that it was seen on, or else the newest in its range. None if it names none."""
        if seen := self._release("seen"):
            return ".".join(map(str, seen))
        if not (self._release("introduced") or self._release("fixed")):
            return None
        newest_first = (release.version for release in reversed(all_releases()))
        return next((release for release in newest_first if self.covers(release) != "no"), None)

    def _release(self, key: str) -> tuple[int, ...] | None:
        named = re.match(r"v?(\d+(?:\.\d+){1,2})", str(self.target.upstream.get(key)))
        return (*version_key(named[1]), 0)[:3] if named else None
