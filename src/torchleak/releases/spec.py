"""Reading which releases the user means. A release is always three plain numbers."""

import os
import re

from torchleak.releases.builds import Build, names_a_wheel, wheel_build
from torchleak.releases.table import (
    all_releases,
    available_versions,
    newest,
    this_platform,
    version_key,
)
from torchleak.support.errors import UsageError

_NUMBER = "(0|[1-9][0-9]{0,3})"
_VERSION = re.compile(rf"(?:==\s*)?v?{_NUMBER}\.{_NUMBER}(?:\.{_NUMBER})?")
_COMPARISON = re.compile(r"(~=|==|!=|<=|>=|<|>)?\s*v?([0-9]{1,4}(?:\.[0-9]{1,4}){0,2}(?:\.\*)?)")
_FORMS = "2.5.1, 2.5, a comma list, 2.1..2.6, '>=2.1,<2.6', latest or all"


def parse_version(text: str) -> str:
    """Exactly one release: `2.5.1`, `v2.5.1`, `2.5` (its newest patch) or `latest`."""
    return _named_by(text, "2.5.1, 2.5 or latest")[-1]


def parse_torch(text: str) -> str | Build:
    """One release, or a wheel."""
    return wheel_build(text) if names_a_wheel(text) else parse_version(text)


def parse_torches(text: str) -> list[str | Build]:
    """A SPEC in which items may be wheels. Those come last."""
    is_one_wheel = names_a_wheel(text) and os.path.isfile(text)  # its folder may have a comma
    items = [text] if is_one_wheel else text.split(",")
    wheels = [wheel_build(item) for item in items if names_a_wheel(item)]
    rest = ",".join(item for item in items if not names_a_wheel(item))
    return [*(parse_spec(rest) if rest.strip(", ") or not wheels else ()), *wheels]


def parse_spec(text: str) -> list[str]:
    """The releases that a SPEC selects, oldest first.

    Items add up, except that the comparisons together make one range, as they do for pip, and that
    `!=` takes a release out of everything else.
    """
    items = [item.strip().lower() for item in text.split(",") if item.strip()]
    if not items:
        raise UsageError(f"no release was named. Write {_FORMS}.")
    chosen: set[str] = set()
    bounds, exclusions = [], []
    for item in items:
        if item == "all":
            chosen.update(available_versions())
        elif ".." in item:
            chosen.update(_range(item))
        elif item.startswith("!="):
            exclusions.append(item)
        elif item.startswith(("<", ">", "~=")):
            bounds.append(item)
        elif item.endswith(".*"):
            chosen.update(_matching([item], available_versions()))
        else:
            chosen.add(_named_by(item, _FORMS)[-1])
    if bounds or len(exclusions) == len(items):
        chosen.update(_matching(bounds, available_versions()))
    versions = _matching(exclusions, sorted(chosen, key=version_key))
    if not versions:
        releases = all_releases()
        raise UsageError(
            f"no release for {this_platform()} matches {_quoted(text)}. Known releases go from "
            f"{releases[0].version} to {releases[-1].version}; name a newer one in full."
        )
    return versions


def _range(item: str) -> list[str]:
    start, _, end = (part.strip() for part in item.partition(".."))
    known = [release.version for release in all_releases()]
    first = _named_by(start, _FORMS)[0] if start else known[0]
    last = _named_by(end, _FORMS)[-1] if end else max(known[-1], first, key=version_key)
    if version_key(first) > version_key(last):
        raise UsageError(f"the range {item} runs backwards. Write {end}..{start}.")
    beyond_table = [version for version in (first, last) if version not in known]
    return [
        version
        for version in available_versions() + beyond_table
        if version_key(first) <= version_key(version) <= version_key(last)
    ]


def _matching(comparisons: list[str], versions: list[str]) -> list[str]:
    if not comparisons:
        return versions
    from packaging.specifiers import InvalidSpecifier, Specifier  # slow to import, seldom needed

    for comparison in comparisons:
        match = _COMPARISON.fullmatch(comparison)
        try:
            specifier = Specifier(f"{match[1] or '=='}{match[2]}" if match else "")
        except InvalidSpecifier:
            raise UsageError(f"cannot read {_quoted(comparison)}. Write {_FORMS}.") from None
        versions = list(specifier.filter(versions))
    return versions


def _named_by(text: str, forms: str) -> list[str]:
    """The one release that `2.5.1` names, or every patch of `2.5`."""
    name = text.strip().lower()
    if name == "latest":
        return [newest()]
    match = _VERSION.fullmatch(name)
    if not match:
        if re.match(r"v?[0-9.]+(\+|a[0-9]|rc[0-9]|dev)", name):
            raise UsageError(
                f"{_quoted(text)} is not an official release. For another build, give its wheel "
                "to --torch, or its interpreter to --python."
            )
        raise UsageError(f"{_quoted(text)} is not a torch release. Write {forms}.")
    numbers = tuple(int(part) for part in match.groups() if part)
    known = [release.version for release in all_releases()]
    named = [version for version in known if version_key(version)[: len(numbers)] == numbers]
    if named:
        return [version for version in available_versions() if version in named] or named
    in_full = (*numbers, 0)[:3]
    if in_full > version_key(known[-1]):
        return [".".join(map(str, in_full))]
    shown = ".".join(map(str, numbers))
    older = [version for version in known if version_key(version) < in_full]
    if not older:
        raise UsageError(f"torch {shown} is too old: the oldest supported release is {known[0]}.")
    raise UsageError(
        f"torch {shown} was never released. The nearest are {older[-1]} and {known[len(older)]}."
    )


def _quoted(text: str) -> str:
    return repr(text if len(text) <= 60 else text[:60] + "...")
