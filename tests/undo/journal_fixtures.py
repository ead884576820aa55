import sys

import pytest

from torchleak.undo import seccomp

if sys.platform != "linux":
    pytest.skip("the harness needs Linux", allow_module_level=True)

from undo.guarded import Trial


@pytest.fixture
def trial(tmp_path):
    if not seccomp.is_available():
        pytest.skip("this machine does not allow listening to system calls")
    return Trial(tmp_path)
