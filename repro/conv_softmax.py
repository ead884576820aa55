"""An element-wise operation between two convolutions strands 4 GiB of CUDA memory.

The forum thread "Element-wise operations between two convolution cause memory leak" turned out to
be about fragmentation. The first convolution's 4 GiB result is freed as soon as the next operation
has read it, and the caching allocator then carves the 128 MiB output from that free segment. A
segment goes back to the driver only when all of it is free, so the small output pins the rest, and
an 11 GiB tensor no longer fits on a 14 GiB card. On 16 GiB as much is stranded, but it still fits.

Nothing is stranded if the big intermediates outlive the output's allocation, or if a free block of
the output's size happens to be there. The effect needs an output above 20 MiB, so the quick size
does not show it. On cpu and mps this scenario is a control.
"""

from __future__ import annotations

import sys
from types import SimpleNamespace

import torch
from torch.nn.functional import conv2d, conv_transpose2d

VARIANTS = {
    "native_softmax": {"role": "case", "about": "torch.softmax between the two convolutions."},
    "scale_after_conv": {
        "role": "case",
        "about": "The first convolution's result is multiplied by 5 and freed at once.",
    },
    "manual_softmax": {
        "role": "control",
        "about": "Softmax written as exp over sum; the freed sum leaves a block for the output.",
        "for": ["native_softmax"],
    },
    "no_elementwise": {"role": "control", "about": "Nothing between the two convolutions."},
    "scale_in_call": {
        "role": "workaround",
        "about": "Multiplying by 5 inside the second call keeps the first result alive until then.",
        "for": ["scale_after_conv"],
    },
}
SIZES = {
    "quick": {"batch": 2, "side": 16, "follow_up_mib": 1},
    "report": {"batch": 128, "side": 512, "follow_up_mib": 11264},
}
DEVICES = {"cuda": "home", "cpu": "control", "mps": "control"}
UPSTREAM = {
    "url": "https://discuss.pytorch.org/search?q=Element-wise+operations+between+two+convolution",
    "claim": "On 1.8.1, 4 GB cannot be released and an 11 GiB tensor then fails on a 14 GB card; "
    "the replies call it fragmentation, not a leak.",
    "device": "cuda",
    "introduced": None,
    "fixed": None,
    "seen": "1.8.1",
    "capacity": "14 GiB",
    "symptoms": [
        "RuntimeError: CUDA out of memory. Tried to allocate",
        "reserved memory is far above allocated memory",
        "torch.cuda.empty_cache does not release memory",
        "non-releasable memory in torch.cuda.memory_summary",
    ],
}
REPORT_SIZE_ON = ("cuda",)
TIMED = True
# Each intermediate has 128 MiB; the report's have 4 GiB.
TIMING_SIZE = {"batch": 4, "side": 512, "follow_up_mib": 1}


def setup(device: str, variant: str, size: str) -> SimpleNamespace:
    chosen = SIZES[size]
    images = torch.zeros(chosen["batch"], 1, chosen["side"], chosen["side"], device=device)
    return SimpleNamespace(variant=variant, images=images, follow_up_mib=chosen["follow_up_mib"])


def manual_softmax(scores: torch.Tensor) -> torch.Tensor:
    weights = scores.exp()
    return weights / weights.sum(dim=1, keepdim=True)


def convolve_twice(images: torch.Tensor, variant: str) -> torch.Tensor:
    # Rebinding `hidden` is what frees the first result before the output is allocated.
    kernel = torch.rand(32, 1, 1, 1, device=images.device)
    hidden = conv2d(images, kernel)
    if variant == "native_softmax":
        hidden = torch.softmax(hidden, dim=1)
    elif variant == "manual_softmax":
        hidden = manual_softmax(hidden)
    elif variant == "scale_after_conv":
        hidden = hidden * 5
    return conv_transpose2d(hidden * 5 if variant == "scale_in_call" else hidden, kernel)


def step(state: SimpleNamespace) -> torch.Tensor:
    output = convolve_twice(state.images, state.variant)
    if output.is_cuda:
        # As in the thread. Otherwise the next step would split this step's free segments.
        torch.cuda.empty_cache()
    return output


def follow_up(state: SimpleNamespace) -> None:
    torch.empty(state.follow_up_mib * 2**20, dtype=torch.uint8, device=state.images.device)


if __name__ == "__main__":
    variant, device, size = sys.argv[1:] + ["native_softmax", "cuda", "report"][len(sys.argv) - 1 :]
    state = setup(device, variant, size)
    output = step(state)
    if device == "cuda":
        allocated, reserved = torch.cuda.memory_allocated(), torch.cuda.memory_reserved()
        print(f"{allocated >> 20:,} MiB allocated, {reserved >> 20:,} MiB reserved")
    follow_up(state)
    print(f"another {state.follow_up_mib:,} MiB fit")
