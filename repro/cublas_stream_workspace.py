"""Every CUDA stream that multiplies matrices gets a cuBLAS workspace and keeps it.

From 2.0 PyTorch allocates cuBLAS's scratch memory itself, once for each pair of handle and stream,
and keeps it through empty_cache. Code that makes a new stream per request or per graph capture
sees allocated memory climb by several MiB each time, until torch.cuda.Stream() has handed out all
32 streams of its pool. Streams do not share segments either, so a workspace that is smaller than
its segment pins the rest of it: a large cache, and fragmentation, but not a leak.

The report captures a CUDA graph on each new stream. The capture is left out here, since the stream
alone causes the growth. From 2.15 keeping workspaces is opt-in (TORCH_CUBLAS_WORKSPACE_CACHE=1).
"""

from __future__ import annotations

import sys
from types import SimpleNamespace

import torch

VARIANTS = {
    "new_stream": {"role": "case", "about": "Each step runs a linear layer on a new stream."},
    "one_stream": {"role": "control", "about": "Every step uses the same side stream."},
    "clear_workspaces": {
        "role": "workaround",
        "about": "A new stream each step, then torch._C._cuda_clearCublasWorkspaces().",
        "warning": "The call is private, and frees memory that a captured CUDA graph may use.",
    },
}
SIZES = {
    "quick": {"rows": 256, "inputs": 256, "outputs": 128},
    "report": {"rows": 256, "inputs": 256, "outputs": 128},
}
DEVICES = {"cuda": "home"}
UPSTREAM = {
    "url": "https://github.com/pytorch/pytorch/issues/99196",
    "claim": "GPU memory grows with each CUDA graph of a linear layer, captured on a new stream; "
    "expected, since workspaces are not shared between streams.",
    "device": "cuda",
    "introduced": "2.0.0",
    "fixed": None,
    "also": [
        "https://github.com/pytorch/pytorch/issues/95668",
        "https://github.com/pytorch/pytorch/issues/184084",
    ],
    "symptoms": [
        "GPU memory grows with each new torch.cuda.Stream or CUDA graph",
        "torch.cuda.empty_cache does not release memory",
        "memory stays allocated after a matmul",
    ],
}


def setup(device: str, variant: str, size: str) -> SimpleNamespace:
    chosen = SIZES[size]
    return SimpleNamespace(
        variant=variant,
        layer=torch.nn.Linear(chosen["inputs"], chosen["outputs"], bias=False).to(device),
        batch=torch.zeros(chosen["rows"], chosen["inputs"], device=device),
        stream=torch.cuda.Stream(),
    )


def step(state: SimpleNamespace) -> None:
    stream = state.stream if state.variant == "one_stream" else torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream), torch.no_grad():
        state.layer(state.batch)
    stream.synchronize()
    if state.variant == "clear_workspaces":
        torch._C._cuda_clearCublasWorkspaces()


if __name__ == "__main__":
    variant, device, size = sys.argv[1:] + ["new_stream", "cuda", "quick"][len(sys.argv) - 1 :]
    state = setup(device, variant, size)
    for done in range(10, 51, 10):
        for _ in range(10):
            step(state)
        print(f"step {done}: {torch.cuda.memory_allocated():,} B allocated")
