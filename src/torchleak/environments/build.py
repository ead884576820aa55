"""Filling one environment: the wheel, what it needs, and proof that it works."""

import os
import re
import shutil
import time
from dataclasses import replace
from importlib.metadata import Distribution, distributions
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from torchleak.environments.companions import (
    carries_cuda,
    is_gpu_dependency,
    numpy_requirement,
    setuptools_requirement,
)
from torchleak.environments.external import DESCRIBE_TORCH, read_torch_description
from torchleak.environments.installer import create_venv, fetching, install
from torchleak.environments.interpreter import Install, loader_variables
from torchleak.environments.processes import run_tethered, tethered
from torchleak.environments.pythons import choose_python
from torchleak.environments.store import CacheEntry, Manifest, disk_full
from torchleak.releases.builds import Build
from torchleak.releases.table import this_platform
from torchleak.support.errors import Unavailable
from torchleak.support.progress import log

# What a wheel needs is known only once it has arrived. This guess is fetched beside it.
_USUAL_DEPENDENCIES = ("filelock", "fsspec", "jinja2", "networkx", "sympy", "typing-extensions")
_VERIFY_SECONDS = 600
# The update is written out because torch.optim imports torch._dynamo, which takes seconds.
_TRAINING_STEP = """
import gc, os
gc.disable()  # collections slow the import down, and nothing here lives long
import numpy, torch
model = torch.nn.Linear(4, 2)
model(torch.from_numpy(numpy.ones((3, 4), "float32"))).sum().backward()
model.weight.data.sub_(model.weight.grad)
assert model.weight.grad.sum().item() == 24, "wrong gradient"
os._exit(0)  # on a normal exit, 1.8 now and then hangs in the autograd engine's destructor
"""
_DESCRIPTION = DESCRIBE_TORCH + "import os; os._exit(0)"
# Most of a first `import torch` is compiling. An idle core starts on the parts that it loads, and
# is stopped wherever it has got to when the environment is ready.
_COMPILE_AHEAD = """
import compileall, os, pathlib, sys
os.nice(19)
parts = "* nn/**/* _refs/**/* _decomp/* _prims*/* _subclasses/* _higher_order_ops/* optim/* fx/*"
parts += " ao/nn/**/* distributions/* distributed/* autograd/* jit/* cuda/* utils/* _dynamo/**/*"
for part in parts.split():
    for file in pathlib.Path(sys.argv[1]).glob(part + ".py"):
        compileall.compile_file(str(file), quiet=2)
"""


def build_environment(
    entry: CacheEntry, torch: str | Build, build: Install, python: str | None
) -> Manifest:
    version, (minor, base_python) = str(torch), choose_python(torch, python)
    log.info(f"Installing torch {version} ({build}, Python {minor})")
    started = time.monotonic()
    create_venv(entry.folder, base_python)
    site_packages = entry.folder / "lib" / f"python{minor}" / "site-packages"
    _install_torch(entry, torch, minor)
    with tethered([entry.python, "-I", "-S", "-c", _COMPILE_AHEAD, site_packages / "torch"]):
        _install_dependencies(entry, site_packages, torch, build)
        if build == "lean" and (isinstance(torch, str) or _has_cuda(site_packages)):
            _make_lean(site_packages, version)
        # A build that computes wrongly is still one that people want to measure.
        is_wheel = isinstance(torch, Build)
        said = _verify(entry, version, build, _DESCRIPTION if is_wheel else _TRAINING_STEP)
    log.info(f"Installed torch {version} in {time.monotonic() - started:.0f} s")
    manifest = Manifest(version, minor, installed_packages(site_packages), build)
    if not is_wheel:
        return manifest
    found = read_torch_description(said)
    commit = found["git_version"] if re.fullmatch("[0-9a-f]{7,64}", found["git_version"]) else ""
    return replace(manifest, reported=found["version"], commit=commit)


def _has_cuda(site_packages: Path) -> bool:
    return (site_packages / "torch" / "lib" / "libtorch_cuda.so").exists()


def installed_packages(folder: Path) -> dict[str, str]:
    found = distributions(path=[str(folder)])
    return {canonicalize_name(package.name): package.version for package in found}


def _make_lean(site_packages: Path, version: str) -> None:
    from torchleak.environments.standins import write_stand_ins
    from torchleak.environments.thinning import drop_gpu_code

    drop_gpu_code(site_packages)
    if not carries_cuda(version):
        write_stand_ins(site_packages)


def _install_torch(entry: CacheEntry, torch: str | Build, minor: str) -> None:
    # No other environment can share this download, so it goes into the environment's own folder.
    # What a killed install leaves there is cleared with the rest.
    downloads, version = entry.folder / "download", str(torch)
    wanted: list[str] = [f"torch==={version}"]  # `==` would also accept another build, such as +cpu
    options: list[str | Path] = ["--no-deps", "--only-binary=torch"]
    if isinstance(torch, Build):  # by a file, since an address may hold a password
        address = torch.source if "://" in torch.source else Path(torch.source).as_uri()
        downloads.mkdir()
        (downloads / "wheel.txt").write_text(f"torch @ {address}")
        wanted, options = [], ["--no-deps", "--requirements", downloads / "wheel.txt"]
    with fetching(entry.python, [*_USUAL_DEPENDENCIES, *_companions(version)], downloads / "usual"):
        install(
            f"torch {version} for Python {minor} on {this_platform()}",
            entry.python,
            wanted,
            *options,
            advice="Check the version, and that your index carries the official wheels.",
            downloads=downloads,
        )
    shutil.rmtree(downloads, ignore_errors=True)


def _install_dependencies(
    entry: CacheEntry, site_packages: Path, torch: str | Build, build: Install
) -> None:
    declared, version = _declared_requirements(site_packages, torch), str(torch)
    needed = [text for text in declared if build == "full" or not is_gpu_dependency(text)]
    install(
        f"what torch {version} needs",
        entry.python,
        [*needed, *_companions(version)],
        "--only-binary=numpy",
        advice="Check your index settings.",
    )


def _companions(version: str) -> list[str]:
    # psutil, because scripts from memory reports print their resident size with it.
    return [numpy_requirement(version), setuptools_requirement(version), "psutil"]


def _declared_requirements(site_packages: Path, version: str | Build) -> list[str]:
    torch = next(iter(Distribution.discover(name="torch", path=[str(site_packages)])), None)
    if torch is None or (isinstance(version, str) and torch.version != version):
        raise Unavailable(
            f"uv installed torch {torch.version if torch else 'nowhere'} in place of {version}. "
            "Look for an override or another build in uv's settings, or run from another folder."
        )
    return [text for text in torch.requires or [] if "extra" not in str(Requirement(text).marker)]


def _verify(entry: CacheEntry, version: str, build: str, program: str) -> str:
    result = run_tethered(
        [entry.python, "-I", "-c", program],
        environment={**os.environ, **loader_variables(version)},
        timeout=_VERIFY_SECONDS,
    )
    if result.returncode == 0:
        return result.stdout
    if "No space left" in result.stderr:
        raise disk_full(f"torch {version}")
    cause = result.stderr.strip().rpartition("\n")[2][:300] or f"exit status {result.returncode}"
    way_out = (
        "Set TORCHLEAK_FULL_INSTALL=1 to install it with NVIDIA's libraries."
        if build == "lean"
        else "Choose another release."
    )
    raise Unavailable(f"torch {version} installs, but does not run here ({cause}). {way_out}")
