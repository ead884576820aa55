"""A vision transformer in training.

Patches of 16 pixels go through torch's own TransformerEncoderLayer, which chooses the attention
kernel, and AdamW trains it. On a GPU it is ViT-B/16, on 64 images of 224 pixels, under bfloat16
autocast. On the CPU it is a small one in float32.
"""

from __future__ import annotations

import sys
from types import SimpleNamespace

import torch
from torch import nn

VARIANTS = {
    "training": {"role": "model", "about": "Forward, backward and the optimizer's step."},
}
SIZES = {
    "quick": {"width": 8, "heads": 1, "layers": 1, "pixels": 16, "batch": 2},
    "report": {"width": 768, "heads": 12, "layers": 12, "pixels": 224, "batch": 64},
}
TIMING_SIZE = {"width": 96, "heads": 3, "layers": 2, "pixels": 128, "batch": 8}
DEVICES = {"cpu": "home", "cuda": "home"}
REPORT_SIZE_ON = ["cuda"]
PRELOAD = ["torch._dynamo"]


class VisionTransformer(nn.Module):  # type: ignore[misc]
    def __init__(self, shape: SimpleNamespace, device: str) -> None:
        super().__init__()
        width, tokens = shape.width, (shape.pixels // 16) ** 2 + 1
        self.patches = nn.Conv2d(3, width, 16, 16, device=device)
        self.class_token = nn.Parameter(torch.zeros(1, 1, width, device=device))
        self.positions = nn.Parameter(torch.randn(tokens, width, device=device) / 50)
        options = {"batch_first": True, "norm_first": True, "device": device}
        layers = (
            nn.TransformerEncoderLayer(width, shape.heads, 4 * width, 0.0, "gelu", **options)
            for _ in range(shape.layers)
        )
        self.encoder = nn.Sequential(*layers, nn.LayerNorm(width, device=device))
        self.head = nn.Linear(width, 1000, device=device)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        patches = self.patches(images).flatten(2).transpose(1, 2)
        tokens = torch.cat([self.class_token.expand(len(images), -1, -1), patches], dim=1)
        return self.head(self.encoder(tokens + self.positions)[:, 0])


def setup(device: str, variant: str, size: str) -> SimpleNamespace:
    torch.manual_seed(0)
    shape = SimpleNamespace(**SIZES[size])
    model = VisionTransformer(shape, device)
    return SimpleNamespace(
        device=device,
        model=model,
        optimizer=torch.optim.AdamW(model.parameters(), lr=1e-4),
        images=torch.randn(shape.batch, 3, shape.pixels, shape.pixels, device=device),
        labels=torch.randint(1000, (shape.batch,), device=device),
    )


def step(state: SimpleNamespace) -> None:
    state.optimizer.zero_grad()
    with torch.autocast(state.device, torch.bfloat16, enabled=state.device == "cuda"):
        loss = nn.functional.cross_entropy(state.model(state.images), state.labels)
    loss.backward()
    state.optimizer.step()


if __name__ == "__main__":
    import timeit

    SIZES.update(timing=TIMING_SIZE)
    variant, device, size = sys.argv[1:] + ["training", "cpu", "timing"][len(sys.argv) - 1 :]
    state = setup(device, variant, size)
    print(f"{min(timeit.repeat(lambda: step(state), number=1)):.4f} s a step")
