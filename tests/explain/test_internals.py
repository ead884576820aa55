import subprocess
from pathlib import Path

import pytest

import torchleak

MISSING_NAMES = """
import torch, torch.utils._python_dispatch
from torchleak.probe import internals

def numbers(version):
    return [int(part) for part in version.split(".")[:2] if part]

for name in vars(internals).values():
    if isinstance(name, internals.PrivateName) and name.get() is None:
        if numbers(name.since) <= numbers(torch.__version__):
            print(name)
"""


@pytest.mark.real_torch
def test_the_release_has_every_private_name_that_the_probe_uses(real_python):
    source = Path(torchleak.__file__).parents[1]
    command = [real_python, "-B", "-c", MISSING_NAMES]
    assert subprocess.check_output(command, cwd=source, text=True) == ""
