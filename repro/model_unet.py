"""A U-Net in training.

Convolutions with group normalization, max pooling on the way down, and bilinear upsampling and skip
connections on the way up, trained by Adam to segment an image. On a GPU it has five levels, on 8
images of 256 pixels, under bfloat16 autocast. On the CPU it is a small one in float32.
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
    "quick": {"width": 4, "levels": 2, "pixels": 4, "batch": 2},
    "report": {"width": 64, "levels": 5, "pixels": 256, "batch": 8},
}
TIMING_SIZE = {"width": 8, "levels": 3, "pixels": 64, "batch": 2}
DEVICES = {"cpu": "home", "cuda": "home"}
REPORT_SIZE_ON = ["cuda"]
PRELOAD = ["torch._dynamo"]


def two_convolutions(inputs: int, outputs: int) -> nn.Module:
    layers = []
    for channels in (inputs, outputs):
        layers += [nn.Conv2d(channels, outputs, 3, padding=1), nn.GroupNorm(4, outputs), nn.SiLU()]
    return nn.Sequential(*layers)


class UNet(nn.Module):  # type: ignore[misc]
    def __init__(self, widths: list[int]) -> None:
        super().__init__()
        pairs = list(zip(widths, widths[1:]))
        self.stem = two_convolutions(3, widths[0])
        self.down = nn.ModuleList(two_convolutions(narrow, wide) for narrow, wide in pairs)
        self.up = nn.ModuleList(two_convolutions(sum(pair), pair[0]) for pair in reversed(pairs))
        self.head = nn.Conv2d(widths[0], 8, 1)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        hidden, skipped = self.stem(images), []
        for level in self.down:
            skipped.append(hidden)
            hidden = level(nn.functional.max_pool2d(hidden, 2))
        for level in self.up:
            hidden = nn.functional.interpolate(hidden, scale_factor=2, mode="bilinear")
            hidden = level(torch.cat([skipped.pop(), hidden], dim=1))
        return self.head(hidden)


def setup(device: str, variant: str, size: str) -> SimpleNamespace:
    torch.manual_seed(0)
    shape = SimpleNamespace(**SIZES[size])
    model = UNet([shape.width << level for level in range(shape.levels)]).to(device)
    return SimpleNamespace(
        device=device,
        model=model,
        optimizer=torch.optim.Adam(model.parameters()),
        images=torch.randn(shape.batch, 3, shape.pixels, shape.pixels, device=device),
        masks=torch.randint(8, (shape.batch, shape.pixels, shape.pixels), device=device),
    )


def step(state: SimpleNamespace) -> None:
    state.optimizer.zero_grad()
    with torch.autocast(state.device, torch.bfloat16, enabled=state.device == "cuda"):
        loss = nn.functional.cross_entropy(state.model(state.images), state.masks)
    loss.backward()
    state.optimizer.step()


if __name__ == "__main__":
    import timeit

    SIZES.update(timing=TIMING_SIZE)
    variant, device, size = sys.argv[1:] + ["training", "cpu", "timing"][len(sys.argv) - 1 :]
    state = setup(device, variant, size)
    print(f"{min(timeit.repeat(lambda: step(state), number=1)):.4f} s a step")
