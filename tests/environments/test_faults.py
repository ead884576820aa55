"""Installs that are cut short, each in a process of its own."""

import os
import resource
import signal
import socket
import subprocess
import sys

import psutil
import pytest

from torchleak.environments import budget, store
from torchleak.environments.cache import installed_versions, prefetch, use_environment
from torchleak.environments.installer import explain_failure
from torchleak.support.errors import Unavailable

PRELUDE = """
import sys, threading
from torchleak.environments import pythons
from torchleak.environments.cache import prefetch, use_environment
from torchleak.cli.console import show_progress_log
show_progress_log()
pythons.PREFERRED = "%d.%d" % sys.version_info[:2]
pythons.wheel_pythons = lambda version: [pythons.PREFERRED]
"""
HOLD = "with use_environment('2.8.0'): print('ready', flush=True); sys.stdin.read()"
IN_BACKGROUND = "threading.Thread(target=prefetch, args=['2.8.0'], daemon=True).start(); input()"


@pytest.fixture
def start(wheels, monkeypatch):
    monkeypatch.setenv("TORCHLEAK_FULL_INSTALL", "1")
    started = []

    def start(code, variables=(), **options):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        environment = {**os.environ, **dict(variables)}
        command = [sys.executable, "-c", PRELUDE + code]
        started.append(subprocess.Popen(command, env=environment, text=True, **pipes, **options))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.wait()


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize("ending", ["ctrl-c", "kill -9", "exit during a prefetch"])
def test_uv_ends_with_the_command_and_the_install_resumes(ending, start):
    with socket.create_server(("127.0.0.1", 0)) as silent_index:
        silent_index.settimeout(60)
        address = f"http://127.0.0.1:{silent_index.getsockname()[1]}"
        process = start(
            IN_BACKGROUND if "prefetch" in ending else HOLD,
            {"UV_DEFAULT_INDEX": address, "UV_HTTP_TIMEOUT": "600"},
        )
        connection, _ = silent_index.accept()
        with connection:
            children = psutil.Process(process.pid).children(recursive=True)
            assert "uv" in [child.name() for child in children]
            if "prefetch" not in ending:
                process.send_signal(signal.SIGINT if ending == "ctrl-c" else signal.SIGKILL)
            process.communicate("\n", timeout=60)
            connection.settimeout(60)
            while connection.recv(4096):  # until uv's end closes
                pass
    assert installed_versions() == set()
    prefetch("2.8.0")
    assert installed_versions() == {"2.8.0"}
    assert all(map(has_ended, children))


def test_two_runs_build_once_and_hold_it_against_pruning(start):
    runs = [start(HOLD), start(HOLD)]
    assert [run.stdout.readline() for run in runs] == ["ready\n"] * 2
    notices = ""
    for run in runs:
        assert budget.prune(None)[0] == []
        run.kill()
        notices += run.communicate()[1]
    assert notices.count("Installing torch") == 1
    assert [entry.name for entry in budget.prune(None)[0]] == ["2.8.0-full"]


def test_a_full_disk_leaves_the_cache_usable(start):
    prefetch("2.1.2")
    process = start(
        HOLD, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, 500_000))
    )
    assert "is full. Free some space" in process.communicate(timeout=60)[1]
    assert [entry.name for entry in store.entries()] == ["2.1.2-full"]
    prefetch("2.8.0")
    assert installed_versions() == {"2.1.2", "2.8.0"}


def test_uvs_words_for_a_full_disk_are_not_taken_for_the_network(no_settings):
    output = "error: Failed to fetch torch\n  Caused by: No space left on device (os error 28)"
    assert "is full" in str(explain_failure("torch", output))


def test_a_cache_that_cannot_be_written_names_the_variable(wheels, monkeypatch):
    monkeypatch.setenv("TORCHLEAK_CACHE", str(wheels.add("file", "1") / "cache"))
    with pytest.raises(Unavailable, match="Set TORCHLEAK_CACHE"), use_environment("2.8.0"):
        pass
