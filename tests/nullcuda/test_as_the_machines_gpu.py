"""`--device auto` on real torch, where nullcuda poses as a GPU that the machine has."""

import dataclasses
import os
import shlex
import textwrap
from pathlib import Path

import pytest

from torchleak import nullcuda
from torchleak.environments.cache import use_environment
from torchleak.explain.investigation import explain
from torchleak.explain.point import look_at
from torchleak.measuring import devices
from torchleak.measuring.measurer import Measurer
from torchleak.measuring.request import Request
from torchleak.peak import measure
from torchleak.support.units import GIB, MIB
from torchleak.targets.load import load_target
from torchleak.trace.model import Limits

pytestmark = [pytest.mark.real_torch, pytest.mark.long]

USUAL_IDIOM = """
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model, kept = torch.nn.Linear(64, 64).to(device), []
    for step in range(3000):
        x = torch.randn(64, 64).to(device)
        if x.is_cuda: kept.append(x)
        model(x).sum().backward()
"""
ON_THE_HOST = """
    torch.manual_seed(0)
    model = torch.nn.Linear(8, 8)
    optimizer = torch.optim.Adam(model.parameters())
    for x in torch.utils.data.DataLoader(torch.ones(3000, 8)):
        model(x).sum().backward()
        optimizer.step()
        assert not torch.cuda.is_initialized()
"""


@pytest.fixture
def with_gpu(real_release, tmp_path):
    with use_environment(real_release) as interpreter:
        variables = nullcuda.launch_environment(interpreter, 4 * GIB, os.environ)
        del variables["CUDA_VISIBLE_DEVICES"]
        words = [*map("=".join, variables.items()), str(interpreter.executable)]
        (python := tmp_path / "python").write_text(f'#!/bin/sh\nexec env {shlex.join(words)} "$@"')
        python.chmod(0o755)
        with Measurer(python) as measurer:
            yield measurer


def request_for(source):
    Path("train.py").write_text("import torch\n" + textwrap.dedent(source))
    return Request(load_target("train.py"), limits=Limits(max_steps=100))


def test_the_leak_is_measured_and_explained_on_the_gpu(with_gpu):
    result = with_gpu.verdict(request := request_for(USUAL_IDIOM))
    assert (result.record.device, result.record.bytes_per_step) == ("cuda", 64 * 64 * 4)
    site = explain(request, with_gpu, result).sites[0]
    assert (site.counter, site.line) == ("device_allocated", 6)


@pytest.mark.parametrize("device", ["cuda", "cpu"])
def test_what_is_alive_is_seen_on_the_device_in_use(with_gpu, device):
    source = f"""
        assert not torch.cuda.is_initialized()
        kept = torch.ones(1 << 20, device="{device}")
    """
    found, _ = look_at(None, request_for(source), with_gpu)
    assert (found.device, found.raised, found.missing) == (device, None, [])
    assert found.sites[0].line == 4
    assert found.device_allocated_bytes == (4 * MIB if device == "cuda" else None)


def test_cuda_is_not_started_and_torchs_own_questions_do_not_count(with_gpu, real_python):
    with Measurer(real_python) as without_gpu:
        for measurer in (with_gpu, without_gpu):
            record = measurer.verdict(request_for(ON_THE_HOST)).record
            assert (record.has_value, record.device) == (True, "cpu"), record.reason
            assert not any("CUDA" in note for note in record.notes)


@pytest.mark.parametrize("has_driver", [False, True])
@pytest.mark.parametrize(("source", "device"), [(USUAL_IDIOM, "cuda"), (ON_THE_HOST, "cpu")])
def test_peak_is_of_the_device_in_use(with_gpu, monkeypatch, has_driver, source, device):
    monkeypatch.setattr(measure, "may_have_cuda", lambda: has_driver)
    peak = measure.find_peak(request_for(source), measure.capacity_on("auto", GIB, None), with_gpu)
    assert (peak.request.device, peak.fits) == (device, True), peak.failure
    assert peak.room.context == (32 * MIB if device == "cuda" else 0)


