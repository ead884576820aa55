"""Releases as asv's history. A release's tag is its hash, so nothing needs git."""

import re
from collections.abc import Iterable
from datetime import datetime, timezone
from pathlib import Path

from asv.repo import NoSuchNameError, Repo
from asv.util import UserError

from torchleak.releases.spec import parse_spec, parse_version
from torchleak.releases.table import all_releases, is_release, newest, release_date, version_key
from torchleak.support.errors import UsageError

BRANCH = "releases"
_NAMES_OF_THE_NEWEST = (None, BRANCH, "HEAD", "main", "master")
_ANCESTOR = re.compile(r"(.+?)(\^+|~[0-9]{0,3})")


def tag_of(release: str) -> str:
    return f"v{release}"


def release_of(tag: str) -> str:
    return tag.removeprefix("v")


def timestamp(release: str) -> int:
    """In milliseconds. A release that is newer than the table is put on its last day."""
    day = release_date(release) or max(known.date for known in all_releases())
    return int(datetime.fromisoformat(day).replace(tzinfo=timezone.utc).timestamp() * 1000)


class ReleaseHistory(Repo):  # type: ignore[misc]
    dvcs = "torchleak"
    _default_branch = BRANCH

    def __init__(self, url: str, mirror_path: str) -> None:
        """`url` is the results folder, whose records may know releases that the table lacks."""
        measured = {path.stem for path in Path(url).glob("*/*.jsonl") if is_release(path.stem)}
        self._releases = measured | {release.version for release in all_releases()}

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
        try:
            release = parse_version(name)
        except UsageError as error:
            raise _UnknownRelease(str(error)) from None
        self._releases.add(release)
        return tag_of(release)

    def get_hash_from_parent(self, name: str) -> str:
        tag = self.get_hash_from_name(name)
        tags = self._tags()
        if tag == tags[0]:
            raise UserError(f"{tag} is the oldest supported release, so none comes before it.")
        return tags[tags.index(tag) - 1]

    def get_hashes_from_range(self, spec: str) -> list[str]:
        """Newest first. `A..B` leaves out A, as in git, but one name is that release alone."""
        start, dots, end = spec.partition("..")
        if dots and "," not in spec:
            first = self.get_hash_from_name(start) if start else None
            last = self.get_hash_from_name(end or None)
            tags = self._tags()
            return tags[tags.index(first) + 1 if first else 0 : tags.index(last) + 1][::-1]
        name = spec.removesuffix("^!")
        if name in _NAMES_OF_THE_NEWEST or _ANCESTOR.fullmatch(name):
            return [self.get_hash_from_name(name)]
        try:
            return [tag_of(release) for release in reversed(parse_spec(name))]
        except UsageError as error:
            raise UserError(str(error)) from None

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
        self._releases.update(map(release_of, wanted))
        return {tag: number for number, tag in enumerate(self._tags()) if tag in wanted}

    def get_tags(self) -> dict[str, str]:
        return {tag: tag for tag in self._tags()}

    def get_name_from_hash(self, commit: str) -> None:
        """asv would print it beside the hash, which already is the name."""

    def get_date(self, commit: str) -> int:
        return timestamp(release_of(commit))

    def get_date_from_name(self, name: str) -> int:
        return self.get_date(self.get_hash_from_name(name))

    def _tags(self) -> list[str]:
        return [tag_of(release) for release in sorted(self._releases, key=version_key)]


class _UnknownRelease(NoSuchNameError, UserError):  # type: ignore[misc]
    """Some of asv's commands catch the one and some let the other through to be printed."""
