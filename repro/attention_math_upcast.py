"""Attention's math backend needs over twice the memory for half-precision inputs.

The math backend builds the whole matrix of scores, and its softmax beside it. For the sake of
accuracy it began to convert float16 and bfloat16 inputs to float32 first, which doubles both. Its
softmax also gained a mask of the same shape, for rows that are wholly masked out, so float32 inputs
pay a little too. The flash backend works in blocks, and never holds the matrix.

The report is of float16 on a GPU. This is the same backend on the CPU, with bfloat16, which older
releases can multiply there. The first releases with this function have no flash backend for the
CPU, so on them the control does the same work as the case.
"""

from __future__ import annotations

import sys

import torch

VARIANTS = {
    "math": {
        "role": "case",
        "figure": "peak",
        "about": "scaled_dot_product_attention on bfloat16, with the flash backend turned off.",
    },
    "flash": {"role": "control", "about": "The same with the flash backend allowed."},
}
SIZES = {"quick": {"tokens": 16}, "report": {"tokens": 16}}
TIMING_SIZE = {"tokens": 1536}
DEVICES = {"cpu": "home"}
UPSTREAM = {
    "url": "https://github.com/pytorch/pytorch/issues/141756",
    "claim": "With float16 inputs the math backend is about four times slower on 2.5.1. "
    "The backend was changed to compute in float32, to be more accurate.",
    "device": "cuda",
    "seen": "2.5.1",
    "introduced": None,
    "fixed": None,
    "also": [
        "https://github.com/pytorch/pytorch/pull/128922",
        "https://github.com/pytorch/pytorch/pull/135964",
    ],
    "symptoms": [
        "OOM",
        "out of memory after upgrade",
        "torch.nn.functional.scaled_dot_product_attention",
        "SDPA",
        "SDPBackend.MATH",
        "allow_fp16_bf16_reduction_math_sdp",
    ],
}


def setup(device: str, variant: str, size: str) -> torch.Tensor:
    # Despite its module, this switch governs the CPU's flash backend too.
    torch.backends.cuda.enable_flash_sdp(variant == "flash")
    return torch.rand(1, 1, SIZES[size]["tokens"], 4, device=device).bfloat16()


def step(tokens: torch.Tensor) -> None:
    torch.nn.functional.scaled_dot_product_attention(tokens, tokens, tokens)


if __name__ == "__main__":
    import resource

    SIZES.update(timing=TIMING_SIZE)
    variant, device, size = sys.argv[1:] + ["math", "cpu", "timing"][len(sys.argv) - 1 :]
    state = setup(device, variant, size)
    print(f"before: ru_maxrss {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss:,}")
    step(state)
    print(f"after a step: ru_maxrss {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss:,}")
