"""Copying from MPS to the CPU with a change of dtype leaks a Metal buffer.

The copy wraps its destination in a Metal buffer, and released that buffer only on the branch that
copies without casting. So each float16 to float32 transfer leaves the destination's size behind,
65,536 bytes here, which only the driver's counter sees. Moving first and casting afterwards takes
the other branch.

On cpu and cuda this scenario is a control.
"""

from __future__ import annotations

import sys

import torch

VARIANTS = {
    "round_trip": {
        "role": "case",
        "about": "float16 on the device goes to float32 on the host in one call, and back.",
    },
    "same_dtype": {"role": "control", "about": "The same trip, staying in float16."},
    "move_then_cast": {
        "role": "workaround",
        "about": "The tensor moves to the host as float16 and is cast there.",
    },
}
SIZES = {"quick": {"side": 128}, "report": {"side": 128}}
DEVICES = {"mps": "home", "cpu": "control", "cuda": "control"}
UPSTREAM = {
    "url": "https://github.com/pytorch/pytorch/issues/114096",
    "claim": "Each casting copy from MPS to the CPU leaks its destination's size in driver memory.",
    "device": "mps",
    "introduced": "1.13.0",
    "fixed": "2.2.0",
    "also": ["https://github.com/pytorch/pytorch/pull/114197"],
    "symptoms": [
        "memory grows on a Mac with Apple silicon",
        "torch.mps.driver_allocated_memory keeps rising",
        "Tensor.to with both a device and a dtype",
    ],
}
TIMED = True
# At the report's size, a step's time is that of the call and not of the copy.
TIMING_SIZE = {"side": 2048}


def setup(device: str, variant: str, size: str) -> tuple[str, torch.Tensor]:
    side = SIZES[size]["side"]
    return variant, torch.randn(side, side).half().to(device)


def step(state: tuple[str, torch.Tensor]) -> None:
    variant, on_device = state
    if variant == "round_trip":
        on_host = on_device.to("cpu", torch.float32)
    elif variant == "move_then_cast":
        on_host = on_device.to("cpu").float()
    else:
        on_host = on_device.to("cpu")
    on_host.to(on_device.device, torch.float16)


if __name__ == "__main__":
    variant, device, size = sys.argv[1:] + ["round_trip", "mps", "report"][len(sys.argv) - 1 :]
    state = setup(device, variant, size)
    for done in range(200, 2001, 200):
        for _ in range(200):
            step(state)
        if device == "mps":
            torch.mps.empty_cache()
            print(f"step {done}: driver holds {torch.mps.driver_allocated_memory():,} B")
        elif device == "cuda":
            print(f"step {done}: {torch.cuda.memory_allocated():,} B allocated")
        else:
            import resource

            print(f"step {done}: ru_maxrss {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss:,}")
