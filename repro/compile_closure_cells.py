"""On Python 3.11, calling a compiled closure keeps everything that it captured.

Dynamo runs compiled code in a frame of its own. It copied the closure's cells into that frame, and
the code's first instruction then copied them again over the top, so each cell gained a reference
for good. Whatever the cell holds, a tensor here, is never freed.

Wrapping a new function in torch.compile at every step also leaves a few small Python objects on
later releases. That is a separate and far smaller growth, which the control shares.
"""

from __future__ import annotations

import sys

import torch

VARIANTS = {
    "captured": {
        "role": "case",
        "about": "The compiled function reads a new tensor from its closure.",
    },
    "passed": {"role": "control", "about": "The same tensor reaches the function as an argument."},
}
SIZES = {"quick": {"elements": 65536}, "report": {"elements": 65536}}
DEVICES = {"cpu": "home"}
UPSTREAM = {
    "url": "https://github.com/pytorch/pytorch/issues/119607",
    "claim": "A compiled model's CUDA memory is never freed on 2.2.0; the fix found closure cells "
    "leaking on Python 3.11 and later.",
    "device": "cuda",
    "introduced": None,
    "fixed": "2.3.1",
    "also": [
        "https://github.com/pytorch/pytorch/pull/124238",
        "https://github.com/pytorch/pytorch/pull/126235",
    ],
    "seen": "2.2.0",
    "symptoms": [
        "a torch.compile model is never freed",
        "GPU memory stays allocated after del model",
        "Dynamo on Python 3.11",
    ],
}
PRELOAD = ("torch._dynamo",)


def setup(device: str, variant: str, size: str) -> tuple[str, torch.Tensor]:
    if not hasattr(torch, "compiler"):
        raise NotImplementedError("needs a torch.compile that supports Python 3.11, from 2.1")
    return variant, torch.ones(SIZES[size]["elements"], device=device)


def step(state: tuple[str, torch.Tensor]) -> None:
    variant, signal = state
    gain = torch.full_like(signal, 2.0)
    if variant == "captured":
        torch.compile(lambda x: x * gain, backend="eager")(signal)
    else:
        torch.compile(lambda x, factor: x * factor, backend="eager")(signal, gain)


if __name__ == "__main__":
    import resource

    variant, device, size = sys.argv[1:] + ["captured", "cpu", "quick"][len(sys.argv) - 1 :]
    state = setup(device, variant, size)
    for done in range(100, 501, 100):
        for _ in range(100):
            step(state)
        print(f"step {done}: ru_maxrss {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss:,}")
