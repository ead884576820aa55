import contextlib
import json
import os
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest


class Watcher:
    """Each run has a session of its own, as under a terminal or a batch scheduler."""

    def __init__(self):
        self.started = []

    def start(self, source, *options, command=(sys.executable, "job.py"), **more):
        Path("job.py").write_text(textwrap.dedent(source))
        words = [sys.executable, "-m", "torchleak", "watch", "--report", "r.json", *options]
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        process = subprocess.Popen(
            [*words, "--", *command], text=True, start_new_session=True, **pipes, **more
        )
        self.started.append(process)
        return process

    def run(self, source, *options, stdin="", **more):
        process = self.start(source, *options, **more)
        out, err = process.communicate(stdin, timeout=600)
        return subprocess.CompletedProcess(process.args, process.returncode, out, err)

    @property
    def report(self):
        return json.loads(Path("r.json").read_text())

    def wait_for(self, condition):
        deadline = time.monotonic() + 120
        while not (os.path.exists("r.json") and condition(self.report)):
            assert time.monotonic() < deadline
            time.sleep(0.05)


@pytest.fixture
def watch():
    watcher = Watcher()
    yield watcher
    for process in watcher.started:
        with process, contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
