"""Stand-ins for the NVIDIA libraries that an official Linux wheel links.

With them the untouched wheel imports and runs on the CPU, and sees what it would see in a full
install on a machine with no driver: every CUDA call fails, and there is no device.
"""

import os
import re
import shutil
import subprocess
import tempfile
from collections import defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from torchleak.environments.linkage import (
    LibraryImport,
    library_name,
    nvidia_imports,
    shared_objects_in,
)
from torchleak.support.errors import Unavailable

# The driver comes with a GPU, never with a wheel, and code looks for it to learn if there is one.
DRIVER_SONAME = "libcuda.so.1"

_NO_DRIVER = 35  # cudaErrorInsufficientDriver; other libraries call 1 "not initialised" or the like
_MESSAGE = "this torchleak environment has no NVIDIA libraries"
_RETURNS_TEXT = re.compile(r"Get(Error|Status)(String|Name)$|^ncclGetLastError$|^nvmlErrorString$")
_DEFINITIONS = {
    "cudaDriverGetVersion": "int cudaDriverGetVersion(int *version) { return *version = 0; }",
    "cuptiGetResultString": "int cuptiGetResultString(int status, const char **text)"
    f' {{ *text = "{_MESSAGE}"; return 0; }}',
}
# What nvcc's host stubs call. Extensions such as torchvision may be installed later, or in
# another folder, and borrow torch's runtime: these are there even where torch does not use them.
EXTENSION_SYMBOLS = (
    "__cudaGetKernel",
    "__cudaInitModule",
    "__cudaLaunchKernel",
    "__cudaRegisterManagedVar",
    "__cudaRegisterVar",
    "cudaLaunchKernel",
)


def find_compiler() -> str | None:
    """The C compiler to use: `$CC` if it names a program, else the first usual one on PATH."""
    names = (os.environ.get("CC"), "cc", "gcc", "clang")
    return next(filter(None, (shutil.which(name) for name in names if name)), None)


def write_stand_ins(site_packages: Path) -> None:
    """Generate every NVIDIA library that the packages in `site_packages` link but lack."""
    site_packages = site_packages.resolve()
    if not (site_packages / "torch" / "lib").is_dir():
        raise Unavailable(f"there is no torch in {site_packages}")
    imports = nvidia_imports(torch_objects(site_packages))
    imports.pop(DRIVER_SONAME, None)
    for soname, wanted in imports.items():
        if library_name(soname) == "cudart":
            version = next(iter(wanted.symbols.values()), None)
            wanted.symbols = dict.fromkeys(EXTENSION_SYMBOLS, version) | wanted.symbols
    cudnn = required_version(site_packages, "cudnn")

    def write(soname: str) -> None:
        wanted = imports[soname]
        folders = _folders_to_fill(soname, wanted, site_packages)
        source = "\n".join(_definition(symbol, soname, cudnn) for symbol in wanted.symbols)
        for folder in folders:
            folder.mkdir(parents=True, exist_ok=True)
            compile_library(folder / soname, source, wanted.symbols, ["-nostdlib"])

    try:
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            list(pool.map(write, imports))
    except OSError as error:
        raise Unavailable(f"cannot write stand-ins for NVIDIA's libraries: {error}") from error


def torch_objects(site_packages: Path) -> list[Path]:
    """The shared objects of torch, and of torchvision and the other torch* packages beside it."""
    packages = sorted(site_packages.glob("torch*"))
    folders = [folder for package in packages for folder in (package, package / "lib")]
    return [path for folder in folders for path in shared_objects_in(folder)]


def required_version(site_packages: Path, library: str) -> list[int]:
    """Major, minor and patch of the NVIDIA library that torch asks for; zeros if it names none."""
    for metadata in site_packages.glob("torch-*.dist-info/METADATA"):
        text = metadata.read_text(encoding="utf-8", errors="replace")
        pin = rf"Requires-Dist: nvidia.{library}\S*? ?\(?==(\d+)\.(\d+)\.(\d+)"
        if match := re.search(pin, text):
            return [int(number) for number in match.groups()]
    return [0, 0, 0]


def cudnn_number(version: Sequence[int]) -> int:
    major, minor, patch = version
    return major * (10_000 if major >= 9 else 1000) + minor * 100 + patch


def descriptive_definition(symbol: str, cudnn: Sequence[int], message: str) -> str | None:
    """C for a function that cannot just fail: it names an error, or a version that torch checks."""
    major, minor, patch = cudnn
    if symbol == "cudnnGetVersion":
        return f"long {symbol}(void) {{ return {cudnn_number(cudnn)}; }}"
    if symbol == "cudnnGetProperty":
        body = f"*value = part == 0 ? {major} : part == 1 ? {minor} : {patch}; return 0;"
        return f"int {symbol}(int part, int *value) {{ {body} }}"
    if _RETURNS_TEXT.search(symbol):
        return f'const char *{symbol}(void) {{ return "{message}"; }}'
    return None


def compile_library(
    path: Path, source: str, versions: Mapping[str, str | None], options: Sequence[str]
) -> None:
    """Compile `source` to a shared library whose soname is its file name."""
    compiler = find_compiler()
    if compiler is None:
        raise Unavailable("there is no C compiler; install gcc or clang, or name one in CC")
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        Path(scratch, "library.c").write_text(source + "\n")
        command = [compiler, "-shared", "-fPIC", "-pipe", f"-Wl,-soname,{path.name}"]
        if script := _version_script(versions):
            Path(scratch, "versions.map").write_text(script)
            command.append("-Wl,--version-script,versions.map")
        command += ["-o", str(path.absolute()), "library.c", *options]
        done = subprocess.run(
            command, cwd=scratch, stdin=subprocess.DEVNULL, capture_output=True, check=False
        )
    if done.returncode != 0:
        detail = done.stderr.decode(errors="replace").strip()[-1000:] or f"exit {done.returncode}"
        raise Unavailable(f"{compiler} could not build {path.name}; name another in CC: {detail}")


def _version_script(versions: Mapping[str, str | None]) -> str:
    by_version = defaultdict(list)
    for symbol, version in versions.items():
        if version:
            by_version[version].append(symbol)
    return "".join(f"{name} {{ {'; '.join(symbols)}; }};\n" for name, symbols in by_version.items())


def _definition(symbol: str, soname: str, cudnn: Sequence[int]) -> str:
    status = _NO_DRIVER if library_name(soname) == "cudart" else 1
    return (
        _DEFINITIONS.get(symbol)
        or descriptive_definition(symbol, cudnn, _MESSAGE)
        or f"int {symbol}(void) {{ return {status}; }}"
    )


def _folders_to_fill(soname: str, wanted: LibraryImport, site_packages: Path) -> list[Path]:
    """Where `soname` must go for each caller that cannot find it yet, outside any real package."""
    nvidia = site_packages / "nvidia"
    chosen: list[Path] = []
    for search_path in wanted.search_paths:
        if any(folder in chosen or (folder / soname).exists() for folder in search_path):
            continue
        # A caller with no such folder relies on torch having loaded the library before it.
        free = [folder for folder in search_path if folder.is_relative_to(nvidia)]
        own = [folder for folder in free if folder.parent.name == library_name(soname).lower()]
        chosen += (own or free)[:1]
    return chosen
