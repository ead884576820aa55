import re
from pathlib import Path

import pytest

from torchleak.undo.calls import KINDS

HEADERS = {"x86_64": "x86_64-*/asm/unistd_64.h", "aarch64": "asm-generic/unistd.h"}
# asm-generic names these after their 32-bit forms.
GENERIC_NAMES = {"newfstatat": "fstatat"}
FIRST_SHARED_NUMBER = 424


@pytest.mark.parametrize("machine", HEADERS)
def test_numbers_agree_with_the_kernel_headers(machine):
    headers = list(Path("/usr/include").glob(HEADERS[machine]))
    if not headers:
        pytest.skip("the kernel's headers are not installed")
    pattern = r"#define __NR(?:3264)?_(\w+)\s+(\d+)"
    known = {name: int(number) for name, number in re.findall(pattern, headers[0].read_text())}
    if machine == "aarch64":
        known.update({ours: known[theirs] for ours, theirs in GENERIC_NAMES.items()})
    for name, kind in KINDS.items():
        if name not in known and kind.x86_64 >= FIRST_SHARED_NUMBER:  # newer than these headers
            assert kind.aarch64 == kind.x86_64 and kind.x86_64 not in known.values(), name
        else:
            assert getattr(kind, machine) == known.get(name), name