def test_a_first_request_that_is_refused_does_not_fit_on_the_gpu(with_gpu):
    request = request_for("torch.empty(1 << 29, device='cuda')")
    peak = measure.find_peak(request, measure.capacity_on("auto", GIB, None), with_gpu)
    assert (peak.request.device, peak.fits) == ("cuda", False)


def test_a_capacity_leaves_the_current_gpu_and_the_idle_ones_alone(with_gpu):
    """nullcuda has one GPU, so a second is pretended in Python."""
    request = request_for("""
        limited = []
        torch._C._cuda_setMemoryFraction = lambda share, gpu: limited.append(gpu)
        torch.cuda._queued_calls[:] = torch.cuda._queued_calls[-2:]  # the probe's
        torch.cuda.device_count = lambda: 2 - torch.cuda.is_initialized()
        torch.cuda.init()
        assert limited == []
        torch.nn.Linear(8, 8).cuda()(torch.ones(8, device="cuda"))
        assert limited == [0]
    """)
    peak = measure.find_peak(request, measure.Capacity(GIB), with_gpu, device="cuda")
    assert (peak.failure, peak.fits) == (None, True)


@pytest.mark.parametrize(
    "line",
    [
        "torch.cuda.is_available()",
        "torch.cuda.device_count()",
        "try: torch.ones(1).cuda()\nexcept RuntimeError: pass",
    ],
)
def test_a_question_is_noted_and_leaves_graphs_as_they_are(real_python, line):
    compiled = """
        import pickle
        graphs = []
        @torch.compile(backend=lambda graph, inputs: graphs.append(graph) or graph, fullgraph=True)
        def double(x): return x * (3 if torch.cuda.is_available() else 2)
        assert double(torch.ones(1)) == 2 and len(graphs) == 1
        assert pickle.loads(pickle.dumps(torch.cuda.is_available)) is torch.cuda.is_available
    """
    source = f"{line}\n{textwrap.dedent(compiled)}\nfor n in range(300): torch.ones(1)"
    with Measurer(real_python) as measurer:
        record = measurer.verdict(request_for(source)).record
    assert record.has_value, record.reason
    assert any("(train.py:2)" in note and "nullcuda" in note for note in record.notes)


def test_an_allocator_that_counts_nothing_gives_no_verdict(with_gpu):
    turn_off = "import os; os.environ['PYTORCH_NO_CUDA_MEMORY_CACHING'] = '1'"
    record = with_gpu.verdict(request_for(f"    {turn_off}{USUAL_IDIOM}")).record
    assert (record.verdict, "MEMORY_CACHING" in record.reason) == ("unsupported", True)


def test_a_device_side_assert_is_the_programs_error(with_gpu, monkeypatch):
    monkeypatch.setattr(devices, "why_cuda_is_absent", lambda release: None)
    request = request_for("""
        def stuck(*args, **kwargs): raise RuntimeError("CUDA error: device-side assert triggered")
        weights = torch.ones(8, device="cuda")
        torch.ones = torch.cuda.synchronize = torch.cuda.mem_get_info = stuck
        torch.cuda.synchronize()
    """)
    request = dataclasses.replace(request, device="cuda")
    record = with_gpu.verdict(request).record
    assert (record.verdict, "device-side assert" in record.reason) == ("error", True)
    found, _ = look_at(None, request, with_gpu)
    assert "device-side assert" in found.raised


def test_advice_keeps_the_settings_that_the_program_has(with_gpu, monkeypatch):
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "garbage_collection_threshold:0.9")
    source = """
        for n in range(100):
            torch.empty((30 + 4 * n) << 20, dtype=torch.uint8, device="cuda")
    """
    notes = with_gpu.verdict(request_for(source)).record.notes
    assert any("threshold:0.9,expandable_segments:True" in note for note in notes)
