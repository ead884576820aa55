"""Bring the committed release table up to date with the package index.

python scripts/refresh_releases.py [--index-url URL]
"""

import argparse
import json
import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any
from urllib.request import Request, urlopen

from packaging.utils import parse_wheel_filename
from pip._internal.models.index import PyPI

from torchleak.environments.indexes import pip_settings
from torchleak.releases.table import TABLE_FILE, Release, all_releases, version_key

OLDEST = (1, 8, 0)
PLATFORMS = {
    r"manylinux.*_x86_64": "linux-x86_64",
    r"manylinux.*_aarch64": "linux-aarch64",
    # From macOS 11, installers take only a minor version of 0, so `macosx_11_1` installs nowhere.
    r"macosx_(10_\d+|\d+_0)_x86_64": "macos-x86_64",
    r"macosx_\d+_0_arm64": "macos-arm64",
    r"win_amd64": "windows-x86_64",
}


def releases_from(files: Iterable[Mapping[str, Any]]) -> list[Release]:
    """The final releases among the files of an index page (PEP 691, with PEP 700's dates)."""
    dates: dict[str, list[str]] = defaultdict(list)
    pythons: dict[str, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    systems: dict[str, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    for file in files:
        if file.get("yanked") or not file["filename"].endswith(".whl"):
            continue
        _, parsed, _, tags = parse_wheel_filename(file["filename"])
        version = str(parsed)
        if not re.fullmatch(r"\d+\.\d+\.\d+", version) or parsed.release < OLDEST:
            continue
        dates[version].append(file["upload-time"][:10])
        for tag in tags:
            for pattern, platform in PLATFORMS.items():
                free_threaded = tag.abi.endswith("t")
                if re.fullmatch(pattern, tag.platform) and not free_threaded:
                    pythons[version][platform].add("3." + tag.interpreter[3:])
                    if oldest := _oldest_system(tag.platform):
                        systems[version][platform].add(oldest)
    return [
        Release(
            version,
            min(dates[version]),
            {name: sorted(found, key=version_key) for name, found in sorted(platforms.items())},
            {name: min(found, key=version_key) for name, found in sorted(systems[version].items())},
        )
        for version, platforms in pythons.items()
    ]


def _oldest_system(platform_tag: str) -> str | None:
    """Of macOS or glibc. The tags from before PEP 600 stand for a glibc older than any in use."""
    numbers = re.match(r"(?:macosx|manylinux)_(\d+)_(\d+)_", platform_tag)
    return ".".join(numbers.groups()) if numbers else None


def write_table(releases: Iterable[Release], file: Path) -> None:
    """One release a line, so that a refresh makes a readable diff."""
    in_order = sorted(releases, key=lambda release: version_key(release.version))
    rows = ",\n".join(json.dumps(asdict(release)) for release in in_order)
    draft = file.with_suffix(".new")
    draft.write_text(f"[\n{rows}\n]\n")
    draft.replace(file)


def default_index() -> str:
    if configured := pip_settings().get("index-url"):
        return configured
    return str(PyPI.simple_url)


def main() -> None:
    parser = argparse.ArgumentParser(description="Refresh the table of torch releases.")
    parser.add_argument("--index-url", help="a JSON index with upload times (default: pip's)")
    index = parser.parse_args().index_url or default_index()
    headers = {"Accept": "application/vnd.pypi.simple.v1+json"}
    try:
        with urlopen(Request(f"{index.rstrip('/')}/torch/", headers=headers), timeout=60) as page:
            found = releases_from(json.load(page)["files"])
    except (OSError, ValueError, KeyError) as error:
        sys.exit(f"The index gave no dated list of torch files ({error!r}). Try --index-url.")
    # A release that the index has dropped stays: stored results refer to it.
    table = {release.version: release for release in all_releases()}
    added = [release.version for release in found if release.version not in table]
    table.update((release.version, release) for release in found)
    write_table(table.values(), TABLE_FILE)
    print(f"{len(table)} releases; new: {', '.join(sorted(added, key=version_key)) or 'none'}")


if __name__ == "__main__":
    main()
