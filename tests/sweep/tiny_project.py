"""A clone in miniature: two scenarios, and cached releases of the fake torch."""

import json
import os
import shutil
import subprocess
import sys
import time
import venv
from pathlib import Path

import psutil
import pytest
from fake_torch import extend_torch, install_torch

from torchleak.environments.store import CacheEntry, Manifest
from torchleak.records.model import FORMAT, Record, Timing
from torchleak.records.store import RecordStore
from torchleak.support.paths import cache_dir, shipped_dir
from torchleak.targets.catalogue import catalogued
from torchleak.trace.outcomes import METHOD

PYTHON = "{}.{}".format(*sys.version_info)
BRIEFLY = "--timing-budget=0.1"
LEAKY_FUNCTION = """
_kept = []
def register():
    if __version__ != "2.8.0":
        _kept.append(bytes(100_000))
"""
REGISTRY = '''
"""Leaks from 2.9.0 on."""
import torch
VARIANTS = {"registered": {"role": "case"}, "idle": {"role": "control"}}
DEVICES = {"cpu": "home", "mps": "control"}
TIMED = True
def setup(variant): return variant
def step(variant):
    if variant == "registered": torch.register()
'''
# Fails or waits while a file of that name lies in the project.
MOODY = '''
"""Does as it is told."""
import os, pathlib, time
DEVICES = {"cpu": "home"}
def setup():
    project = pathlib.Path(__file__).parents[1]
    if (project / "fail").exists():
        raise RuntimeError(f"cannot open {pathlib.Path.home()}/secret on {os.uname().nodename}")
    while (project / "wait").exists():
        (project / "pid.new").write_text(str(os.getpid()))
        (project / "pid.new").replace(project / "pid")
        time.sleep(0.05)
def step(): pass
'''


class Project:
    def __init__(self, folder):
        self.folder = folder
        self.results = folder / "results"

    def start(self, *command, **options):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "stdin": subprocess.DEVNULL}
        return subprocess.Popen([sys.executable, "-m", *command], text=True, **pipes, **options)

    def call(self, *command, status=0, timeout=300, **options):
        process = self.start(*command, **options)
        out, err = process.communicate(timeout=timeout)
        assert process.returncode == status, out + err
        assert "Traceback" not in out + err
        return out, err

    def run(self, *arguments, **options):
        command = ("torchleak", "run", "--no-publish", "--json", BRIEFLY)
        out, err = self.call(*command, *arguments, **options)
        return {**json.loads(out), "stderr": err}

    def entries(self, kind=Record, machine="here"):
        return [
            entry for entry in RecordStore(self.results).load(machine) if isinstance(entry, kind)
        ]

    def exported(self, release, machine="here"):
        path = self.results / machine / f"v{release}-wheels.json"
        return {name: row[0] for name, row in json.loads(path.read_text())["results"].items()}

    def store(self, release, leaked=0, machine="here", results=None, kind=Record, **fields):
        """A made-up record of `registry`."""
        fields = {
            "format": FORMAT,
            "method": METHOD,
            "scenario": "registry",
            "variant": "registered",
            "size": "quick",
            "device": "cpu",
            "torch": release,
            "workload": catalogued("registry").version,
            "date": "2026-01-01T00:00:00.000Z",
            "build": "full",
            **fields,
        }
        if kind is not Timing:
            fields = {"verdict": "leak" if leaked else "clean", "bytes_per_step": leaked, **fields}
        RecordStore(results or self.results).append(machine, [kind(**fields)])


def install(release):
    entry = CacheEntry("envs", f"{release}-full")

    def build():
        venv.create(entry.folder, symlinks=True)
        site_packages = entry.folder / "lib" / f"python{PYTHON}" / "site-packages"
        extend_torch(install_torch(site_packages, release), LEAKY_FUNCTION)
        return Manifest(release, PYTHON, {"torch": release}, "full")

    with entry.use("torch", build):
        return entry


@pytest.fixture
def project(tmp_path, monkeypatch):
    """2.8.0 and 2.9.0 are cached. No other release can be installed."""
    folder = tmp_path / "clone"
    for name in ("repro", "src/torchleak", "../home"):
        (folder / name).mkdir(parents=True)
    (folder / "repro" / "registry.py").write_text(REGISTRY)
    (folder / "repro" / "moody.py").write_text(MOODY)
    shutil.copy(shipped_dir() / "asv.conf.json", folder)
    shutil.copytree(shipped_dir() / "benchmarks", folder / "benchmarks")
    monkeypatch.chdir(folder)
    for name in list(os.environ):
        if name.startswith(("PIP_", "UV_", "PYTORCH_")):
            monkeypatch.delenv(name)
    settings = {
        "HOME": tmp_path / "home",
        "TORCHLEAK_CACHE": tmp_path / "cache",
        "TORCHLEAK_MACHINE": "here",
        "TORCHLEAK_FULL_INSTALL": 1,
        "PIP_CONFIG_FILE": os.devnull,
        "PIP_NO_INDEX": 1,
        "UV_NO_CONFIG": 1,
        "UV_OFFLINE": 1,
        "UV_PYTHON_DOWNLOADS": "never",
    }
    for name, value in settings.items():
        monkeypatch.setenv(name, str(value))
    for release in ("2.8.0", "2.9.0"):
        install(release)
    return Project(folder)


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def has_ended(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def job_folders():
    return list(cache_dir().glob("torchleak-jobs/*"))


def contents(folder: Path):
    files = (path for path in folder.rglob("*") if path.is_file() and path.suffix != ".lock")
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}
