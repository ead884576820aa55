"""Workloads for which someone has published a real GPU's figures. compare_public.py runs them.

Each is written from its report's description, and yields bytes in the order of the figures there.
"""

import json
import os
import sys
from collections.abc import Callable, Iterator

import torch
from torch import nn
from torch.cuda import max_memory_allocated, max_memory_reserved, memory_allocated, memory_reserved

Figures = Iterator[int]


def linear_leaves_workspace() -> Figures:
    nn.Linear(1, 1).cuda()(torch.zeros(1, 1).cuda())
    yield memory_allocated()


def small_tensor() -> Figures:
    kept = torch.zeros(1024, device="cuda")
    yield from (memory_allocated(), memory_reserved())
    del kept


def softmax_backward() -> Figures:
    scores = torch.zeros(5120, 2, 384, 384, dtype=torch.bfloat16, device="cuda").requires_grad_()
    mean = (weights := scores.softmax(-1)).mean()
    yield memory_allocated()
    mean.backward()
    yield from (memory_allocated(), max_memory_allocated())
    del weights


def sort() -> Figures:
    torch.zeros(400_000_000, device="cuda").sort()
    yield max_memory_allocated()


def bool_sum() -> Figures:
    torch.zeros(2900 << 20, dtype=torch.bool, device="cuda").sum(dtype=torch.int32)
    yield max_memory_allocated()


def two_linears() -> Figures:
    model = nn.Sequential(*(nn.Linear(1024, 1024, bias=False) for _ in range(2))).cuda()
    batch = torch.zeros(4, 256, 1024).cuda()
    total = model(batch).sum()
    yield memory_allocated()
    total.backward()
    yield memory_allocated()


def freed_intermediate() -> Figures:
    wide, narrow = (nn.Linear(1024, width, bias=False).cuda() for width in (1024, 1))
    batch = torch.zeros(1024, 1024).cuda()
    total = sum(narrow(wide(batch)))
    yield memory_allocated()
    del total


def wide_mlp() -> Figures:
    widths = [16, 32, 1024, 1 << 20, 1024, 32, 16]
    pairs = zip(widths, widths[1:], strict=False)  # noqa: RUF007
    model = nn.Sequential(*(nn.Linear(a, b, bias=False, device="cuda") for a, b in pairs))
    given, wanted = torch.zeros(2, 16, device="cuda")
    loss = nn.functional.mse_loss(model(given), wanted)
    yield memory_allocated()
    loss.backward()
    yield memory_allocated()


def transposed_matmul() -> Figures:
    left, right = (torch.zeros(32, 8, 151, 1024, requires_grad=True).cuda() for _ in range(2))
    yield memory_allocated()
    product = left @ right.transpose(2, 3)
    yield memory_allocated()
    del product


def embedding_matmul() -> Figures:
    embedded = nn.Embedding(10, 768)(torch.zeros(20, dtype=torch.long)).cuda()
    weight = torch.zeros(768, 768, requires_grad=True).cuda()
    embedded = embedded @ weight
    yield memory_allocated()


def growing_tensors() -> Figures:
    for depth in range(1, 11):
        kept = torch.zeros(1000, 1000, depth, device="cuda")
    yield from (max_memory_allocated(), max_memory_reserved())
    del kept


def broadcast_matmul() -> Figures:
    left = torch.zeros(8192, 32, 1, 1024, dtype=torch.bfloat16, device="cuda")
    left @ torch.zeros(1, 32, 1024, 128, dtype=torch.bfloat16, device="cuda")
    yield max_memory_allocated()


def wide_convolution() -> Figures:
    images = torch.zeros(1, 256, 2048, 1024, dtype=torch.half, device="cuda")
    convolution = nn.Conv2d(256, 256, 3, padding=1).half().cuda()
    convolution(images)
    yield from (memory_allocated(), memory_reserved())


def transposed_convolution() -> Figures:
    images = torch.zeros(1024, 1, 1024, 1024, dtype=torch.half, device="cuda")
    nn.ConvTranspose2d(1, 1, 1, bias=False).half().cuda()(images)
    yield max_memory_allocated()


def run_apart(case: Callable[[], Figures], variables: dict[str, str]) -> None:
    """In a fork, so that each begins with an empty allocator."""
    if os.fork() == 0:
        os.environ.update(variables)
        try:
            print(json.dumps(list(case())), flush=True)
        finally:
            os._exit(0 if sys.exc_info()[0] is None else 1)
    if os.wait()[1]:
        raise SystemExit(f"{case.__name__} failed")


if __name__ == "__main__":
    for name, variables in json.loads(sys.argv[1]).items():
        run_apart(globals()[name], variables)
