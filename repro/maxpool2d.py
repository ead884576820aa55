"""Training through MaxPool2d on MPS makes Metal's memory climb until it runs out.

Four convolutions, each followed by a 2x2 max pool, run forward and backward on one input. The
report saw the driver's allocation rise at every iteration, and stay level once the pools were
taken out. The memory is held below PyTorch's allocator, so only the driver's counter shows it.

The fix came with macOS rather than with a PyTorch release: compare results by OS version. A small
test has passed on an affected version, so on mps the default size is the report's own. On cpu and
cuda this scenario is a control.
"""

from __future__ import annotations

import sys

import torch

VARIANTS = {
    "pooling": {"role": "case", "about": "A max pool follows each of the four convolutions."},
    "no_pooling": {"role": "control", "about": "The same convolutions without the pools."},
}
SIZES = {
    # Four rounds of convolving and pooling need a side of at least 46.
    "quick": {"batch": 2, "channels": 4, "side": 48},
    "report": {"batch": 64, "channels": 32, "side": 256},
}
DEVICES = {"mps": "home", "cpu": "control", "cuda": "control"}
UPSTREAM = {
    "url": "https://github.com/pytorch/pytorch/issues/125217",
    "claim": "Driver memory grows with every step on 2.3.0 and macOS 14.4.1; macOS 15.4 fixes it.",
    "device": "mps",
    "introduced": None,
    "fixed": None,
    "also": ["https://github.com/pytorch/pytorch/pull/155730"],
    "seen": "2.3.0",
    "needs": "macOS before 15.4",
    "symptoms": [
        "RuntimeError: MPS backend out of memory",
        "memory grows while training a CNN on a Mac with Apple silicon",
        "torch.mps.driver_allocated_memory keeps rising",
        "torch.nn.functional.max_pool2d",
    ],
}
ALSO_REPORT_SIZE_ON = ("mps",)
TIMED = True
# An eighth of the report's batch.
TIMING_SIZE = {"batch": 8, "channels": 32, "side": 256}


def setup(device: str, variant: str, size: str) -> tuple[torch.nn.Module, torch.Tensor]:
    batch, channels, side = (SIZES[size][name] for name in ("batch", "channels", "side"))
    layers = []
    for _ in range(4):
        layers.append(torch.nn.Conv2d(channels, channels, kernel_size=3))
        if variant == "pooling":
            layers.append(torch.nn.MaxPool2d(2))
    images = torch.rand(batch, channels, side, side)
    return torch.nn.Sequential(*layers).to(device), images.to(device)


def step(state: tuple[torch.nn.Module, torch.Tensor]) -> None:
    model, images = state
    model(images).sum().backward()


if __name__ == "__main__":
    variant, device, size = sys.argv[1:] + ["pooling", "mps", "report"][len(sys.argv) - 1 :]
    state = setup(device, variant, size)
    for done in range(1, 21):
        step(state)
        if device == "mps":
            print(f"step {done}: driver holds {torch.mps.driver_allocated_memory():,} B")
        elif device == "cuda":
            print(f"step {done}: {torch.cuda.memory_allocated():,} B allocated")
        else:
            import resource

            print(f"step {done}: ru_maxrss {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss:,}")
