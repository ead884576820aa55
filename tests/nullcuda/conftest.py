import os
import subprocess
import sys

import pytest

from torchleak import nullcuda
from torchleak.environments.interpreter import Interpreter
from torchleak.environments.standins import compile_library

# Each library of the miniature wheel's, with its symbols and their versions.
LINKED = {
    "libcudart.so.12": dict.fromkeys(
        ["cudaGetDeviceCount", "cudaGetErrorString", "cudaIpcGetMemHandle"], "libcudart.so.12"
    ),
    "libcublas.so.12": dict.fromkeys(["cublasSgemm_v2", "cublasSgelsBatched"], "libcublas.so.12"),
    "libcudnn.so.9": {"cudnnGetVersion": "libcudnn.so.9"},
    "libnccl.so.2": {"ncclSend": None},
    "libnccl_ep.so.0": {},
}


@pytest.fixture(autouse=True)
def _needs_linux_and_a_compiler():
    if reason := nullcuda.why_unavailable(None):
        pytest.skip(reason)


def make_wheel(prefix, version="2.4.0", cuda="12.1"):
    """An installed torch in miniature, linked like the real one to libraries that are absent."""
    if reason := nullcuda.why_unavailable(None):
        pytest.skip(reason)
    site_packages = prefix / "lib" / "python3" / "site-packages"
    library_dir = site_packages / "torch" / "lib"
    library_dir.mkdir(parents=True)
    (library_dir.parent / "__init__.py").touch()
    (library_dir.parent / "version.py").write_text(
        f"__version__ = {version!r}\ncuda: Optional[str] = {cuda!r}\n"
    )
    (site_packages / "torch-0.dist-info").mkdir()
    (site_packages / "torch-0.dist-info" / "METADATA").write_text(
        "Requires-Dist: nvidia-cudnn-cu12 (==9.1.0.70) ; platform_system == 'Linux'\n"
    )
    originals = [prefix / soname for soname in LINKED]
    for path in originals:
        source = "".join(f"int {name}(void) {{ return -1; }}" for name in LINKED[path.name])
        compile_library(path, source, LINKED[path.name], [])
    callers = "".join(
        f"long {name}(); long call_{name}(void *argument) {{ return {name}(argument); }}"
        for symbols in LINKED.values()
        for name in symbols
    )
    options = ["-Wl,--no-as-needed,--disable-new-dtags", *map(str, originals)]
    options.append("-Wl,-rpath,$ORIGIN/../../nvidia/cublas/lib:$ORIGIN")
    source = f'const char first[] = "", looked_up[] = "cuMulticastCreate"; {callers}'
    compile_library(library_dir / "libc10_cuda.so", source, {}, options)
    for path in originals:
        path.unlink()
    (prefix / "bin").mkdir()
    (prefix / "bin" / "python").symlink_to(sys.executable)
    return site_packages


@pytest.fixture(scope="session", name="make_wheel")
def _make_wheel():
    return make_wheel


@pytest.fixture(scope="session")
def wheel(tmp_path_factory):
    """Shared, so no test may change it."""
    return make_wheel(tmp_path_factory.mktemp("environment"))


@pytest.fixture
def interpreter(wheel, tmp_path_factory, monkeypatch):
    # The space is deliberate: LD_PRELOAD cannot hold one.
    monkeypatch.setenv("TORCHLEAK_CACHE", str(tmp_path_factory.getbasetemp() / "nullcuda cache"))
    return Interpreter(wheel.parents[2] / "bin" / "python", "lean", release="2.4.0")


@pytest.fixture
def run_python():
    def run(code, *arguments, variables=None):
        done = subprocess.run(
            [sys.executable, "-c", code, *map(str, arguments)],
            env={**os.environ, **(variables or {})},
            capture_output=True,
            text=True,
        )
        assert (done.returncode, done.stderr) == (0, "")
        return done.stdout.strip()

    return run
