import os
import signal
from pathlib import Path

import pytest
from fake_torch import install_torch
from npm_once import npm_once

from torchleak.cli.console import show_progress_log
from torchleak.releases import table

__all__ = ["npm_once"]

# Background jobs ignore Ctrl-C and nohup a hang-up, which the commands under test would inherit.
# A handler is not inherited, so they get the default action.
signal.signal(signal.SIGINT, signal.default_int_handler)
if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
    signal.signal(signal.SIGHUP, lambda *_: None)
show_progress_log()


@pytest.fixture(scope="session")
def real_release():
    """The release that `real_torch` tests run on. It stays in the user's cache between runs."""
    return os.environ.get("TORCHLEAK_TEST_RELEASE", "2.8.0")


@pytest.fixture(scope="session")
def real_python(real_release):
    from torchleak.environments.cache import use_environment

    with use_environment(real_release) as interpreter:
        yield Path(interpreter.executable)


@pytest.fixture
def fake_torch(tmp_path, monkeypatch):
    """The folder of a fake torch that child processes import. They get an empty cache too."""
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site-packages"))
    monkeypatch.setenv("TORCHLEAK_CACHE", str(tmp_path / "cache"))
    return install_torch(tmp_path / "site-packages")


@pytest.fixture
def on_platform(monkeypatch):
    return lambda name: monkeypatch.setattr(table, "this_platform", lambda: name)


@pytest.fixture(autouse=True)
def _outside_the_checkout(tmp_path, monkeypatch):
    """Commands write results/ and the site into the current folder."""
    monkeypatch.chdir(tmp_path)
