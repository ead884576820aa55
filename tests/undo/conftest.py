"""A user whose project has files to lose, and who runs torchleak as a command."""

import contextlib
import json
import os
import platform
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from probe.program.conftest import PARTS, write
from released.outside import User
from sweep.tiny_project import project

__all__ = ["project"]

# As a kernel without seccomp would, it fails that call for the command that follows.
WITHOUT_SECCOMP = """
import ctypes, os, platform, struct, sys
seccomp = {"x86_64": 317, "aarch64": 277}[platform.machine()]
rows = (0x20, 0, 0, 0), (0x15, 0, 1, seccomp), (6, 0, 0, 0x50000 | 38), (6, 0, 0, 0x7FFF0000)
code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *row) for row in rows))
prctl, number = ctypes.CDLL(None).prctl, ctypes.c_ulong
assert prctl(38, *map(number, (1, 0, 0, 0))) == 0
assert prctl(22, number(2), struct.pack("HP", len(rows), ctypes.addressof(code))) == 0
os.execv(sys.argv[1], sys.argv[1:])
"""


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def snapshot(folder):
    def describe(path):
        status = path.lstat()
        return status.st_mode, path.is_file() and (status.st_mtime_ns, path.read_bytes())

    return {str(path.relative_to(folder)): describe(path) for path in Path(folder).rglob("*")}


class Trainer(User):
    """Has the module `parts`, with `train` and `keep`."""

    def __init__(self, root, *, is_real=False):
        """`is_real`: with the real releases in torchleak's usual cache."""
        (root / "home").mkdir()
        super().__init__(root, root / "home")
        if is_real:
            self.environment = {**os.environ, "COLUMNS": "200"}
        self.environment["STARTED_BY"] = str(root)
        self.plant({"parts.py": PARTS})
        self.said = ""

    def plant(self, files):
        write(files, self.folder)

    def files(self):
        return snapshot(self.folder)

    def read(self, name):
        return (self.folder / name).read_text()

    def wait_for(self, name, process):
        wait_until(lambda: (self.folder / name).exists() or process.poll() is not None)
        assert process.poll() is None, process.communicate()

    def start(self, *arguments):
        return subprocess.Popen(
            [*self.command, *map(str, arguments)],
            cwd=self.folder,
            env=self.environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )

    def finish(self, process, status=0):
        """What went to stderr is left in `said`."""
        printed, self.said = process.communicate(timeout=300)
        assert process.returncode == status, printed + self.said
        assert "src/torchleak/" not in self.said
        return printed

    def call(self, *arguments, status=0):
        return self.finish(self.start(*arguments), status)

    def json(self, command, *arguments, status=0):
        return json.loads(self.call(command, "--json", *arguments, status=status))

    def undone(self, answer):
        return [os.path.relpath(path, self.folder) for path in answer["undone"]]

    def run_plainly(self, *command):
        variables = {**self.environment, "PYTHONDONTWRITEBYTECODE": "1"}
        subprocess.run(list(map(str, command)), cwd=self.folder, env=variables, check=True)

    def lose_the_kernels_help(self):
        if sys.platform == "linux" and platform.machine() in ("x86_64", "aarch64"):
            self.command = [sys.executable, "-c", WITHOUT_SECCOMP, *self.command]

    def processes(self):
        """All that this user has started, and that are still there."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get("STARTED_BY") == self.environment["STARTED_BY"]:
                    found.append(process)
        return found

    def kill_everything(self):
        for end in (psutil.Process.suspend, psutil.Process.kill):
            for process in self.processes():
                with contextlib.suppress(psutil.Error):
                    end(process)


@pytest.fixture
def trainer(tmp_path):
    """Has a small torch as 2.7.1 and as 2.8.0."""
    trainer = Trainer(tmp_path)
    trainer.install("2.7.1")
    trainer.python = trainer.install("2.8.0")
    yield trainer
    trainer.kill_everything()


@pytest.fixture
def real_trainer(tmp_path, real_python):
    trainer = Trainer(tmp_path, is_real=True)
    trainer.python = real_python
    yield trainer
    trainer.kill_everything()


@pytest.fixture
def namespace():
    """Makes a namespace with `unshare`'s options. Gives the process that holds it."""
    with contextlib.ExitStack() as held:

        def make(option):
            try:
                command = ["unshare", option, "sh", "-c", "echo; exec cat"]
                holder = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            except FileNotFoundError:
                pytest.skip("needs unshare")
            if not held.enter_context(holder).stdout.readline():
                pytest.skip("this user cannot make a namespace")
            return str(holder.pid)

        yield make
