import contextlib
import json
import subprocess
import sys
import time

import psutil
import pytest

from torchleak.cli.main import main
from torchleak.environments import prefetching

ENDLESS_INSTALL = "import time; time.sleep(600)"


def test_a_new_guess_and_closing_both_end_the_install(monkeypatch):
    monkeypatch.setattr(prefetching, "_ENTRY", ENDLESS_INSTALL)
    before = set(psutil.Process().children())
    prefetcher = prefetching.Prefetcher("cpu")
    prefetcher.fetch("2.5.0")
    prefetcher.fetch("2.6.0")
    assert len(set(psutil.Process().children()) - before) == 1
    prefetcher.close()
    assert not set(psutil.Process().children()) - before


def test_an_install_ends_when_its_parent_is_gone():
    parent = (
        "import os, psutil, torchleak.environments.prefetching as p; "
        f"p._ENTRY = {ENDLESS_INSTALL!r}; (held := p.Prefetcher('cpu')).fetch('2.5.0'); "
        "print(psutil.Process().children()[0].pid, flush=True); os._exit(0)"
    )
    pid = int(subprocess.check_output([sys.executable, "-c", parent], timeout=60))
    deadline = time.monotonic() + 30
    with contextlib.suppress(psutil.NoSuchProcess):
        while psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
            assert time.monotonic() < deadline
            time.sleep(0.02)


@pytest.mark.real_torch
def test_a_real_release_is_measured_once(real_release, real_python, tmp_path, capsys):
    (tmp_path / "kept.py").write_text(
        "import torch\nkept = []\ndef step():\n    kept.append(torch.ones(4096))\n"
    )
    for reused in ([], [real_release]):
        assert main(["bisect", "kept.py", "--torch", real_release, "--steps", "100", "--json"]) == 0
        found = json.loads(capsys.readouterr().out)
        assert (found["affected"], found["reused"]) == ([[real_release, real_release]], reused)
