"""Whether an interpreter can use nullcuda, and the variables that make it do so."""

import platform
import re
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

from torchleak.environments.interpreter import Interpreter
from torchleak.environments.standins import find_compiler
from torchleak.nullcuda.build import RUNTIME_SONAME, built_runtime
from torchleak.protocol.gpus import GPUS_VARIABLE, device_variables
from torchleak.support.errors import Unavailable, UsageError
from torchleak.support.units import GIB, MIB, TIB, format_bytes

DEFAULT_CAPACITY = 16 * GIB
CAPACITY_VARIABLE = "TORCHLEAK_NULLCUDA_CAPACITY"
# From the allocator's smallest segment to as many of them as the runtime can keep track of.
_SMALLEST_CAPACITY, _LARGEST_CAPACITY = 2 * MIB, 2 * TIB
GENERATIONS = {"turing": 75, "ampere": 80, "ada": 89, "hopper": 90, "blackwell": 100}
"""Compute capabilities. cuBLAS's workspace and the choice of attention kernel follow them."""

_FIND_TORCH = "import importlib.util as u; s = u.find_spec('torch'); print(s and s.origin or '')"
_FIND_TORCH_SECONDS = 60


def is_too_old(version: str) -> bool:
    return bool(re.match(r"v?[01]\.", version))


def why_unavailable(version: str | None) -> str | None:
    """Why this machine, or this release if one is given, cannot use nullcuda; None if it can."""
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        return "nullcuda needs Linux on x86-64"
    if version and is_too_old(version):
        return (
            f"nullcuda needs torch 2.0.0 or newer: {version} has the CUDA runtime built in,"
            " so it cannot be replaced"
        )
    if find_compiler() is None:
        return "nullcuda needs a C compiler; install gcc or clang, or name one in CC"
    return None


def launch_environment(
    interpreter: Interpreter, capacity: int, environ: Mapping[str, str], gpus: int | None = None
) -> dict[str, str]:
    """The variables to add to `environ` so that "cuda" is nullcuda in `interpreter`."""
    _refuse_unserved_settings(environ)
    if not _SMALLEST_CAPACITY <= capacity <= _LARGEST_CAPACITY:
        raise UsageError(
            f"nullcuda's capacity must be from {format_bytes(_SMALLEST_CAPACITY)} to"
            f" {format_bytes(_LARGEST_CAPACITY)}, not {format_bytes(capacity)};"
            " write it like --capacity 14GiB"
        )
    if reason := why_unavailable(interpreter.release):
        raise Unavailable(reason)
    torch_dir = _torch_dir(interpreter, environ)
    folder = built_runtime([torch_dir.parent, *interpreter.package_dirs], _cuda_version(torch_dir))
    if re.search("[:;$]", str(folder)):
        raise Unavailable(
            f"the loader cannot search {folder}; set TORCHLEAK_CACHE to a path without : ; or $"
        )

    def before_existing(name: str, *values: str) -> str:
        return ":".join(filter(None, (*values, environ.get(name))))

    aliases = sorted(path.name for path in folder.glob("*.so*") if path.name != RUNTIME_SONAME)
    return {
        # Preloading wins over torch's RPATH. Bare names, because LD_PRELOAD splits at spaces.
        "LD_PRELOAD": before_existing("LD_PRELOAD", RUNTIME_SONAME, *aliases),
        "LD_LIBRARY_PATH": before_existing("LD_LIBRARY_PATH", str(folder)),
        CAPACITY_VARIABLE: str(capacity),
        **device_variables(gpus or 1),
        GPUS_VARIABLE: str(gpus or ""),
        # Otherwise PyTorch would save empty kernels where a run on a real GPU finds them.
        "USE_PYTORCH_KERNEL_CACHE": "0",
    }


def generation_variables(generation: str) -> dict[str, str]:
    return {"TORCHLEAK_NULLCUDA_CAPABILITY": str(GENERATIONS[generation])}


def _refuse_unserved_settings(environ: Mapping[str, str]) -> None:
    if "PYTORCH_NO_CUDA_MEMORY_CACHING" in environ:
        raise UsageError(
            "nullcuda cannot serve PYTORCH_NO_CUDA_MEMORY_CACHING: it turns off the allocator"
            " whose counters are read; unset it"
        )
    for name in ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"):
        for setting in environ.get(name, "").replace(" ", "").split(","):
            if setting.startswith("backend:") and setting != "backend:native":
                raise UsageError(
                    f"nullcuda cannot serve {setting} in {name}: that allocator is part of"
                    " NVIDIA's driver; remove the setting, or use --device cuda"
                )


def _torch_dir(interpreter: Interpreter, environ: Mapping[str, str]) -> Path:
    if interpreter.release:
        prefix = interpreter.executable.parent.parent
        for folder in prefix.glob("lib/python*/site-packages/torch"):
            return folder
    try:
        answer = subprocess.run(
            [interpreter.executable.absolute(), "-B", "-c", _FIND_TORCH],
            env=environ,
            cwd="/",  # `-c` searches the current folder, which may be a checkout of PyTorch
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="surrogateescape",
            timeout=_FIND_TORCH_SECONDS,
            check=True,
        )
    except (OSError, subprocess.SubprocessError) as error:
        raise Unavailable(f"cannot ask {interpreter.executable} for its torch: {error}") from error
    origin = answer.stdout.strip().rpartition("\n")[2]
    if not origin:
        raise Unavailable(f"{interpreter.executable} has no torch; install it, or use --torch")
    return Path(origin).parent


def _cuda_version(torch_dir: Path) -> int:
    """The CUDA version that this torch was built for, as CUDA writes it: 12010 for 12.1."""
    try:
        text = (torch_dir / "version.py").read_text(encoding="utf-8")
    except OSError as error:
        raise Unavailable(f"{torch_dir} is not a complete torch: {error}") from error
    release = re.search(r"^__version__\b.*?['\"](.+?)['\"]", text, re.MULTILINE)
    if reason := why_unavailable(release and release.group(1)):
        raise Unavailable(reason)
    cuda = re.search(r"^cuda\b.*?['\"](\d+)\.(\d+)", text, re.MULTILINE)
    if not cuda:
        raise Unavailable(
            f"nullcuda needs a CUDA build of torch, and {torch_dir} was built without CUDA;"
            " use --torch VERSION to measure an official wheel"
        )
    major, minor = map(int, cuda.groups())
    if not 11 <= major <= 13:
        raise Unavailable(
            f"nullcuda knows the structures of CUDA 11 to 13, and this torch uses {major}.{minor};"
            " choose another release with --torch"
        )
    return major * 1000 + minor * 10
