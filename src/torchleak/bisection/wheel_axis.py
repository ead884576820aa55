"""Dated builds of torch, such as the nightlies, from a folder or an index."""

import hashlib
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from torchleak.bisection.axis import Axis, PreparedRelease, SharedSetup, within_ends
from torchleak.environments.cache import use_environment
from torchleak.environments.pythons import PREFERRED, by_preference
from torchleak.environments.store import Manifest
from torchleak.environments.wheel_index import list_wheels
from torchleak.measuring.devices import why_unsupported
from torchleak.measuring.request import Request
from torchleak.releases.builds import Build, build_version, read_wheel_name, wheel_build
from torchleak.releases.table import version_order
from torchleak.support.errors import Unavailable, UsageError

_DAY = re.compile(r"\.dev(20\d\d)(\d\d)(\d\d)")


class WheelAxis(Axis):
    package = "torch"
    has_pins = False

    def __init__(self, place: str, request: Request, good: str | None, bad: str | None) -> None:
        self._request = request
        self._manifests: dict[str, Manifest] = {}
        self._wheels = _for_one_python(list_wheels(place))
        if not self._wheels:
            raise UsageError(
                "--wheels has no wheel of torch for this platform. Name a folder of them, or an "
                "index as pip's --index-url takes it."
            )
        self.good, self.bad = (None if text is None else self._named(text) for text in (good, bad))
        self.known = _one_line(list(self._wheels), [end for end in (self.good, self.bad) if end])
        self.searched = within_ends(self.known, self.good, self.bad)

    @property
    def commits(self) -> dict[str, str]:
        found = ((version, self._manifests.get(version)) for version in self.known)
        return {version: each.commit for version, each in found if each and each.commit}

    def date_of(self, release: str) -> str | None:
        return "-".join(day.groups()) if (day := _DAY.search(release)) else None

    def revision_of(self, release: str) -> str | None:
        return self.commits.get(release)

    @contextmanager
    def prepare(self, release: str, upcoming: Iterator[str]) -> Iterator[PreparedRelease]:
        request, build = self._request, self._build(release)
        if reason := why_unsupported(request, build):
            raise Unavailable(reason)
        needs = request.target.requirements
        with use_environment(build, request.device, requirements=needs) as interpreter:
            assert interpreter.manifest
            self._manifests[release] = interpreter.manifest
            yield PreparedRelease(build, request)

    def pair(
        self, older: str, newer: str
    ) -> tuple[SharedSetup, PreparedRelease, PreparedRelease] | None:
        first = self._manifests[older]
        numpy = first.packages.get("numpy")
        one, other = (
            PreparedRelease(self._build(release), self._request, numpy=numpy, is_repeat=True)
            for release in (older, newer)
        )
        return SharedSetup(first.python, numpy), one, other

    def _build(self, version: str) -> Build:
        source, pythons = self._wheels[version]
        if "://" in source:  # an index puts the file's hash in the address
            digest = hashlib.sha256(source.rpartition("@")[2].encode()).hexdigest()[:12]
            return Build(version, source, digest, None, pythons)
        try:
            return wheel_build(source)
        except UsageError as error:  # one damaged night is stepped over
            raise Unavailable(str(error)) from None

    def _named(self, text: str) -> str:
        """By its version, with or without the label, by its day, or by its file."""
        name = text.strip()
        with suppress(UsageError):
            name = read_wheel_name(name.rpartition("/")[2])[0]
        version = build_version(name) or ""
        public, day = version.removesuffix("+local"), f".dev{name.replace('-', '')}"
        versions = sorted(self._wheels, key=version_order)
        found = [v for v in versions if v == version] or [
            v for v in versions if _public(v) == public or _public(v).endswith(day)
        ]
        if len(found) == 1:
            return found[0]
        choices = ", ".join(found) or f"they go from {versions[0]} to {versions[-1]}"
        how_many = "several builds" if found else "no build"
        raise UsageError(
            f"{text[:80]!r} names {how_many} of --wheels: {choices}. Name one in full."
        )


def _for_one_python(files: dict[str, str]) -> dict[str, tuple[str, tuple[str, ...]]]:
    """By version. The Python is the one that the most have, so that torch alone differs."""
    by_python: defaultdict[str, dict[str, tuple[str, tuple[str, ...]]]] = defaultdict(dict)
    for name, source in files.items():
        with suppress(UsageError):  # another platform's
            version, pythons = read_wheel_name(name)
            for python in pythons or [PREFERRED]:
                by_python[python][version] = source, pythons
    choices = (by_python[python] for python in by_preference(by_python))
    return max(choices, key=len, default={})


def _one_line(versions: list[str], ends: list[str]) -> list[str]:
    """Oldest first, and of one kind: a change between `+cpu` and `+cu128` is nobody's commit."""
    # Releases are cut from branches of their own, so they do not lie between two nightlies.
    dated = [version for version in versions if _DAY.search(version)]
    versions = dated if dated and set(ends) <= set(dated) else versions
    kinds = Counter(map(_kind, versions))
    wanted = set(map(_kind, ends)) or set(kinds)
    if len(wanted) > 1:
        named = ", ".join(f"+{kind}" if kind else "unlabelled" for kind in sorted(wanted))
        raise UsageError(
            f"--wheels has builds of several kinds ({named}), and a search keeps to one. Name "
            "--good or --bad in full, and both of the same kind."
        )
    versions = [version for version in versions if _kind(version) in wanted]
    if len(set(map(_public, versions))) < len(versions):
        raise UsageError(
            "the builds of --wheels differ only after the + of their versions, which does not put "
            "them in order. Give each a dated version, such as 2.17.0.dev20270104."
        )
    return sorted(versions, key=version_order)


def _public(version: str) -> str:
    return version.partition("+")[0]


def _kind(version: str) -> str:
    """Its label, apart from a commit's name."""
    parts = version.partition("+")[2].split(".")
    return ".".join(part for part in parts if not re.fullmatch(r"(git|g)?[0-9a-f]{6,}", part))
