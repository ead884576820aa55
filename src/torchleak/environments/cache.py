"""One cached environment per release, safe to ask for from any thread or process.

What only a build needs is imported when it runs: a cached release must cost milliseconds.
"""

import hashlib
import os
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from torchleak.environments import budget, companions, store
from torchleak.environments.gpu_driver import why_cuda_is_absent
from torchleak.environments.interpreter import Install, Interpreter, loader_variables
from torchleak.environments.store import CacheEntry, Manifest
from torchleak.releases.builds import Build
from torchleak.releases.spec import parse_version
from torchleak.releases.table import this_platform, version_key, wheel_pythons
from torchleak.support.errors import TorchleakError, Unavailable, UsageError
from torchleak.support.progress import log

# Set while entries that were in use keep the cache over its budget.
_over_budget = threading.Event()


@contextmanager
def use_environment(
    torch: str | Build,
    device: str = "cpu",
    *,
    python: str | None = None,
    numpy: str | None = None,
    requirements: Sequence[str] = (),
) -> Iterator[Interpreter]:
    """An interpreter with this torch, built if need be and kept from eviction meanwhile.

    `python` ("3.9") and `numpy` (an exact version) override the defaults.
    """
    if isinstance(torch, Build) and not torch.is_wheel:
        with use_extras(Interpreter(Path(torch.source)), requirements) as interpreter:
            yield interpreter
        return
    torch = parse_version(torch) if isinstance(torch, str) else torch
    version = str(torch)
    _check_form("Python", python, r"3\.[0-9]{1,2}", "3.11")
    _check_form("numpy", numpy, r"[0-9]{1,3}(\.[0-9]{1,3}){2}", "1.26.4")
    build = _choose_build(torch, device)
    if isinstance(torch, str):
        python = python or _python_for(version, requirements)
    with ExitStack() as held:
        entry = _entry(torch, build, python)
        fill = partial(_build_release, entry, torch, build, python)
        manifest = held.enter_context(_use(entry, f"torch {version}", fill))
        if numpy and manifest.packages.get("numpy") != numpy:
            requirements = [*requirements, f"numpy=={numpy}"]
        variables = loader_variables(version)
        interpreter = Interpreter(entry.python, build, version, variables, manifest=manifest)
        if requirements:
            identity = (manifest.python, build, sorted(manifest.packages.items()))
            interpreter = held.enter_context(
                _use_overlay(interpreter, requirements, version, identity)
            )
        yield interpreter


@contextmanager
def use_extras(interpreter: Interpreter, requirements: Sequence[str]) -> Iterator[Interpreter]:
    """The same interpreter with extra packages beside it. Nothing is installed into it."""
    if not requirements:
        yield interpreter
        return
    from torchleak.environments.extras import read_contents

    contents = read_contents(interpreter)
    versions = {name: package.version for name, package in contents.packages.items()}
    identity = (contents.abi, sorted(versions.items()))
    with _use_overlay(interpreter, requirements, versions.get("torch"), identity) as extended:
        yield extended


def installed_versions(device: str = "cpu") -> set[str]:
    """The releases that `use_environment` would not have to install."""
    versions = {manifest.torch for entry in store.entries() if (manifest := entry.manifest())}
    return {version for version in versions if _default_manifest(version, device)}


def prefetch(version: str, device: str = "cpu") -> None:
    """Install a release ahead of its use. This blocks; a failure is left for that use to report."""
    with suppress(TorchleakError, OSError), use_environment(version, device):
        pass


def common_setup(a: str, b: str) -> tuple[str, str] | None:
    """A Python that is installed here and a numpy, both of which suit both releases."""
    from torchleak.environments.pythons import by_preference, find_python

    shared = by_preference(set(wheel_pythons(a)) & set(wheel_pythons(b)))
    python = next((minor for minor in shared if find_python(minor)), None)
    if python is None:
        return None
    # The older release accepts fewer numpys, and the one that it has saves an install.
    for version in sorted((a, b), key=version_key):
        manifest = _default_manifest(version, "cpu")
        numpy = manifest.packages.get("numpy") if manifest and manifest.python == python else None
        if numpy and companions.numpy_fits(numpy, a) and companions.numpy_fits(numpy, b):
            return python, numpy
    return python, companions.widely_fitting_numpy(python)


def _check_form(name: str, version: str | None, pattern: str, example: str) -> None:
    if version is not None and not re.fullmatch(pattern, version):
        raise UsageError(f"{version[:60]!r} is not a {name} version. Write it like {example}.")


