"""A GPT in training.

A decoder with causal attention, trained by AdamW with its gradients clipped. On a GPU it has the
shape of GPT-2 small, on 4 sequences of 1,024 tokens, under bfloat16 autocast. On the CPU it is a
small one in float32.
"""

from __future__ import annotations

import sys
from functools import partial
from types import SimpleNamespace

import torch
from torch import nn

VARIANTS = {
    "fused_attention": {"role": "model", "about": "With scaled_dot_product_attention."},
    "plain_attention": {"role": "model", "about": "With the scores and softmax written out."},
}
SIZES = {
    "quick": {"width": 8, "heads": 1, "layers": 1, "words": 16, "tokens": 4, "batch": 2},
    "report": {"width": 768, "heads": 12, "layers": 12, "words": 50304, "tokens": 1024, "batch": 4},
}
TIMING_SIZE = {"width": 96, "heads": 3, "layers": 2, "words": 1024, "tokens": 256, "batch": 2}
DEVICES = {"cpu": "home", "cuda": "home"}
REPORT_SIZE_ON = ["cuda"]
PRELOAD = ["torch._dynamo"]


def plain_attention(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    scores = query @ key.transpose(-2, -1) / query.size(-1) ** 0.5
    future = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).triu(1)
    return scores.masked_fill(future, float("-inf")).softmax(-1) @ value


class Block(nn.Module):  # type: ignore[misc]
    def __init__(self, width: int, heads: int, is_fused: bool, device: str) -> None:
        super().__init__()
        self.heads, self.is_fused = heads, is_fused
        norm, linear = partial(nn.LayerNorm, device=device), partial(nn.Linear, device=device)
        self.project = nn.Sequential(norm(width), linear(width, 3 * width))
        self.merge = linear(width, width)
        self.feed_forward = nn.Sequential(
            norm(width), linear(width, 4 * width), nn.GELU(), linear(4 * width, width)
        )

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        parts = self.project(hidden).chunk(3, dim=-1)
        heads = [part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in parts]
        if self.is_fused:
            attended = nn.functional.scaled_dot_product_attention(*heads, is_causal=True)
        else:
            attended = plain_attention(*heads)
        hidden = hidden + self.merge(attended.transpose(1, 2).flatten(2))
        return hidden + self.feed_forward(hidden)


class GPT(nn.Module):  # type: ignore[misc]
    def __init__(self, shape: SimpleNamespace, is_fused: bool, device: str) -> None:
        super().__init__()
        self.words = nn.Embedding(shape.words, shape.width, device=device)
        nn.init.normal_(self.words.weight, std=0.02)
        self.positions = nn.Parameter(torch.randn(shape.tokens, shape.width, device=device) / 50)
        blocks = (Block(shape.width, shape.heads, is_fused, device) for _ in range(shape.layers))
        self.blocks = nn.Sequential(*blocks, nn.LayerNorm(shape.width, device=device))

    def forward(self, tokens: torch.Tensor, following: torch.Tensor) -> torch.Tensor:
        hidden = self.blocks(self.words(tokens) + self.positions)
        logits = nn.functional.linear(hidden, self.words.weight)
        return nn.functional.cross_entropy(logits.flatten(0, 1), following.flatten())


def setup(device: str, variant: str, size: str) -> SimpleNamespace:
    torch.manual_seed(0)
    shape = SimpleNamespace(**SIZES[size])
    model = GPT(shape, variant == "fused_attention", device)
    return SimpleNamespace(
        device=device,
        model=model,
        optimizer=torch.optim.AdamW(model.parameters(), lr=1e-4),
        text=torch.randint(shape.words, (shape.batch, shape.tokens + 1), device=device),
    )


def step(state: SimpleNamespace) -> None:
    state.optimizer.zero_grad()
    with torch.autocast(state.device, torch.bfloat16, enabled=state.device == "cuda"):
        loss = state.model(state.text[:, :-1], state.text[:, 1:])
    loss.backward()
    nn.utils.clip_grad_norm_(state.model.parameters(), 1.0)
    state.optimizer.step()


if __name__ == "__main__":
    import timeit

    SIZES.update(timing=TIMING_SIZE)
    variant, device, size = sys.argv[1:] + ["fused_attention", "cpu", "timing"][len(sys.argv) - 1 :]
    state = setup(device, variant, size)
    print(f"{min(timeit.repeat(lambda: step(state), number=1)):.4f} s a step")
