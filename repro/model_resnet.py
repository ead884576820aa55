"""A ResNet in training.

Bottleneck blocks with batch normalization, trained by SGD with momentum. On a GPU it is ResNet-50,
on 64 images of 224 pixels, under bfloat16 autocast. On the CPU it is a small one in float32.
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
    "quick": {"width": 2, "blocks": [1], "pixels": 8, "batch": 2},
    "report": {"width": 64, "blocks": [3, 4, 6, 3], "pixels": 224, "batch": 64},
}
TIMING_SIZE = {"width": 16, "blocks": [1, 1, 1, 1], "pixels": 64, "batch": 8}
DEVICES = {"cpu": "home", "cuda": "home"}
REPORT_SIZE_ON = ["cuda"]
PRELOAD = ["torch._dynamo"]


def convolution(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Module:
    layer = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(outputs))


class Bottleneck(nn.Module):  # type: ignore[misc]
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.branch = nn.Sequential(
            convolution(inputs, width, 1),
            nn.ReLU(inplace=True),
            convolution(width, width, 3, stride),
            nn.ReLU(inplace=True),
            convolution(width, 4 * width, 1),
        )
        keeps_shape = inputs == 4 * width and stride == 1
        self.shortcut = nn.Identity() if keeps_shape else convolution(inputs, 4 * width, 1, stride)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.branch(images).add_(self.shortcut(images)).relu_()


def setup(device: str, variant: str, size: str) -> SimpleNamespace:
    torch.manual_seed(0)
    shape = SimpleNamespace(**SIZES[size])
    channels = shape.width
    layers = [convolution(3, channels, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)]
    for stage, blocks in enumerate(shape.blocks):
        for block in range(blocks):
            width = shape.width << stage
            layers.append(Bottleneck(channels, width, 2 if stage and not block else 1))
            channels = 4 * width
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 1000)]
    model = nn.Sequential(*layers, *head).to(device)
    return SimpleNamespace(
        device=device,
        model=model,
        optimizer=torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9, weight_decay=1e-4),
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
