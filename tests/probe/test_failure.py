"""What a library's error says about why the program ended."""

import pytest

from torchleak.probe.devices import Device
from torchleak.probe.failure import describe


@pytest.mark.parametrize(
    ("text", "resource"),
    [
        ("CUDA driver error: out of memory", "device"),
        ("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`", "device"),
        ("Triton Error [CUDA]: out of memory", "device"),
        ("Invalid buffer size: 18.00 GB", "device"),
        ("unable to write to file </torch_51_9_0>: No space left on device (28)", "host"),
        ("[Errno 28] No space left on device: 'last.pt'", None),
    ],
)
def test_what_ran_out(text, resource):
    exhaustion = describe(RuntimeError(text), Device()).ending.exhaustion
    assert (exhaustion and exhaustion.resource) == resource


@pytest.mark.parametrize(("here", "how"), [("4", "cut_short"), ("8", "failed")])
def test_only_another_nodes_end_is_no_error(monkeypatch, here, how):
    monkeypatch.setenv("WORLD_SIZE", "8")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", here)
    assert describe(RuntimeError("Connection closed by peer"), Device()).ending.how == how
