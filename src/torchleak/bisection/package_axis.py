"""The releases of another package, each installed beside one torch that never changes."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from importlib.machinery import PathFinder

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from torchleak.bisection.axis import Axis, PreparedRelease, SharedSetup, within_ends
from torchleak.environments import extras
from torchleak.environments.companions import domain_libraries
from torchleak.environments.interpreter import Interpreter
from torchleak.environments.versions import released_versions
from torchleak.measuring.measurer import Measurer, Torch
from torchleak.measuring.request import Request
from torchleak.support.errors import Unavailable, UsageError
from torchleak.support.progress import log
from torchleak.targets.target import Target

Packages = Mapping[str, extras.Package]


def parse_package(text: str) -> Requirement:
    """A name, perhaps with extras and with bounds on the releases to search."""
    with suppress(InvalidRequirement):
        if not (wanted := Requirement(text)).url and not wanted.marker:
            wanted.name = canonicalize_name(wanted.name)
            return wanted
    raise UsageError(f"--package {text[:100]!r} is not a name; write it like tqdm or 'tqdm>=4.60'")


@contextmanager
def open_package_axis(
    wanted: Requirement, torch: Torch, request: Request
) -> Iterator["PackageAxis"]:
    if wanted.name in domain_libraries("2.0.0"):
        raise UsageError(
            f"each release of {wanted.name} goes with one of torch; leave out --package, "
            f"and add --with {wanted.name}"
        )
    if own := _own_copy(wanted.name, request.target):
        log.warning(
            f"{own} may be imported in place of each release of {wanted.name}. "
            "If so, run a copy of the program from another folder, without PYTHONPATH."
        )
    with Measurer(torch) as measurer:
        yield PackageAxis(wanted, torch, request, measurer.interpreter(_needing(request, ())))


class PackageAxis(Axis):
    """The first version that is met of every other package is kept, wherever a release allows."""

    def __init__(
        self, wanted: Requirement, torch: Torch, request: Request, bare: Interpreter
    ) -> None:
        self.package = wanted.name
        self._bounds = wanted.specifier
        self._torch, self._request, self._bare = torch, request, bare
        texts = request.target.requirements
        named = list(zip(texts, extras.parse_requirements(texts), strict=True))
        self._others = {t: canonicalize_name(r.name) for t, r in named if not self._is_own(r)}
        self._features = wanted.extras.union(*(r.extras for _, r in named if self._is_own(r)))
        self._contents = extras.read_torch_contents(bare)
        self._held: dict[str, extras.Package] = {}
        self._needs: dict[str, Packages] = {}
        self.held_torch = self._contents.packages["torch"].version
        self.known = released_versions(self.package, self._contents.python)
        if not self.known:
            raise UsageError(
                f"your indexes have no release of {self.package} for Python "
                f"{self._contents.python}; check its name, and pip's or uv's index settings"
            )

    def release_named(self, text: str) -> str:
        if text == "latest":
            return self.known[-1]
        try:
            version = Version(text.removeprefix("=="))
        except InvalidVersion:
            raise UsageError(
                f"{text[:60]!r} is not a version of {self.package}; write it like {self.known[-1]}"
            ) from None
        older = [release for release in self.known if Version(release) <= version]
        if older and Version(older[-1]) == Version(version.public):
            return older[-1]
        raise UsageError(
            f"your indexes have no {self.package} {version} for Python {self._contents.python}, "
            "or it is yanked or a pre-release. Nearest: "
            + " and ".join([*older[-1:], *self.known[len(older) :][:1]])
        )

    def releases_to_search(self, good: str | None, bad: str | None) -> list[str]:
        chosen = [r for r in self.known if r in self._bounds or r in (good, bad)]
        if not chosen:
            raise UsageError(
                f"no release of {self.package} matches {self._bounds}; they go from "
                f"{self.known[0]} to {self.known[-1]}"
            )
        return within_ends(chosen, good, bad)

    @contextmanager
    def prepare(self, release: str, upcoming: Iterator[str]) -> Iterator[PreparedRelease]:
        self._needs[release] = needs = self._resolve(release, {})
        self._held = {**needs, **self._held}
        yield self._candidate(release, needs)

    def pair(
        self, older: str, newer: str
    ) -> tuple[SharedSetup, PreparedRelease, PreparedRelease] | None:
        """A fault that came with a dependency is not to be blamed on the release."""
        needs = {release: self._needs[release] for release in (older, newer)}
        for release, other in ((older, newer), (newer, older)):
            if _differing(*needs.values()):
                with suppress(Unavailable):
                    needs[release] = self._resolve(release, {**needs[release], **needs[other]})
        one, two = (replace(self._candidate(*side), is_repeat=True) for side in needs.items())
        return SharedSetup(differing=_differing(*needs.values())), one, two

    @property
    def _usual(self) -> Packages:
        """The interpreter's own, unless --with has asked for another."""
        own, named = self._contents.packages, self._others.values()
        return {**own, **{n: p for n, p in self._held.items() if n not in own or n in named}}

    def _is_own(self, requirement: Requirement) -> bool:
        return canonicalize_name(requirement.name) == self.package

    def _requirements(self, release: str) -> list[str]:
        return [f"{self.package}[{','.join(sorted(self._features))}]=={release}", *self._others]

    def _resolve(self, release: str, preferred: Packages) -> Packages:
        contents = replace(self._contents, packages={**self._usual, **preferred})
        needs = extras.resolve(self._bare, contents, self._requirements(release))
        return {name: found for name, found in needs.items() if name not in (self.package, "torch")}

    def _candidate(self, release: str, needs: Packages) -> PreparedRelease:
        own = self._contents.packages
        versions = {name: package.version for name, package in sorted(needs.items())}
        pins = [f"{n}=={v}" for n, v in versions.items() if n not in own or own[n].version != v]
        usual = self._usual
        moved = {name: (usual[name].version, versions[name]) for name in _differing(usual, needs)}
        request = _needing(self._request, [*self._requirements(release), *pins])
        return PreparedRelease(self._torch, request, moved=moved)


def _own_copy(package: str, target: Target) -> str | None:
    """A copy that Python would import first, as in the package's own checkout."""
    folder = target.path if target.kind == "command" else target.path.parent
    folders = [str(folder), *filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))]
    found = PathFinder.find_spec(package.replace("-", "_"), folders)
    return found.origin if found else None


def _differing(one: Packages, other: Packages) -> list[str]:
    return sorted(n for n in one.keys() & other.keys() if one[n].version != other[n].version)


def _needing(request: Request, requirements: Sequence[str]) -> Request:
    return replace(request, target=replace(request.target, requirements=tuple(requirements)))
