"""Ordinary CUDA code, run under nullcuda by test_real_torch.py. Prints one JSON object."""

import json
import sys
import traceback

import torch
from torch import nn


def train(model, batch, autocast=False, **optimizer_options):
    model, batch = model.cuda(), batch.cuda()
    optimizer = torch.optim.AdamW(model.parameters(), **optimizer_options)
    scaler = torch.cuda.amp.GradScaler(enabled=autocast)
    for _ in range(2):
        optimizer.zero_grad()
        with torch.autocast("cuda", enabled=autocast):
            output = model(batch)
            loss = (output[0] if isinstance(output, tuple) else output).float().square().mean()
        scaler.scale(loss).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
    assert all(parameter.grad.is_cuda for parameter in model.parameters())


def mlp():
    for options in ({"foreach": False}, {"foreach": True}, {"fused": True}):
        model = nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.Dropout(), nn.Linear(64, 8))
        train(model, torch.ones(32, 64), **options)


def convolution_with_cudnn_asked_for():
    torch.backends.cudnn.enabled = torch.backends.cudnn.benchmark = True
    with torch.backends.cudnn.flags(enabled=True):
        layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2)
        train(nn.Sequential(*layers), torch.ones(4, 3, 16, 16), autocast=True)
    assert not torch.backends.cudnn.enabled
    assert torch.backends.cudnn.version() > 8000


def recurrent():
    for tokens in (8, 4000):  # the backward pass of a long batch sorts its indices
        model = nn.Sequential(nn.Embedding(50, 16), nn.LSTM(16, 16))
        train(model, torch.zeros(2, tokens, dtype=torch.long))


def transformer():
    for autocast in (False, True):
        train(nn.TransformerEncoderLayer(64, 4, batch_first=True), torch.ones(2, 16, 64), autocast)


def classification():
    logits = torch.randn(8, 10, device="cuda", requires_grad=True)
    nn.functional.cross_entropy(logits, torch.randint(10, (8,), device="cuda")).backward()
    assert logits.topk(3).indices.shape == (8, 3)
    assert torch.rand(100_000, device="cuda").sort().values.cumsum(0).shape == (100_000,)


def streams_and_pinned_memory():
    pinned = torch.arange(4.0).pin_memory()
    assert pinned.is_pinned() and pinned.tolist() == [0, 1, 2, 3]
    assert not torch.ones(4).is_pinned()
    stream = torch.cuda.Stream(priority=-1)
    assert stream.priority == -1
    with torch.cuda.stream(stream):
        moved = pinned.to("cuda", non_blocking=True)
    moved.record_stream(torch.cuda.current_stream())
    stream.record_event().synchronize()
    assert moved.tolist() == [0, 1, 2, 3]


def kernels_compiled_at_run_time():
    assert torch.special.i0(torch.ones(8, device="cuda")).lgamma().is_cuda


def profiler():
    with torch.profiler.profile() as profile:
        torch.ones(8, device="cuda").sum()
    assert any(event.name == "aten::sum" for event in profile.events())


def memory_history():
    torch.cuda.memory._record_memory_history(True)
    kept = torch.empty(1 << 20, device="cuda")
    assert "memory_history" in repr(torch.cuda.memory._snapshot()["segments"]), kept.shape
    torch.cuda.memory._record_memory_history(False)


def out_of_memory():
    assert torch.cuda.device_count() == 1
    capacity = torch.cuda.get_device_properties(0).total_memory
    kept = torch.zeros(capacity * 3 // 4, dtype=torch.uint8, device="cuda")
    try:
        kept.clone()
    except torch.cuda.OutOfMemoryError:
        del kept
        torch.cuda.empty_cache()
        assert torch.cuda.mem_get_info() == (capacity - torch.cuda.memory_reserved(), capacity)
    else:
        raise AssertionError("one and a half times the capacity fitted")


WORKLOADS = (
    mlp,
    convolution_with_cudnn_asked_for,
    recurrent,
    transformer,
    classification,
    streams_and_pinned_memory,
    kernels_compiled_at_run_time,
    profiler,
    memory_history,
    out_of_memory,
)


def main(source_folder):
    sys.path.append(source_folder)
    from torchleak.probe import nullcuda

    nullcuda.prepare()
    notes_at_start = nullcuda.notes()
    failures = {}
    for workload in WORKLOADS:
        try:
            workload()
        except Exception:
            failures[workload.__name__] = traceback.format_exc()[-600:]
    report = {"failures": failures, "unimplemented": nullcuda.unimplemented_calls()}
    print(json.dumps({**report, "notes_at_start": notes_at_start, "notes": nullcuda.notes()}))


if __name__ == "__main__":
    main(sys.argv[1])
