import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from torchleak.environments.interpreter import Interpreter
from torchleak.nullcuda import DEFAULT_CAPACITY, build, launch_environment, why_unavailable
from torchleak.support.errors import Unavailable, UsageError


def runtime_folder(interpreter, environ=None):
    variables = launch_environment(interpreter, DEFAULT_CAPACITY, environ or {})
    return Path(variables["LD_LIBRARY_PATH"])


@pytest.mark.parametrize(
    ("name", "value", "named"),
    [
        ("PYTORCH_CUDA_ALLOC_CONF", "backend:cudaMallocAsync", "backend:cudaMallocAsync"),
        ("PYTORCH_ALLOC_CONF", "max_split_size_mb:64, backend : cudaMallocAsync", "MallocAsync"),
        ("PYTORCH_NO_CUDA_MEMORY_CACHING", "1", "PYTORCH_NO_CUDA_MEMORY_CACHING"),
    ],
)
def test_unserved_allocator_settings_are_refused_by_name(interpreter, name, value, named):
    with pytest.raises(UsageError, match=named):
        launch_environment(interpreter, DEFAULT_CAPACITY, {name: value})


def test_served_settings_and_the_users_libraries_are_kept(interpreter):
    environ = {
        "PYTORCH_CUDA_ALLOC_CONF": "backend:native,expandable_segments:True",
        "LD_PRELOAD": "libmine.so",
        "LD_LIBRARY_PATH": "/mine",
    }
    variables = launch_environment(interpreter, DEFAULT_CAPACITY, environ)
    assert variables["LD_PRELOAD"].endswith(":libmine.so")
    assert variables["LD_LIBRARY_PATH"].endswith(":/mine")


@pytest.mark.parametrize("capacity", [14, 1 << 70])
def test_an_absurd_capacity_is_refused(interpreter, capacity):
    with pytest.raises(UsageError, match="--capacity 14GiB"):
        launch_environment(interpreter, capacity, {})


def test_releases_before_2_0_are_unavailable():
    assert "2.0.0 or newer" in why_unavailable("1.13.1")
    assert [why_unavailable(version) for version in ("2.0.0", "2.16.0", None)] == [None] * 3


@pytest.mark.parametrize(
    ("version", "cuda", "cause"),
    [("2.4.0+cpu", None, "without CUDA"), ("1.13.1", "11.7", "2.0.0"), ("3.0.0", "14.0", "14.0")],
)
def test_a_users_unsuitable_torch_is_explained(make_wheel, tmp_path, version, cuda, cause):
    environ = {"PYTHONPATH": str(make_wheel(tmp_path, version, cuda))}
    with pytest.raises(Unavailable, match=cause):
        launch_environment(Interpreter(tmp_path / "bin" / "python"), DEFAULT_CAPACITY, environ)


def test_a_users_interpreter_shares_the_build_and_is_not_written_to(interpreter, wheel):
    before = sorted(wheel.rglob("*"))
    own = Interpreter(interpreter.executable)
    assert runtime_folder(own, {"PYTHONPATH": str(wheel)}) == runtime_folder(interpreter)
    assert sorted(wheel.rglob("*")) == before


def test_an_edited_source_is_built_again_and_only_once(interpreter, tmp_path, monkeypatch):
    original = runtime_folder(interpreter)
    monkeypatch.setattr(build, "SOURCE_DIR", shutil.copytree(build.SOURCE_DIR, tmp_path / "c"))
    with (tmp_path / "c" / "no_ops.txt").open("a") as no_ops:
        no_ops.write("cudaIpcGetMemHandle\n")

    with monkeypatch.context() as broken:
        broken.setenv("CC", "false")
        with pytest.raises(Unavailable, match="could not build"):
            runtime_folder(interpreter)
    with ThreadPoolExecutor(3) as pool:
        (rebuilt,) = set(pool.map(runtime_folder, [interpreter] * 3))
    assert rebuilt != original
    monkeypatch.setenv("CC", "false")
    assert runtime_folder(interpreter) == rebuilt
