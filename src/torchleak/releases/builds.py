"""A torch that is no official release: a wheel, or whatever an interpreter imports."""

import hashlib
import re
import zipfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from torchleak.releases.table import is_release
from torchleak.support.errors import UsageError

Runtime = Literal["cpu", "cuda", "rocm"]

_LONGEST_VERSION = 64  # it names a file of records


@dataclass(frozen=True)
class Build:
    version: str
    """Never that of an official release."""
    source: str
    """A wheel's path or address, or an interpreter's path."""
    id: str
    """Tells two builds of one version apart."""
    runtime: Runtime | None = None
    """None until a wheel is downloaded."""
    pythons: tuple[str, ...] | None = None
    """Those that the wheel is for; empty for any. None for an interpreter."""

    def __str__(self) -> str:
        return self.version

    @property
    def is_wheel(self) -> bool:
        return self.pythons is not None


def names_a_wheel(text: str) -> bool:
    return text.strip().lower().endswith(".whl")


def build_version(text: str) -> str | None:
    """In the standard spelling. One that an official release could have gains `+local`."""
    from packaging.version import InvalidVersion, Version  # slow to import, seldom needed

    try:
        version = str(Version(text))
    except InvalidVersion:
        return None
    is_usable = len(version) <= _LONGEST_VERSION and "!" not in version
    return version + "+local" * is_release(version) if is_usable else None


def is_named_rightly(version: str, build_id: str) -> bool:
    """Results of a build go by a version of its own, and all others by an official release's."""
    return build_version(version) == version if build_id else is_release(version)


def read_wheel_name(name: str) -> tuple[str, tuple[str, ...]]:
    """The version and the Pythons of a wheel of torch that suits this machine."""
    from packaging.tags import platform_tags
    from packaging.utils import InvalidWheelFilename, parse_wheel_filename

    try:
        package, version, _, tags = parse_wheel_filename(name)
    except InvalidWheelFilename:
        raise UsageError(
            f"{name!r} is not a wheel's name, which tells its version and platform. Give it back "
            "the name that it was built with."
        ) from None
    if package != "torch" or not (own := build_version(str(version))):
        raise UsageError(f"{name!r} is no wheel of torch. Name another package with --with.")
    here = {"any", *platform_tags()}
    if not (usable := [tag for tag in tags if tag.platform in here and tag.abi[-1] != "t"]):
        raise UsageError(
            f"{name!r} is for another platform, or a free-threaded Python. Name another wheel, or "
            "install it yourself and give its interpreter to --python."
        )
    minors = (re.fullmatch(r"cp3(\d+)", tag.interpreter) for tag in usable)
    return own, tuple(sorted({f"3.{minor[1]}" for minor in minors if minor}))


def wheel_build(text: str) -> Build:
    path = Path(text.strip()).expanduser().absolute()
    if not path.is_file():
        # As it was given: a Path would spoil an address, whose password then escapes the mask.
        raise UsageError(f"there is no wheel at {text}. Download it, and name the file.")
    version, pythons = read_wheel_name(path.name)
    try:
        with zipfile.ZipFile(path) as wheel:
            files = [each for each in wheel.infolist() if each.filename.startswith("torch/")]
    except zipfile.BadZipFile:
        raise UsageError(f"{path} is damaged or cut short. Download it again.") from None
    sums = {each.filename[len("torch/") :]: each.CRC for each in files if not each.is_dir()}
    return Build(version, str(path), build_id(sums.items()), runtime_of(sums), pythons)


def build_id(checksums: Iterable[tuple[str, int]]) -> str:
    """From the CRC-32 of each file of the package, so a wheel and its install have the same."""
    counted = sorted(each for each in checksums if "__pycache__" not in each[0])
    return hashlib.sha256(ascii(counted).encode()).hexdigest()[:12]


def runtime_of(files: Iterable[str]) -> Runtime:
    libraries = {name.partition(".")[0] for name in files}
    is_cuda, is_rocm = ("lib/libtorch_" + kind in libraries for kind in ("cuda", "hip"))
    return "cuda" if is_cuda else "rocm" if is_rocm else "cpu"
