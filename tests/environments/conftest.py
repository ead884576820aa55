"""A private cache and a folder of tiny wheels that pass for torch and its dependencies."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from torchleak.environments import cache, pythons, standins

PYTHON = "{}.{}".format(*sys.version_info)
# Just enough of torch and numpy for the training step that proves an install.
ANYTHING = """
class Anything:
    def __getattr__(self, name): return self
    def __call__(self, *arguments): return self
    def item(self): return 24
nn = from_numpy = ones = Anything()
"""
GPU_ONLY = ("nvidia-cublas-cu12", "cuda-bindings", "triton")


class Wheels:
    def __init__(self, folder):
        self.folder = folder
        folder.mkdir()

    def add(self, name, version, requires=(), source="", padding=0, files=()):
        module = name.replace("-", "_")
        info = f"{module}-{version}.dist-info"
        files = {
            **dict(files),
            f"{module}/__init__.py": f"__version__ = {version!r}\n{ANYTHING}\n{source}",
            f"{module}/padding": "x" * padding,
            f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
            + "".join(f"Requires-Dist: {text}\n" for text in requires),
            f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        }
        files[f"{info}/RECORD"] = "".join(f"{file},,\n" for file in (*files, f"{info}/RECORD"))
        path = self.folder / f"{module}-{version}-py3-none-any.whl"
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as wheel:
            for file, text in files.items():
                wheel.writestr(file, text)
        return path

    def add_torch(self, version, **options):
        requires = ["sympy", "optree; extra == 'optree'", *GPU_ONLY]
        return self.add("torch", version, requires, **options)


@pytest.fixture
def no_settings(tmp_path, monkeypatch):
    """None of this machine's pip or uv settings."""
    for name in list(os.environ):
        if name.startswith(("PIP_", "UV_", "TORCHLEAK_")) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("UV_NO_CONFIG", "1")
    monkeypatch.setenv("UV_PYTHON_DOWNLOADS", "never")
    monkeypatch.setenv("TORCHLEAK_CACHE", str(tmp_path / "the caché"))


@pytest.fixture
def wheels(no_settings, tmp_path, monkeypatch):
    wheels = Wheels(tmp_path / "wheels")
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(wheels.folder))
    monkeypatch.setattr(pythons, "PREFERRED", PYTHON)
    monkeypatch.setattr(pythons, "wheel_pythons", lambda version: [PYTHON])
    monkeypatch.setattr(cache, "wheel_pythons", lambda version: [PYTHON])
    monkeypatch.setattr(cache, "this_platform", lambda: "linux-x86_64")
    monkeypatch.setattr(standins, "find_compiler", lambda: "cc")
    monkeypatch.setattr(standins, "write_stand_ins", lambda site: Path(site, "stand-ins").touch())
    for name, version in [
        ("numpy", "1.26.4"),
        ("numpy", "2.1.0"),
        ("setuptools", "69.0"),
        ("psutil", "7.0"),
    ]:
        wheels.add(name, version)
    for name in ("sympy", *GPU_ONLY):
        wheels.add(name, "1.0")
    for version in ("2.1.2", "2.5.1", "2.8.0"):
        wheels.add_torch(version, padding=2_000_000)
    yield wheels
    cache._over_budget.clear()


@pytest.fixture
def version_of():
    """The version of a module as the probe would import it, or None."""

    def ask(interpreter, module):
        folders = [str(folder) for folder in interpreter.package_dirs]
        code = f"import sys; sys.path += {folders}; import {module}; print({module}.__version__)"
        environment = {**os.environ, **interpreter.environment}
        done = subprocess.run(
            [interpreter.executable, "-c", code], env=environment, capture_output=True, text=True
        )
        return done.stdout.strip() or None

    return ask
