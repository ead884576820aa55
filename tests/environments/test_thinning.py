import ctypes
import os
import sys

import pytest

from torchleak.environments.cache import installed_versions, use_environment
from torchleak.environments.standins import compile_library, find_compiler
from torchleak.environments.thinning import drop_gpu_code
from torchleak.support.units import MIB

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or not find_compiler(), reason="needs Linux and a C compiler"
)

# The odd lengths put both ends of the GPU code inside pages that it shares with its neighbours.
SOURCE = f"""
const char before[4099] = {{[4098] = 1}};
__attribute__((section(".nv_fatbin"))) const char kernels[{4 * MIB + 5}] = {{[{MIB}] = 9}};
__attribute__((section(".after"))) const char after[3] = {{2}};
int neighbours(void) {{ return *(volatile char *)(before + 4098) + *(volatile char *)after; }}
"""


@pytest.fixture
def library(tmp_path):
    path = tmp_path / "site" / "torch" / "lib" / "libtorch_cuda.so"
    path.parent.mkdir(parents=True)
    compile_library(path, SOURCE, {}, [])
    path.write_bytes(path.read_bytes())  # a linker may leave holes of its own
    return path


def on_disk(path):
    return path.stat().st_blocks * 512


def test_gpu_code_leaves_the_disk_and_the_rest_still_loads(library):
    size, before = library.stat().st_size, on_disk(library)
    (library.parent / "libscript.so").write_text("INPUT(libtorch_cuda.so)")
    drop_gpu_code(library.parents[2])
    assert library.stat().st_size == size
    assert before - on_disk(library) > 3.9 * MIB
    assert ctypes.CDLL(str(library)).neighbours() == 3


@pytest.mark.parametrize("link", [os.link, os.symlink])
def test_a_file_that_is_also_elsewhere_is_left_alone(link, library, tmp_path):
    theirs = library.rename(tmp_path / "theirs.so")
    link(theirs, library)
    content = theirs.read_bytes()
    drop_gpu_code(library.parents[2])
    assert theirs.read_bytes() == content


@pytest.mark.parametrize("version", ["1.12.1", "2.7.0"])
def test_cuda_gets_the_whole_wheel_beside_a_thin_one(version, library, wheels):
    content = library.read_bytes()
    wheels.add_torch(version, files={"torch/lib/libtorch_cuda.so": content})
    installed = {}
    for device in ("cpu", "cuda"):
        with use_environment(version, device) as interpreter:
            (path,) = interpreter.executable.parents[1].glob("lib/*/*/torch/lib/*.so")
            installed[interpreter.build] = path
    assert on_disk(installed["lean"]) < MIB
    assert installed["full"].read_bytes() == content


def test_an_old_release_that_is_there_in_full_is_not_installed_again(wheels):
    wheels.add_torch("1.12.1")
    with use_environment("1.12.1", "cuda") as full:
        assert installed_versions() == {"1.12.1"}
        with use_environment("1.12.1") as for_cpu:
            assert for_cpu == full
