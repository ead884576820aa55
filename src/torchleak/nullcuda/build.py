"""Compile the runtime for what one torch links, once, into the cache.

The result is a folder. `libnullcuda.so` defines every function. Beside it is an empty library
for each of NVIDIA's sonames, which keeps the real one from loading and leads dlsym() to ours.
"""

import hashlib
import re
import shutil
from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from filelock import FileLock

from torchleak.environments import linkage, standins
from torchleak.environments.linkage import LibraryImport, library_name, nvidia_imports
from torchleak.nullcuda.extensions import extensions_in, is_namesake
from torchleak.support.errors import Unavailable
from torchleak.support.paths import cache_dir

RUNTIME_SONAME = "libnullcuda.so"
SOURCE_DIR = Path(__file__).with_name("runtime")

# Opened by name at run time. On a machine with a GPU, the real ones must stay out of reach.
# 2.1.0 opens the driver without its version, as it words an out-of-memory error.
_DRIVER_SONAMES = (standins.DRIVER_SONAME, "libcuda.so", "libnvidia-ml.so.1")
_CUDNN_8_PART = "libcudnn_cnn_infer.so.8"  # torch opens it before a convolution
_ANY_NCCL = 22105
_DRIVER_FUNCTION = re.compile(rb"(?<=\0)(?:cu|nvml)[A-Z]\w+(?=\0)")


def built_runtime(package_dirs: Sequence[Path], cuda_version: int) -> Path:
    """The runtime for the torch in the first of `package_dirs`, and the extensions in any."""
    try:
        callers = [path for folder in package_dirs for path in standins.torch_objects(folder)]
        callers += sorted(set(extensions_in(package_dirs, cuda_version)) - set(callers))
        folder = cache_dir() / "nullcuda" / _key(callers, cuda_version)
        if folder.is_dir():
            return folder
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):
            if not folder.is_dir():
                unfinished = folder.with_suffix(".unfinished")
                shutil.rmtree(unfinished, ignore_errors=True)
                unfinished.mkdir()
                _build(unfinished, callers, cuda_version, package_dirs[0])
                unfinished.rename(folder)
    except OSError as error:
        raise Unavailable(f"cannot build nullcuda in {cache_dir()}: {error}") from error
    return folder


def _results_by_pattern() -> dict[str, str]:
    """What the functions return that need no C of their own."""
    return {
        line: result
        for name, result in (("no_ops.txt", "SUCCESS"), ("kernels.txt", "nullcuda_launch()"))
        for line in (SOURCE_DIR / name).read_text().splitlines()
        if line and not line.startswith("#")
    }


def _key(callers: Iterable[Path], cuda_version: int) -> str:
    # Names and sizes stand for the callers' contents, which take seconds to read.
    need = [cuda_version, *((path.name, path.stat().st_size) for path in callers)]
    digest = hashlib.sha256(repr(need).encode())
    generators = map(Path, (__file__, linkage.__file__, standins.__file__))
    for source in (*sorted(SOURCE_DIR.iterdir()), *generators):
        digest.update(source.read_bytes())
    return digest.hexdigest()[:16]


def _build(folder: Path, callers: Sequence[Path], cuda_version: int, packages: Path) -> None:
    cudnn = standins.required_version(packages, "cudnn")
    major, minor, patch = standins.required_version(packages, "nccl")
    imports = nvidia_imports(callers)
    imports = {name: wanted for name, wanted in imports.items() if not is_namesake(name)}
    if not any(library_name(soname) == "cudart" for soname in imports):
        raise Unavailable(
            "this build of torch does not link the CUDA runtime as a shared library, so nullcuda"
            " cannot replace it; use --torch VERSION to measure an official wheel"
        )
    patterns = _results_by_pattern()
    functions = {symbol for wanted in imports.values() for symbol in wanted.symbols}
    functions.update(_driver_functions_looked_up_by_name(callers))
    functions.update(filter(str.isidentifier, patterns), standins.EXTENSION_SYMBOLS)
    # Weak, so that a definition in the C sources takes the place of a generated one.
    generated = ['#include "nullcuda.h"'] + [
        f"__attribute__((weak)) {_definition(name, patterns, cudnn)}" for name in sorted(functions)
    ]
    runtime = folder / RUNTIME_SONAME
    options = ["-std=c11", f"-DCUDA_VERSION={cuda_version}", f"-I{SOURCE_DIR}", "-pthread"]
    options.append(f"-DNCCL_VERSION={major * 10_000 + minor * 100 + patch or _ANY_NCCL}")
    options.append(f"-DCUDNN_VERSION={standins.cudnn_number(cudnn)}")
    sources = sorted(map(str, SOURCE_DIR.glob("*.c")))
    standins.compile_library(runtime, "\n".join(generated), {}, [*options, *sources, "-ldl"])

    parts = [_CUDNN_8_PART] if "libcudnn.so.8" in imports else []
    for soname in {*imports, *_DRIVER_SONAMES, *parts}:
        # The loader insists that each version exists, and then accepts our unversioned symbols.
        versions = filter(None, set(imports.get(soname, LibraryImport()).symbols.values()))
        anchors = {f"nullcuda_version_{index}": name for index, name in enumerate(versions)}
        source = "\n".join(f"int {anchor};" for anchor in anchors)
        options = ["-nostdlib", "-Wl,--no-as-needed", str(runtime)]
        standins.compile_library(folder / soname, source, anchors, options)


def _driver_functions_looked_up_by_name(callers: Iterable[Path]) -> set[str]:
    """No symbol table lists these; c10 has their names as strings, and asserts that they exist."""
    return {
        name.decode()
        for path in callers
        if path.name == "libc10_cuda.so"
        for name in _DRIVER_FUNCTION.findall(path.read_bytes())
    }


def _definition(function: str, results: Mapping[str, str], cudnn: Sequence[int]) -> str:
    for pattern, result in results.items():
        if fnmatchcase(function, pattern):
            return f"int {function}(void) {{ return {result}; }}"
    return standins.descriptive_definition(function, cudnn, "not implemented by nullcuda") or (
        f'int {function}(void) {{ return nullcuda_unimplemented("{function}"); }}'
    )
