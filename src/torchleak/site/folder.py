"""Moves a finished site into html/. Only files that a publish wrote are replaced or deleted.

The mark in the folder lists those files with their digests, as `sha256sum` would.
"""

import contextlib
import fcntl
import hashlib
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

from torchleak.support.errors import UsageError

_MARK = ".torchleak-site"
_HEADING = "`torchleak publish` wrote this folder, and replaces it.\n"
_LISTED = re.compile(r"^([0-9a-f]{64})  (.+)$", re.MULTILINE)
# Stock asv also writes asv/, and lists nothing. Nobody else would choose these names.
_WRITTEN_BY_ASV = re.compile(
    r"asv/torchleak/vendor/.+"
    r"|asv/graphs/(.+/)?(summary|machine-[^/]+)/([^/]+\.(track|time|peakmem)_[^/]+|summary)\.json"
)


def is_site(folder: Path) -> bool:
    return os.path.isfile(folder / _MARK) and os.path.isfile(folder / "index.html")


def refuse_foreign(site: Path) -> None:
    if os.path.isfile(site / _MARK):
        for name, digests in _listed(site).items():
            if not _is_asvs(site, name) and _digest(site / name) not in {None, *digests}:
                raise _refusal(site / name)
    elif site.is_dir():
        # Hidden files, such as a checkout's .git, say nothing of whose the pages are.
        if any(not n.startswith(".") and not _is_asvs(site, n) for n in os.listdir(site)):
            raise _refusal(site)
    elif os.path.lexists(site):
        raise _refusal(site)


@contextlib.contextmanager
def replacing(site: Path) -> Iterator[Path]:
    """An empty folder, whose files take the site's place when the block ends without an error."""
    try:
        refuse_foreign(site)
    except UsageError:
        if not os.path.isfile(site / _MARK):  # else under the lock: another publish may be halfway
            raise
    site = site.resolve()
    site.mkdir(parents=True, exist_ok=True)
    draft = site.with_name(f".{site.name}-torchleak-draft")
    with (site / _MARK).open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        refuse_foreign(site)
        shutil.rmtree(draft, ignore_errors=True)  # after a publish that was killed
        draft.mkdir()
        try:
            yield draft
            _move_in(draft, site)
        finally:
            shutil.rmtree(draft, ignore_errors=True)


def _move_in(draft: Path, site: Path) -> None:
    new, listed = _files(draft), _listed(site)
    present = _files(site)
    ours = {name for name in present & listed.keys() if _digest(site / name) in listed[name]}
    ours |= set(filter(_WRITTEN_BY_ASV.fullmatch, present))
    ours |= {name for name in present & new if _is_asvs(site, name)}
    for name in new - ours:
        if os.path.lexists(site / name):
            raise _refusal(site / name)
    for folder in {site / parent for name in new for parent in Path(name).parents}:
        if folder.is_symlink() or folder.is_file():
            raise _refusal(folder)

    # The old and the new are both listed meanwhile, so that the next publish mends one cut short.
    listing = _listing(draft, new)
    with (site / _MARK).open("a", encoding="utf-8", errors="surrogateescape") as mark:
        mark.write(_listing(site, ours) + listing)
        mark.flush()
        for name in sorted(new, key=lambda name: name.endswith(".html")):
            (site / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.move(draft / name, site / name)
        for name in ours - new:
            (site / name).unlink()
            with contextlib.suppress(OSError):
                os.removedirs((site / name).parent)  # as far as they are empty
        mark.truncate(0)
        mark.write(_HEADING + listing)


def _files(folder: Path) -> set[str]:
    """Links are left out: no publish makes one."""
    paths = (Path(parent, name) for parent, _, names in os.walk(folder) for name in names)
    return {path.relative_to(folder).as_posix() for path in paths if not path.is_symlink()}


def _listed(site: Path) -> dict[str, set[str]]:
    listed: dict[str, set[str]] = {}
    text = (site / _MARK).read_text(encoding="utf-8", errors="surrogateescape")
    for digest, name in _LISTED.findall(text):
        listed.setdefault(name, set()).add(digest)
    return listed


def _listing(folder: Path, names: set[str]) -> str:
    return "".join(f"{_digest(folder / name)}  {name}\n" for name in sorted(names))


def _digest(path: Path) -> str | None:
    return hashlib.sha256(path.read_bytes()).hexdigest() if path.is_file() else None


def _is_asvs(site: Path, name: str) -> bool:
    """Whether it lies among the pages that asv wrote with torchleak's plugin."""
    return name.partition("/")[0] == "asv" and (site / "asv/torchleak/releases.js").is_file()


def _refusal(path: Path) -> UsageError:
    return UsageError(
        f"{path} was not written by torchleak, so it is left as it is. "
        "Move it away, or name another folder for the site with --html FOLDER."
    )
