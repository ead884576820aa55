"""A GPT that generates text, with a cache of keys and values.

A step reads a prompt and then picks tokens greedily, one at a time, under inference_mode. Each
layer appends to its cache with torch.cat. On a GPU it has 1.3 billion parameters in float16, and
continues 16 prompts of 1,024 tokens. On the CPU it is a small one in float32.
"""

from __future__ import annotations

import sys
from types import SimpleNamespace

import torch
from torch import nn

VARIANTS = {
    "greedy": {"role": "model", "about": "The prompt, and then each new token against the cache."},
}
SIZES = {
    "quick": {"width": 8, "heads": 1, "layers": 1, "words": 16, "prompt": 2, "new": 2, "batch": 1},
    "report": {
        "width": 2048,
        "heads": 16,
        "layers": 24,
        "words": 50304,
        "prompt": 1024,
        "new": 4,
        "batch": 16,
    },
}
TIMING_SIZE = {
    "width": 128,
    "heads": 4,
    "layers": 4,
    "words": 1024,
    "prompt": 64,
    "new": 8,
    "batch": 2,
}
DEVICES = {"cpu": "home", "cuda": "home"}
REPORT_SIZE_ON = ["cuda"]
PRELOAD = ["torch._dynamo"]


class CachingBlock(nn.Module):  # type: ignore[misc]
    def __init__(self, width: int, heads: int, **like: object) -> None:
        super().__init__()
        self.heads = heads
        self.norms = nn.ModuleList(nn.LayerNorm(width, **like) for _ in range(2))
        self.project = nn.Linear(width, 3 * width, **like)
        self.merge = nn.Linear(width, width, **like)
        self.widen = nn.Linear(width, 4 * width, **like)
        self.narrow = nn.Linear(4 * width, width, **like)

    def forward(self, hidden: torch.Tensor, cache: list[torch.Tensor]) -> torch.Tensor:
        hidden = hidden + self.merge(self.attend(self.norms[0](hidden), cache))
        return hidden + self.narrow(nn.functional.gelu(self.widen(self.norms[1](hidden))))

    def attend(self, hidden: torch.Tensor, cache: list[torch.Tensor]) -> torch.Tensor:
        projected = self.project(hidden).unflatten(-1, (3, self.heads, -1))
        query, *new = projected.permute(2, 0, 3, 1, 4)
        if cache:
            cache[:] = [torch.cat(pair, dim=2) for pair in zip(cache, new)]
        else:
            cache[:] = [part.contiguous() for part in new]
        scores = query / query.size(-1) ** 0.5 @ cache[0].transpose(-2, -1)
        if hidden.size(1) > 1:  # the prompt
            scores += scores.new_full(scores.shape[-2:], float("-inf")).triu(1)
        return (scores.softmax(-1) @ cache[1]).transpose(1, 2).flatten(2)


def setup(device: str, variant: str, size: str) -> SimpleNamespace:
    torch.manual_seed(0)
    shape = SimpleNamespace(**SIZES[size])
    like = {"device": device, "dtype": torch.float16 if device == "cuda" else torch.float32}
    return SimpleNamespace(
        words=nn.Embedding(shape.words, shape.width, **like),
        positions=torch.randn(shape.prompt + shape.new, shape.width, **like),
        blocks=[CachingBlock(shape.width, shape.heads, **like) for _ in range(shape.layers)],
        head=nn.Linear(shape.width, shape.words, **like),
        prompt=torch.randint(shape.words, (shape.batch, shape.prompt), device=device),
        new=shape.new,
    )


def step(state: SimpleNamespace) -> None:
    caches: list[list[torch.Tensor]] = [[] for _ in state.blocks]
    tokens, seen = state.prompt, 0
    with torch.inference_mode():
        for _ in range(state.new):
            hidden = state.words(tokens) + state.positions[seen : seen + tokens.size(1)]
            seen += tokens.size(1)
            for block, cache in zip(state.blocks, caches):
                hidden = block(hidden, cache)
            tokens = state.head(hidden[:, -1:]).argmax(-1)


if __name__ == "__main__":
    import timeit

    SIZES.update(timing=TIMING_SIZE)
    variant, device, size = sys.argv[1:] + ["greedy", "cpu", "timing"][len(sys.argv) - 1 :]
    state = setup(device, variant, size)
    print(f"{min(timeit.repeat(lambda: step(state), number=1)):.4f} s a step")
