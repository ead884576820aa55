"""Releases as asv's history. A release's tag is its hash, so nothing needs git.

Another build has a tag too, but is on no branch and in no range.
"""

import re
from collections.abc import Iterable
from datetime import datetime, timezone
from pathlib import Path

from asv.repo import NoSuchNameError, Repo
from asv.util import UserError

from torchleak.releases.builds import Build, build_version, names_a_wheel, wheel_build
from torchleak.releases.spec import parse_torches, parse_version
from torchleak.releases.table import (
    all_releases,
    is_release,
    newest,
    release_date,
    version_key,
    version_order,
)
from torchleak.support.errors import UsageError

BRANCH = "releases"
_NAMES_OF_THE_NEWEST = (None, BRANCH, "HEAD", "main", "master")
_ANCESTOR = re.compile(r"(.+?)(\^+|~[0-9]{0,3})")
_named_builds: dict[str, Build] = {}


def tag_of(release: str) -> str:
    return f"v{release}"


def release_of(tag: str) -> str:
    return tag.removeprefix("v")


def name_build(build: Build) -> str:
    """Its tag, by which `torch_tagged` finds it for the rest of the command."""
    if (first := _named_builds.setdefault(tag_of(build.version), build)).id != build.id:
        raise UserError(
            f"{first.source} and {build.source} are two builds of {build.version}, and only one "
            "can be stored under it. Compare them with `torchleak compare A B TARGET`."
        )
    return tag_of(build.version)


def torch_tagged(tag: str) -> str | Build:
    if tag not in _named_builds and not is_release(release_of(tag)):
        raise UserError(
            f"{release_of(tag)} is no official release, so it cannot be installed by name. Give "
            "its wheel in its place, or its interpreter to --python."
        )
    return _named_builds.get(tag) or release_of(tag)


def timestamp(release: str) -> int:
    """In milliseconds. A release that is newer than the table is put on its last day."""
    day = release_date(release) or max(known.date for known in all_releases())
    return int(datetime.fromisoformat(day).replace(tzinfo=timezone.utc).timestamp() * 1000)


class ReleaseHistory(Repo):  # type: ignore[misc]
    dvcs = "torchleak"
    _default_branch = BRANCH

    def __init__(self, url: str, mirror_path: str) -> None:
        """`url` is the results folder, whose records may know releases that the table lacks."""
        measured = {path.stem for path in Path(url).glob("*/*.jsonl")}
        self._releases = {*filter(is_release, measured), *(r.version for r in all_releases())}
        self._measured = measured | {path.stem for path in Path(url).glob("_own/*/*.jsonl")}

    @classmethod
    def url_match(cls, url: str) -> bool:
        return False

    def pull(self) -> None:
        """The table comes with torchleak."""

    def get_hash_from_name(self, name: str | None) -> str:
        if name in _NAMES_OF_THE_NEWEST or name is None:
            return tag_of(newest())
        if match := _ANCESTOR.fullmatch(name):
            base, suffix = match.groups()
            tag = self.get_hash_from_name(base)
            for _ in range(int(suffix[1:] or 1) if suffix[0] == "~" else len(suffix)):
                tag = self.get_hash_from_parent(tag)
            return tag
        if names_a_wheel(name):
            return name_build(wheel_build(name))
        try:
            release = parse_version(name)
        except UsageError as error:
            if of_build := self._tag_of_build(name):
                return of_build
            raise _UnknownRelease(_in_asvs_terms(error)) from None
        self._releases.add(release)
        return tag_of(release)

    def get_hash_from_parent(self, name: str) -> str:
        tag = self.get_hash_from_name(name)
        own = version_order(release_of(tag))
        earlier = [each for each in self._tags() if version_order(release_of(each)) < own]
        if not earlier:
            raise UserError(f"{tag} is the oldest supported release, so none comes before it.")
        return earlier[-1]

    def get_hashes_from_range(self, spec: str) -> list[str]:
        """Newest first. `A..B` leaves out A, as in git, but one name is that release alone."""
        start, dots, end = spec.partition("..")
        if dots and "," not in spec and not names_a_wheel(spec.removesuffix("^!")):
            first = self.get_hash_from_name(start) if start else None
            last = self.get_hash_from_name(end or None)
            tags = self._tags()
            if not {first or last, last} <= set(tags):
                raise UserError("A range holds only official releases. Add a wheel after a comma.")
            return tags[tags.index(first) + 1 if first else 0 : tags.index(last) + 1][::-1]
        name = spec.removesuffix("^!")
        if name in _NAMES_OF_THE_NEWEST or _ANCESTOR.fullmatch(name) or self._tag_of_build(name):
            return [self.get_hash_from_name(name)]
        try:
            torches = parse_torches(name)[::-1]
        except UsageError as error:
            raise UserError(_in_asvs_terms(error)) from None
        tags = [name_build(t) if isinstance(t, Build) else tag_of(t) for t in torches]
        return list(dict.fromkeys(tags))

    def get_range_spec(self, commit_a: str, commit_b: str) -> str:
        return f"{commit_a}..{commit_b}"

    def get_new_range_spec(self, latest_result: str, branch: str | None = None) -> str:
        return f"{latest_result}..{self._tags()[-1]}"

    def get_branch_commits(self, branch: str | None) -> list[str]:
        return self._tags()[::-1]

    def get_new_branch_commits(self, branches: object, existing: Iterable[str]) -> list[str]:
        """Every gap counts, since a patch release can land behind a newer minor one."""
        measured = set(existing)
        return [tag for tag in reversed(self._tags()) if tag not in measured]

    def get_revisions(self, commits: Iterable[str]) -> dict[str, int]:
        wanted = set(commits)
        self._releases.update(filter(is_release, map(release_of, wanted)))
        return {tag: number for number, tag in enumerate(self._tags()) if tag in wanted}

    def get_tags(self) -> dict[str, str]:
        return {tag: tag for tag in self._tags()}

    def get_name_from_hash(self, commit: str) -> str | None:
        """asv prints it beside the hash, which it cuts too short for a build's version."""
        return None if is_release(release_of(commit)) else release_of(commit)

    def get_date(self, commit: str) -> int:
        return timestamp(release_of(commit))

    def get_date_from_name(self, name: str) -> int:
        return self.get_date(self.get_hash_from_name(name))

    def _tag_of_build(self, name: str) -> str | None:
        version = None if is_release(release_of(name)) else build_version(name)
        is_known = version in self._measured or tag_of(version or "") in _named_builds
        return tag_of(version) if version and is_known else None

    def _tags(self) -> list[str]:
        return [tag_of(release) for release in sorted(self._releases, key=version_key)]


def _in_asvs_terms(error: UsageError) -> str:
    return str(error).replace("its wheel to --torch", "its wheel to `asv run`")


class _UnknownRelease(NoSuchNameError, UserError):  # type: ignore[misc]
    """Some of asv's commands catch the one and some let the other through to be printed."""
