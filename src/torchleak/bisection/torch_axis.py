"""The releases of torch, each in an environment of its own."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from torchleak.bisection.axis import Axis, PreparedRelease, SharedSetup, within_ends
from torchleak.environments.cache import common_setup, installed_versions, use_environment
from torchleak.environments.prefetching import Prefetcher
from torchleak.environments.versions import released_versions
from torchleak.measuring.devices import why_unsupported
from torchleak.measuring.request import Request
from torchleak.releases.table import available_versions, release_date, version_key, wheel_pythons
from torchleak.support.errors import Unavailable

# The first release with a lean install and a Python 3.11 wheel.
OLDEST_BY_DEFAULT = "1.13.0"


def releases_to_search(
    chosen: Sequence[str] | None, good: str | None, bad: str | None
) -> list[str]:
    """`chosen` is what `--torch` selects. `good` and `bad` are always among the result."""
    told = list(filter(None, (good, bad)))
    releases = sorted({*(chosen or available_versions()), *told}, key=version_key)
    if chosen or len(told) == 2:
        return within_ends(releases, good, bad)
    oldest = min(map(version_key, [OLDEST_BY_DEFAULT, *told]))
    if not (releases := [release for release in releases if version_key(release) >= oldest]):
        raise Unavailable("no torch release is known for this platform; name some with --torch")
    return releases


def is_on_index(release: str) -> bool:
    with suppress(Unavailable):
        return any(release in released_versions("torch", p) for p in wheel_pythons(release)[-1:])
    return release in installed_versions()


class TorchAxis(Axis):
    package = "torch"

    def __init__(self, request: Request, releases: Sequence[str]) -> None:
        self._request = request
        self._prefetcher = Prefetcher(request.device)
        self.known = sorted({*available_versions(), *releases}, key=version_key)

    def close(self) -> None:
        self._prefetcher.close()

    def date_of(self, release: str) -> str | None:
        return release_date(release)

    def revision_of(self, release: str) -> str | None:
        return f"v{release}"

    def may_run(self, release: str) -> bool:
        return not why_unsupported(self._request, release)

    def installed(self) -> frozenset[str]:
        return frozenset(installed_versions(self._request.device))

    def foreseen(self, release: str) -> PreparedRelease | None:
        return (
            None if self._request.target.requirements else PreparedRelease(release, self._request)
        )

    @contextmanager
    def prepare(self, release: str, upcoming: Iterator[str]) -> Iterator[PreparedRelease]:
        """The next install starts only when this release's own is over."""
        request = self._request
        if reason := why_unsupported(request, release):
            raise Unavailable(reason)
        if release != self._prefetcher.release and release not in self.installed():
            self._prefetcher.close()  # a wrong guess must not share the download's speed
        with use_environment(release, request.device, requirements=request.target.requirements):
            if guess := next(upcoming, None):
                self._prefetcher.fetch(guess)
            yield PreparedRelease(release, request)

    def pair(
        self, older: str, newer: str
    ) -> tuple[SharedSetup, PreparedRelease, PreparedRelease] | None:
        self._prefetcher.close()
        if not (setup := common_setup(older, newer)):
            return None
        one, other = (PreparedRelease(release, self._request, *setup) for release in (older, newer))
        return SharedSetup(*setup), one, other
