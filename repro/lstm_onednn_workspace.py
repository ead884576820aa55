"""Training an LSTM on the CPU needs more memory since oneDNN runs it.

nn.LSTM used to be a loop of torch's own operators, each of which saved what its gradient needed.
It now hands a whole layer to oneDNN, which is much faster. oneDNN keeps one workspace for the
backward pass, about twice the size of those saved tensors, and takes scratch memory on top. Part of
that is never written, so resident memory rises less than what is allocated. Turning oneDNN off
brings back the loop, with its memory and its speed.
"""

from __future__ import annotations

import sys

import torch

VARIANTS = {
    "onednn": {"role": "case", "figure": "peak", "about": "Forward and backward through nn.LSTM."},
    "native": {"role": "control", "about": "The same with torch.backends.mkldnn.enabled = False."},
}
SIZES = {
    "quick": {"width": 4, "tokens": 2, "batch": 2},
    "report": {"width": 4, "tokens": 2, "batch": 2},
}
TIMING_SIZE = {"width": 64, "tokens": 32, "batch": 128}
DEVICES = {"cpu": "home"}
UPSTREAM = {
    "url": None,
    "claim": "No report was found. The change that gave the LSTM to oneDNN was made for speed.",
    "device": "cpu",
    "introduced": None,
    "fixed": None,
    "also": ["https://github.com/pytorch/pytorch/pull/91158"],
    "symptoms": [
        "OOM",
        "out of memory after upgrade",
        "torch.nn.LSTM",
        "mkldnn_rnn_layer",
    ],
}


def setup(device: str, variant: str, size: str) -> tuple[torch.nn.LSTM, torch.Tensor]:
    torch.backends.mkldnn.enabled = variant == "onednn"
    shape = SIZES[size]
    lstm = torch.nn.LSTM(shape["width"], shape["width"]).to(device)
    return lstm, torch.randn(shape["tokens"], shape["batch"], shape["width"], device=device)


def step(state: tuple[torch.nn.LSTM, torch.Tensor]) -> None:
    lstm, sequences = state
    lstm(sequences)[0].sum().backward()


if __name__ == "__main__":
    import resource

    SIZES.update(timing=TIMING_SIZE)
    variant, device, size = sys.argv[1:] + ["onednn", "cpu", "timing"][len(sys.argv) - 1 :]
    state = setup(device, variant, size)
    print(f"before: ru_maxrss {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss:,}")
    step(state)
    print(f"after a step: ru_maxrss {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss:,}")
