"""Extra packages, installed into a folder of their own beside an interpreter that has torch."""

import json
import re
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import distributions
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import InvalidWheelFilename, canonicalize_name, parse_wheel_filename

from torchleak.environments import companions
from torchleak.environments.interpreter import Interpreter
from torchleak.environments.processes import run_tethered
from torchleak.environments.store import Manifest, using_downloads
from torchleak.support.errors import Unavailable, UsageError
from torchleak.support.progress import log

_PLACEHOLDER = "torchleak-placeholder"
_MOST_NAMES = 8
_DESCRIBE = """
import importlib.metadata, json, sys, sysconfig
sys.path[:] = [folder for folder in sys.path if folder]
packages = [
    [m["Name"], m["Version"], m.get_all("Requires-Dist", []), m.get_all("Provides-Extra", [])]
    for m in (package.metadata for package in importlib.metadata.distributions())
    if m and m["Name"] and m["Version"]
]
print(json.dumps(["%d.%d" % sys.version_info[:2], sysconfig.get_config_var("SOABI"), packages]))
"""


@dataclass(frozen=True)
class Package:
    version: str
    requires: list[str]
    extras: list[str]


@dataclass(frozen=True)
class InstalledPackages:
    """What an interpreter already has."""

    python: str
    abi: str
    packages: dict[str, Package]


def read_contents(interpreter: Interpreter) -> InstalledPackages:
    isolation = [] if interpreter.build == "external" else ["-I"]
    result = run_tethered([interpreter.executable, *isolation, "-c", _DESCRIBE], timeout=120)
    try:
        python, abi, rows = json.loads(result.stdout.strip().rpartition("\n")[2])
    except ValueError:
        raise Unavailable(
            f"cannot list the packages of {interpreter.executable}. "
            "Give --python a working Python 3.8 or newer."
        ) from None
    # Reversed, so that the first on sys.path wins.
    packages = {str(canonicalize_name(name)): Package(*rest) for name, *rest in reversed(rows)}
    return InstalledPackages(python, abi, packages)


def parse_requirements(texts: Sequence[str]) -> list[Requirement]:
    return [_parse_requirement(text.strip()) for text in texts]


def fit_to_torch(requirements: Sequence[Requirement], torch: str | None) -> list[str]:
    """Without torch itself, and without pins on torchvision that belong to another torch."""
    matching = companions.domain_libraries(torch) if torch else {}
    fitted = set()
    for requirement in requirements:
        name = canonicalize_name(requirement.name)
        if name == "torch":
            fits = torch and requirement.specifier.contains(torch, prereleases=True)
            if torch and (requirement.url or not fits):
                log.info(f"Leaving out {requirement}: torch {torch} is being measured")
        elif name in matching and requirement.specifier:
            if not _may_overlap(requirement.specifier, SpecifierSet(matching[name])):
                log.info(f"Taking the {name} that matches torch {torch}, in place of {requirement}")
            fitted.add(name + (f"; {requirement.marker}" if requirement.marker else ""))
        else:
            fitted.add(str(requirement))
    return sorted(fitted)


def read_torch_contents(interpreter: Interpreter) -> InstalledPackages:
    contents = read_contents(interpreter)
    if "torch" not in contents.packages:
        raise Unavailable(
            f"{interpreter.executable} has no installed torch. Install it there, or use --torch."
        )
    return contents


def build_overlay(folder: Path, interpreter: Interpreter, requirements: Sequence[str]) -> Manifest:
    """Install what the interpreter lacks."""
    from torchleak.environments.build import installed_packages

    contents = read_torch_contents(interpreter)
    torch, names = contents.packages["torch"].version, _in_short(requirements)
    log.info(f"Installing {names} beside torch {torch}")
    advice = "Check the names and versions that --with and the script ask for."
    _install_beside(folder, interpreter, contents, requirements, advice=advice)
    for marker in folder.glob(f"*.dist-info/{_PLACEHOLDER}"):
        shutil.rmtree(marker.parent)
    added = installed_packages(folder)
    if "torch" in added:
        raise Unavailable(
            f"installing {names} would replace torch {torch}. "
            "Look for an override in uv's settings, or a package that needs another torch."
        )
    shadows = any(name in contents.packages for name in added)
    return Manifest(torch, contents.python, added, shadows=shadows)


