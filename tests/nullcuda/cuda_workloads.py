"""Ordinary CUDA code, run under nullcuda by test_real_torch.py. Prints one JSON object."""

import json
import sys
import traceback
from functools import partial

import torch
from torch import nn

MIB = 1 << 20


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


def added_by(function):
    """MiB at its peak, and MiB that its result holds."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    _result = function()
    figures = torch.cuda.max_memory_allocated(), torch.cuda.memory_allocated()
    return tuple((figure - before) / MIB for figure in figures)


def convolution_workspace():
    """It comes first, since the range is about the process's peak."""
    from torchleak.probe import nullcuda

    images = torch.zeros(1, 64, 1024, 1024, dtype=torch.half, device="cuda")
    assert "cudnn" not in nullcuda.doubts()
    assert (
        added_by(lambda: nn.functional.conv2d(images, images[0, :, :3, :3].expand(64, -1, -1, -1)))[
            0
        ]
        < 129
    )
    assert "cudnn" in nullcuda.doubts()
    least, most = nullcuda.convolutions.workspace_range()
    assert (least, most // MIB) == (0, 128 + 255)  # the input, and the result in float32
    torch.empty(1024 * MIB, dtype=torch.uint8, device="cuda")
    assert nullcuda.convolutions.workspace_range() == (0, 0)


def convolutions():
    for benchmark, layout in ((False, torch.contiguous_format), (True, torch.channels_last)):
        with torch.backends.cudnn.flags(enabled=True, benchmark=benchmark, deterministic=benchmark):
            model = nn.Sequential(
                nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ConvTranspose2d(8, 8, 2)
            )
            images = torch.ones(4, 3, 16, 16).contiguous(memory_format=layout)
            train(model, images, autocast=benchmark)
            assert model.eval()(images.cuda()).is_contiguous(memory_format=layout)
    grid = torch.zeros(4, 8, 8, 2, device="cuda", requires_grad=True)
    nn.functional.grid_sample(images.cuda(), grid, align_corners=True).sum().backward()
    assert torch.backends.cudnn.version() > 8000


def recurrent_reserve():
    """The sizes that cuDNN gave in pytorch/pytorch#2895."""
    for kind, reserve in ((nn.LSTM, 736_000_000), (nn.GRU, 864_000_000)):
        model, sequence = kind(123, 320, 4).cuda(), torch.zeros(500, 50, 123, device="cuda")
        output = 500 * 50 * 320 * 4
        assert abs(added_by(partial(model, sequence))[1] - (reserve + output) / MIB) < 4
    model = nn.LSTM(8, 16, 2, dropout=0.5, bidirectional=True, proj_size=4)
    train(model, torch.ones(5, 3, 8))
    assert len({weight.untyped_storage().data_ptr() for weight in model.parameters()}) == 1
    packed = nn.utils.rnn.pack_padded_sequence(torch.ones(5, 2, 8, device="cuda"), [5, 3])
    nn.RNN(8, 8, bias=False).cuda()(packed)[0].data.sum().backward()


def attention_by_cudnn():
    if torch.__version__ >= "2.5":
        from torch.nn.attention import SDPBackend, sdpa_kernel

        query = torch.ones(1, 8, 4096, 64, dtype=torch.half, device="cuda", requires_grad=True)
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            attend = partial(nn.functional.scaled_dot_product_attention, query, query, query)
            assert added_by(lambda: attend(is_causal=True).sum().backward())[0] < 32


def graphs():
    source, side = torch.ones(MIB, device="cuda"), torch.cuda.Stream()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            assert torch.cuda.is_current_stream_capturing()
        source.repeat(16)
        torch.cuda.current_stream().wait_stream(side)
    assert not torch.cuda.is_current_stream_capturing()
    assert added_by(graph.replay) == (0, 0)
    torch.cuda.empty_cache()
    held = torch.cuda.memory_reserved()
    del graph
    torch.cuda.empty_cache()
    assert held - torch.cuda.memory_reserved() >= 64 * MIB
    batch = torch.ones(8, 64, device="cuda")
    graphed = torch.cuda.make_graphed_callables(nn.Linear(64, 64).cuda(), (batch,))
    graphed(batch).sum().backward()


def transforms_and_factorisations():
    signal = torch.ones(4, 4096, device="cuda", requires_grad=True)
    torch.fft.irfft(torch.fft.rfft(signal)).sum().backward()
    for shape in ((600, 600), (4, 8, 8), (2, 64, 64)):
        matrix, linalg = torch.ones(shape, device="cuda"), torch.linalg
        for factorise in (
            linalg.cholesky,
            linalg.qr,
            linalg.svd,
            linalg.eigh,
            linalg.inv,
            linalg.det,
        ):
            factorise(matrix)
        for solve in (linalg.solve, torch.cholesky_solve):
            solve(matrix, matrix)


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


def timing():
    """It follows `cudnn.benchmark`, which times events too, as DDP does for its statistics."""
    from torchleak.probe import nullcuda

    torch.distributed.init_process_group(
        "nccl", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    model = nn.parallel.DistributedDataParallel(nn.Linear(8, 8).cuda())
    for _ in range(3):
        model(torch.ones(8, device="cuda")).sum().backward()
    assert model._get_ddp_logging_data()["avg_forward_compute_time"] == 1_000_000
    torch.distributed.destroy_process_group()
    assert "timed CUDA events" not in "".join(nullcuda.notes())
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    end.record()
    assert start.elapsed_time(end) > 0
    assert "timed CUDA events" in "".join(nullcuda.notes())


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
    convolution_workspace,
    mlp,
    convolutions,
    recurrent_reserve,
    attention_by_cudnn,
    graphs,
    transforms_and_factorisations,
    recurrent,
    transformer,
    classification,
    streams_and_pinned_memory,
    timing,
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
