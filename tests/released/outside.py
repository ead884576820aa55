"""A user's folder and cache, with releases of the fake torch."""

import json
import os
import subprocess
import sys
import textwrap
import venv
from pathlib import Path

from fake_torch import install_torch

CHECKOUT = Path(__file__).parents[2]
FORMAT_1 = Path(__file__).with_name("format_1")
PYTHON = "{}.{}".format(*sys.version_info)
CLEAN = "def step():\n    pass\n"
LEAKY = "kept = []\ndef step():\n    kept.append(bytearray(100_000))\n"
CYCLIC = "def step():\n    ring = [bytearray(100_000)]\n    ring.append(ring)\n"
BROKEN = "def step():\n    raise RuntimeError('planted')\n"


class User:
    """Can install nothing: only the releases put in the cache by `install` exist."""

    def __init__(self, root, home):
        self.folder, self.cache = root / "project", root / "cache"
        self.folder.mkdir()
        self.command = [sys.executable, "-m", "torchleak"]
        # Variables of the allocators would enter the digest of a record's settings.
        left_out = ("PIP_", "UV_", "XDG_", "TORCHLEAK_", "PYTORCH_", "CUBLAS_", "ONEDNN_", "DNNL_")
        left_out += ("LRU_CACHE_", "LD_PRELOAD", "OMP_", "MKL_", "PYTHONPATH", "PYTEST_")
        self.environment = {
            **{name: value for name, value in os.environ.items() if not name.startswith(left_out)},
            "HOME": str(home),
            "COLUMNS": "200",
            "TORCHLEAK_CACHE": str(self.cache),
            "TORCHLEAK_MACHINE": "here",
            "TORCHLEAK_FULL_INSTALL": "1",
            "PIP_CONFIG_FILE": os.devnull,
            "PIP_NO_INDEX": "1",
            "UV_NO_CONFIG": "1",
            "UV_OFFLINE": "1",
            "UV_PYTHON_DOWNLOADS": "never",
        }

    def install(self, release):
        """A cached environment as 0.1.0 leaves it. Returns its interpreter."""
        folder = self.cache / "envs" / f"{release}-full"
        venv.create(folder, symlinks=True)
        install_torch(folder / "lib" / f"python{PYTHON}" / "site-packages", release)
        packages = {"torch": release, "numpy": "1.26.4"}
        manifest = {"torch": release, "python": PYTHON, "packages": packages, "build": "full"}
        (folder / "torchleak.json").write_text(json.dumps({**manifest, "shadows": False}))
        return folder / "bin" / "python"

    def write(self, source, name="case.py"):
        (self.folder / name).write_text(textwrap.dedent(source))
        return name

    def start(self, *arguments):
        return subprocess.Popen(
            [*self.command, *arguments],
            cwd=self.folder,
            env=self.environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def call(self, *arguments, status=0):
        with self.start(*arguments) as process:
            try:
                out, err = process.communicate(timeout=600)
            finally:
                process.kill()
        assert process.returncode == status, out + err
        return out

    def json(self, command, *arguments, status=0):
        answer = json.loads(self.call(command, "--json", *arguments, status=status))
        assert answer["schema"] == 1
        return answer


def records_in(folder):
    files = sorted(folder.rglob("*.jsonl"))
    return [json.loads(line) for file in files for line in file.read_text().splitlines()]


def assert_keys(answer, pinned):
    """`pinned` maps a path to the keys of each object there. `*` is every item or value."""
    for path, keys in pinned.items():
        found = [answer]
        for part in filter(None, path.split(".")):
            found = [child for parent in found for child in _children(parent, part)]
        assert found, f"nothing is at {path!r}"
        for fields in found:
            missing = set(keys.split()) - fields.keys()
            assert not missing, f"{path or 'the answer'} lacks {sorted(missing)}"


def _children(parent, part):
    if part == "*":
        children = parent.values() if isinstance(parent, dict) else parent
    else:
        children = [parent[part]]
    return [child for child in children if child is not None]