def _choose_build(version: str | Build, device: str, *, announce: bool = True) -> Install:
    forced = os.environ.get("TORCHLEAK_FULL_INSTALL", "").lower() not in ("", "0", "false", "no")
    may_use_gpu = device == "cuda" or (device == "auto" and not why_cuda_is_absent(version))
    if isinstance(version, Build) and version.runtime == "cpu":
        return "full"
    if forced or may_use_gpu or this_platform() != "linux-x86_64":
        return "full"
    if _entry(version, "lean").manifest():
        return "lean"
    if companions.carries_cuda(str(version)):  # a full one differs only in the room that it takes
        return "full" if _entry(version, "full").manifest() else "lean"
    from torchleak.environments.standins import find_compiler

    if find_compiler():
        return "lean"
    if announce and device == "nullcuda":
        raise Unavailable("nullcuda needs a C compiler. Install gcc or clang, or set CC.")
    if announce and not _entry(version, "full").manifest():
        log.info(f"No C compiler: torch {version} gets a full install, several times the size")
    return "full"


def _default_manifest(version: str, device: str) -> Manifest | None:
    if not re.fullmatch(r"[0-9]+\.[0-9]+\.[0-9]+", version):
        return None
    return _entry(version, _choose_build(version, device, announce=False)).manifest()


def _python_for(version: str, requirements: Sequence[str]) -> str | None:
    if not requirements:
        return None
    from torchleak.environments.extras import parse_requirements

    names = {requirement.name.lower() for requirement in parse_requirements(requirements)}
    # torch 1.13 has a wheel for Python 3.11, but its torchvision and torchaudio have none.
    if version.startswith("1.13.") and names & companions.domain_libraries(version).keys():
        from torchleak.environments.pythons import find_python

        return next((minor for minor in ("3.10", "3.9", "3.8") if find_python(minor)), "3.10")
    return None


def _entry(version: str | Build, build: Install, python: str | None = None) -> CacheEntry:
    if isinstance(version, Build):  # its wheel leaves no choice of Python
        pythons = version.pythons or ()
        return CacheEntry("envs", "-".join([str(version), version.id, build, *pythons]))
    default = CacheEntry("envs", f"{version}-{build}")
    if python is None:
        return default
    special = CacheEntry("envs", f"{default.name}-py{python}")
    if manifest := default.manifest():
        return default if manifest.python == python else special
    from torchleak.environments.pythons import by_preference

    is_first_choice = by_preference(wheel_pythons(version))[:1] == [python]
    return default if is_first_choice and not special.manifest() else special


def _build_release(
    entry: CacheEntry, version: str | Build, build: Install, python: str | None
) -> Manifest:
    from torchleak.environments.build import build_environment

    return build_environment(entry, version, build, python)


@contextmanager
def _use_overlay(
    interpreter: Interpreter, requirements: Sequence[str], torch: str | None, identity: object
) -> Iterator[Interpreter]:
    from torchleak.environments import extras

    wanted = extras.fit_to_torch(extras.parse_requirements(requirements), torch)
    if not wanted:
        yield interpreter
        return
    wheel_times = [Path(text).stat().st_mtime for text in requirements if os.path.isfile(text)]
    digest = hashlib.sha256(repr((identity, wanted, wheel_times)).encode()).hexdigest()
    entry = CacheEntry("overlays", f"extras-{digest[:16]}")
    fill = partial(extras.build_overlay, entry.folder, interpreter, wanted)
    with _use(entry, "the extra packages", fill) as manifest:
        environment = dict(interpreter.environment)
        if manifest.shadows:
            # It holds a version that was asked for in place of the interpreter's, never torch.
            inherited = environment.get("PYTHONPATH", os.environ.get("PYTHONPATH"))
            search_path = (str(entry.folder), inherited)
            environment["PYTHONPATH"] = os.pathsep.join(filter(None, search_path))
        yield replace(
            interpreter,
            environment=environment,
            package_dirs=(*interpreter.package_dirs, entry.folder),
            extras=dict(sorted(manifest.packages.items())),
        )


@contextmanager
def _use(entry: CacheEntry, what: str, fill: Callable[[], Manifest]) -> Iterator[Manifest]:
    limit = budget.budget_bytes()
    with entry.use(what, fill) as (manifest, is_new):
        if is_new:
            _keep_within(limit)
        yield manifest
    if entry.kind == "envs" and _over_budget.is_set():
        _keep_within(limit)  # what was in use at the last attempt may be free now


def _keep_within(limit: int) -> None:
    removed, fits = budget.shrink_to(limit)
    if removed:
        names = ", ".join(entry.name for entry in removed)
        log.info(
            f"Removed {names} to keep the cache within {limit / 1e9:g} GB (TORCHLEAK_CACHE_GB)"
        )
    if fits:
        _over_budget.clear()
    else:
        _over_budget.set()
