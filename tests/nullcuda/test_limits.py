"""What nullcuda lacks is laid at its door, and a program's own error at the program's."""

import sys
from types import SimpleNamespace

import pytest

from torchleak.measuring.measurer import Measurer
from torchleak.measuring.request import Request
from torchleak.probe.nullcuda import limits
from torchleak.targets.load import load_target


def reason_for(error, monkeypatch, failed=(), has_read_back=False):
    monkeypatch.setattr(limits, "unimplemented_calls", lambda: list(failed))
    monkeypatch.setattr(limits, "has_pretended", lambda what: has_read_back)
    return limits.why_unserved(error, "SUMMARY")


@pytest.mark.parametrize(
    ("error", "is_limit"),
    [
        (ZeroDivisionError("float division by zero"), True),
        (ValueError("math domain error"), True),
        (AssertionError(), True),
        (RuntimeError("cannot reshape tensor of 0 elements into shape [0, -1]"), True),
        (RuntimeError("max(): Expected reduction dim for input.numel() == 0."), True),
        (RuntimeError("mat1 and mat2 shapes cannot be multiplied (10x20 and 30x40)"), False),
        (ValueError("Expected input batch_size (8) to match target batch_size (4)."), False),
        (IndexError("Dimension out of range (expected to be in range of [-1, 1])"), False),
        (IndexError("index 0 is out of bounds for dimension 0 with size 0"), True),
        (KeyError("labels"), False),
        (NameError("name 'los' is not defined"), False),
        (FileNotFoundError("train.bin"), False),
    ],
)
def test_an_error_after_a_made_up_value(error, is_limit, monkeypatch):
    assert reason_for(error, monkeypatch) is None
    reason = reason_for(error, monkeypatch, has_read_back=True)
    assert bool(reason and "made-up" in reason and "SUMMARY" in reason) == is_limit


def test_an_error_after_a_failed_call(monkeypatch):
    failed = ["cuMulticastCreate", "cusparseSpMM"]
    reason = reason_for(RuntimeError("CUDA error: unknown"), monkeypatch, failed)
    assert reason.startswith("nullcuda does not implement cusparseSpMM; use dense tensors")
    own = RuntimeError("Expected all tensors to be on the same device, but found cuda:0 and cpu")
    assert reason_for(own, monkeypatch, failed) is None


def test_lightning_is_told_how_many_gpus_to_ask_for(monkeypatch):
    error = Exception("You requested gpu: [3, 1]\n But your machine only has: [0]")
    assert reason_for(error, monkeypatch).endswith("; pass --gpus 4")


def test_a_missing_host_backend_is_a_limit_only_in_old_releases(monkeypatch):
    error = RuntimeError("No backend type associated with device type cpu")
    monkeypatch.setitem(sys.modules, "torch._C._distributed_c10d", c10d := SimpleNamespace())
    assert "before torch 2.2" in reason_for(error, monkeypatch)
    c10d.FakeProcessGroup = object
    assert reason_for(error, monkeypatch) is None


@pytest.mark.real_torch
@pytest.mark.long
@pytest.mark.parametrize(
    ("step", "words"),
    [
        ("1 / torch.rand(4, device='cuda').sum().item()", "made-up"),
        ("torch.ones(4, device='cuda').untyped_storage()._share_cuda_()", "cudaIpcGetMemHandle"),
        ("print('nullcuda does not implement cudaNew', flush=True); os._exit(1)", "cudaNew"),
    ],
)
def test_such_a_run_is_unsupported(real_python, tmp_path, step, words):
    (path := tmp_path / "workload.py").write_text(f"import os, torch\ndef step():\n    {step}\n")
    with Measurer(real_python) as measurer:
        record = measurer.verdict(Request(load_target(str(path)), "nullcuda")).record
    assert record.verdict == "unsupported"
    assert words in record.reason
    assert "--device cuda" in record.reason
