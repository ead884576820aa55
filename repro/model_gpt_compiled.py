"""A GPT in training under torch.compile.

The whole forward pass and the loss are compiled by the default backend, which decides what is kept
for the backward pass and what is computed again. It has GPT-2 small's width and half its layers, on
8 sequences of 1,024 tokens, under bfloat16 autocast. It is not measured on the CPU, where every
process of a timing would have to compile C++.
"""

from __future__ import annotations

import sys
from types import SimpleNamespace

import torch
from torch import nn

VARIANTS = {
    "inductor": {"role": "model", "about": "torch.compile with its defaults."},
}
SIZES = {
    "quick": {"width": 64, "heads": 1, "layers": 1, "words": 64, "tokens": 16, "batch": 2},
    "report": {"width": 768, "heads": 12, "layers": 6, "words": 50304, "tokens": 1024, "batch": 8},
}
DEVICES = {"cuda": "home"}
REPORT_SIZE_ON = ["cuda"]
PRELOAD = ["torch._dynamo"]


class GPT(nn.Module):  # type: ignore[misc]
    def __init__(self, shape: SimpleNamespace) -> None:
        super().__init__()
        width, options = shape.width, {"batch_first": True, "norm_first": True}
        self.words = nn.Embedding(shape.words, width)
        self.positions = nn.Parameter(torch.zeros(shape.tokens, width))
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(width, shape.heads, 4 * width, 0.0, "gelu", **options)
            for _ in range(shape.layers)
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, shape.words, bias=False))
        self.mask = torch.full((shape.tokens, shape.tokens), float("-inf")).triu(1)

    def forward(self, text: torch.Tensor) -> torch.Tensor:
        hidden = self.words(text[:, :-1]) + self.positions
        for block in self.blocks:
            hidden = block(hidden, self.mask, is_causal=True)
        return nn.functional.cross_entropy(self.head(hidden).flatten(0, 1), text[:, 1:].flatten())


def setup(device: str, variant: str, size: str) -> SimpleNamespace:
    shape = SimpleNamespace(**SIZES[size])
    with torch.device(device):
        model = GPT(shape)
    return SimpleNamespace(
        model=torch.compile(model),
        optimizer=torch.optim.AdamW(model.parameters(), lr=1e-4),
        text=torch.randint(shape.words, (shape.batch, shape.tokens + 1), device=device),
    )


def step(state: SimpleNamespace) -> None:
    state.optimizer.zero_grad()
    with torch.autocast("cuda", torch.bfloat16):
        loss = state.model(state.text)
    loss.backward()
    state.optimizer.step()


if __name__ == "__main__":
    variant, device, size = sys.argv[1:] + ["inductor", "cuda", "report"][len(sys.argv) - 1 :]
    state = setup(device, variant, size)
    for _ in range(3):
        step(state)
    print(f"max_memory_allocated {torch.cuda.max_memory_allocated():,}")
