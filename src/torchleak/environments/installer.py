"""Calling uv, and turning its failures into one message."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from subprocess import CompletedProcess

from uv import find_uv_bin

from torchleak.environments import store
from torchleak.environments.indexes import index_settings
from torchleak.environments.processes import run_tethered, tethered
from torchleak.support.errors import Unavailable
from torchleak.support.paths import cache_dir

# These say what to install and where, which is ours to decide. Index settings pass through.
_NOT_INHERITED = re.compile(
    r"UV_(CONSTRAINT|OVERRIDE|EXCLUDE|TORCH_BACKEND|PYTHON|SYSTEM_PYTHON|NO_CACHE|REQUIRE_HASHES"
    r"|RESOLUTION|VENV_\w+|(NO_)?MANAGED_PYTHON|PYTHON_PREFERENCE|PROJECT|WORKING_DIR\w*)"
    r"|VIRTUAL_ENV|CONDA_PREFIX|PYTHON(PATH|HOME)|FORCE_COLOR|CLICOLOR_FORCE"
)
_DISK_FULL = re.compile(r"no space left|quota exceeded|file too large|size limit exceeded", re.I)
_UNTRUSTED = re.compile(r"invalid peer certificate|UnknownIssuer", re.I)
_NO_NETWORK = re.compile(
    r"failed to fetch|error sending request|dns error|timed out|network (was|connectivity is) "
    r"disabled|connection (refused|reset|closed)|could not be queried",
    re.I,
)
_NO_MATCH = re.compile(r"no solution found", re.I)
_LONGEST_DETAIL = 500
UNREACHABLE = "the package index cannot be reached. Check the network and your index settings"


def run_uv(
    *arguments: str | Path,
    downloads: Path | None = None,
    variables: Mapping[str, str] | None = None,
    timeout: float | None = None,
) -> "CompletedProcess[str]":
    with _uv(arguments, variables or {}, downloads) as (command, environment):
        result = run_tethered(command, environment=environment, timeout=timeout)
        if result.returncode and _UNTRUSTED.search(result.stderr):
            # uv trusts only its own list of authorities; a company's is in the system's store.
            environment.update(UV_NATIVE_TLS="1", UV_SYSTEM_CERTS="1")
            result = run_tethered(command, environment=environment, timeout=timeout)
    return result


def create_venv(folder: Path, python: Path) -> None:
    # Relocatable, so that scripts such as `torchrun` still work in a cache that was moved.
    options = ("--no-config", "--no-project", "--allow-existing", "--relocatable")
    result = run_uv("venv", *options, "-p", python, folder)
    if result.returncode:
        raise explain_failure(f"an environment of {python}", result.stderr)


def install(
    what: str,
    python: Path,
    requirements: Sequence[str],
    *options: str | Path,
    advice: str = "Check the name, and your index settings.",
    downloads: Path | None = None,
) -> None:
    """`uv pip install`. `advice` is the way out when no package matches."""
    arguments, variables = _pip_install(python, requirements, options)
    result = run_uv(*arguments, downloads=downloads, variables=variables)
    if result.returncode:
        raise explain_failure(what, result.stderr, advice)


@contextmanager
def fetching(python: Path, requirements: Sequence[str], scratch: Path) -> Iterator[None]:
    """Download wheels for a later install while the block runs. That install reports failures."""
    options = ("--quiet", "--only-binary=:all:", "--target", scratch)
    with _uv(*_pip_install(python, requirements, options)) as call, tethered(*call):
        yield


def _pip_install(
    python: Path, requirements: Sequence[str], options: Sequence[str | Path]
) -> tuple[list[str | Path], Mapping[str, str]]:
    index_arguments, variables = index_settings(neutral_folder=Path(cache_dir().anchor))
    return [
        *("pip", "install", "--python", python, "--link-mode=hardlink", "--no-compile-bytecode"),
        *(*index_arguments, *options, "--", *requirements),
    ], variables


@contextmanager
def _uv(
    arguments: Sequence[str | Path], variables: Mapping[str, str], downloads: Path | None = None
) -> Iterator[tuple[list[str | Path], dict[str, str]]]:
    """uv's command line and environment, with the shared downloads kept from being cleared."""
    environment = {
        name: value for name, value in os.environ.items() if not _NOT_INHERITED.fullmatch(name)
    }
    environment.update(variables, UV_NO_WRAP="1")
    with store.using_downloads() as shared:
        cache = f"--cache-dir={downloads or shared}"
        yield [find_uv_bin(), "--color=never", cache, *arguments], environment


def explain_failure(what: str, output: str, advice: str = "") -> Unavailable:
    if _DISK_FULL.search(output):
        return store.disk_full(what)
    start = re.search(r"^\s*(error:|\u00d7)", output, re.MULTILINE)
    detail = re.sub(r"[\s\u00d7\u2500-\u257f\u25b6]+", " ", output[start.end() if start else 0 :])
    detail = re.sub(r"(?<=://)[^/\s@]+@", "", detail).strip()[:_LONGEST_DETAIL].rstrip(".")
    if _NO_NETWORK.search(output):
        cause = f"{UNREACHABLE}, or use a release that `torchleak envs` lists."
    elif _NO_MATCH.search(output):
        cause = f"the package index has no wheel that fits. {advice}"
    else:
        cause = "the installer failed."
    return Unavailable(f"cannot install {what}: {cause} (uv: {detail or 'no output'})")
