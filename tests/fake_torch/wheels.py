"""Wheels of the fake torch, and of empty stand-ins for what is installed beside it."""

import sys
import zipfile
from pathlib import Path

_SOURCES = Path(__file__).with_name("torch")
_PYTHON = "cp{}{}".format(*sys.version_info)


def torch_wheel(folder, version, source="", commit="Unknown", tag=f"{_PYTHON}-none-any"):
    paths = _SOURCES.rglob("*.py")
    files = {f"torch/{path.relative_to(_SOURCES)}": path.read_text() for path in paths}
    files["torch/__init__.py"] += (
        f"\n__version__ = {version!r}\n"
        f"version = types.SimpleNamespace(git_version={commit!r}, cuda=None, hip=None)\n{source}"
    )
    return _wheel(folder, "torch", version, files, tag)


def add_companions(folder):
    for name, version in (("numpy", "2.1.0"), ("setuptools", "69.0"), ("psutil", "7.0")):
        files = {f"{name}/__init__.py": f"__version__ = {version!r}"}
        _wheel(folder, name, version, files, "py3-none-any")


def _wheel(folder, name, version, files, tag):
    info = f"{name}-{version}.dist-info"
    files[f"{info}/METADATA"] = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
    files[f"{info}/WHEEL"] = f"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: {tag}\n"
    files[f"{info}/RECORD"] = "".join(f"{file},,\n" for file in (*files, f"{info}/RECORD"))
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"{name}-{version}-{tag}.whl"
    with zipfile.ZipFile(path, "w") as wheel:
        for file, text in files.items():
            wheel.writestr(file, text)
    return path