def resolve(
    interpreter: Interpreter, preferred: InstalledPackages, requirements: Sequence[str]
) -> dict[str, Package]:
    """All that the requirements need: as in `preferred` where they allow it, and torch always."""
    wanted = fit_to_torch(parse_requirements(requirements), preferred.packages["torch"].version)
    # In the cache, so that the files are links to uv's own.
    with using_downloads() as downloads:
        downloads.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=downloads) as folder:
            advice = "It may need another torch or Python."
            _install_beside(Path(folder), interpreter, preferred, wanted, "--exact", advice=advice)
            return {
                canonicalize_name(found.name): Package(
                    found.version,
                    found.requires or [],
                    found.metadata.get_all("Provides-Extra", []),
                )
                for found in distributions(path=[folder])
            }


def _install_beside(
    folder: Path,
    interpreter: Interpreter,
    contents: InstalledPackages,
    requirements: Sequence[str],
    *options: str,
    advice: str,
) -> None:
    """The folder is first filled with the bare metadata of `contents`.

    uv takes those packages as installed, so it resolves against this very torch, even a build that
    no index has, and fetches none of them unless a requirement rules out the version that is there.
    """
    from torchleak.environments.installer import install

    torch = contents.packages["torch"].version
    for name, package in contents.packages.items():
        _write_placeholder(folder, name, package)
    omitted = [n for n in companions.GPU_LIBRARY_PACKAGES if n not in _names(requirements)]
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        constraints, overrides = Path(scratch, "constraints.txt"), Path(scratch, "overrides.txt")
        constraints.write_text("\n".join(_constraints(torch, contents.packages)))
        overrides.write_text("\n".join(f"{name}; sys_platform == 'none'" for name in omitted))
        install(
            f"{_in_short(requirements)} beside torch {torch} on Python {contents.python}",
            interpreter.executable,
            requirements,
            *options,
            # As addresses, because uv splits these two options at spaces.
            *("--target", folder, "-c", constraints.as_uri(), "--overrides", overrides.as_uri()),
            advice=advice,
        )


def _names(requirements: Sequence[str]) -> list[str]:
    return list(dict.fromkeys(canonicalize_name(Requirement(text).name) for text in requirements))


def _in_short(requirements: Sequence[str]) -> str:
    names = _names(requirements)
    return ", ".join(names) if len(names) <= _MOST_NAMES else f"{len(names)} packages"


def _parse_requirement(text: str) -> Requirement:
    try:
        if text.endswith(".whl") and Path(text).is_file():
            wheel = Path(text).resolve()
            return Requirement(f"{parse_wheel_filename(wheel.name)[0]} @ {wheel.as_uri()}")
        return Requirement(text)
    except (InvalidRequirement, InvalidWheelFilename, OSError):
        raise UsageError(
            f"{text[:100]!r} is not a requirement. Write it like tqdm or 'pandas>=2', "
            "or give the path of a wheel."
        ) from None


def _may_overlap(one: SpecifierSet, other: SpecifierSet) -> bool:
    ends = [specifier.version.removesuffix(".*") for specifier in (*one, *other)]
    return any((one & other).filter(ends))


def _constraints(torch: str, packages: Mapping[str, Package]) -> list[str]:
    matching = [
        name + (f"=={packages[name].version}" if name in packages else specifier)
        for name, specifier in companions.domain_libraries(torch).items()
    ]
    return [f"torch=={torch}", companions.numpy_requirement(torch), *matching]


def _write_placeholder(folder: Path, name: str, package: Package) -> None:
    stem = re.sub(r"[^\w.+!]", "_", name), re.sub(r"[^\w.+!]", "_", package.version)
    metadata = folder / f"{'-'.join(stem)}.dist-info"
    metadata.mkdir()
    requires = [text for text in package.requires if not companions.is_gpu_dependency(text)]
    lines = [
        *("Metadata-Version: 2.1", f"Name: {name}", f"Version: {package.version}"),
        *(f"Requires-Dist: {text}" for text in requires),
        *(f"Provides-Extra: {extra}" for extra in package.extras),
    ]
    files = {"METADATA": "\n".join(lines) + "\n", _PLACEHOLDER: ""}
    files["RECORD"] = "".join(f"{metadata.name}/{file},,\n" for file in (*files, "RECORD"))
    for file, text in files.items():
        (metadata / file).write_text(text, encoding="utf-8")
