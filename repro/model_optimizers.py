"""The usual optimizers, with torch's default implementation of each.

A step is the optimizer's alone, on the parameters of a stack of transformer layers, whose gradients
stay in place. The peak is the weights, the gradients, the state and the step's temporary tensors.
On a GPU there are 302 million parameters, and on the CPU 3 million.
"""

from __future__ import annotations

import sys
from types import SimpleNamespace

import torch
from torch import nn

VARIANTS = {
    "adamw": {"role": "model", "about": "AdamW."},
    "sgd": {"role": "model", "about": "SGD, with momentum and weight decay."},
    "fused_adamw": {"role": "model", "about": "AdamW with fused=True."},
}
SIZES = {
    "quick": {"width": 4, "layers": 1},
    "report": {"width": 1024, "layers": 24},
}
TIMING_SIZE = {"width": 128, "layers": 16}
DEVICES = {"cpu": "home", "cuda": "home"}
REPORT_SIZE_ON = ["cuda"]
PRELOAD = ["torch._dynamo"]


def optimizer_of(variant: str, parameters: list[torch.Tensor]) -> torch.optim.Optimizer:
    if variant == "sgd":
        return torch.optim.SGD(parameters, lr=0.01, momentum=0.9, weight_decay=1e-4)
    if variant == "adamw":
        return torch.optim.AdamW(parameters)
    try:
        return torch.optim.AdamW(parameters, fused=True)
    except (TypeError, RuntimeError) as error:
        raise NotImplementedError("needs a fused AdamW for this device") from error


def setup(device: str, variant: str, size: str) -> SimpleNamespace:
    torch.manual_seed(0)
    width, layers = SIZES[size]["width"], SIZES[size]["layers"]
    stack = (nn.TransformerEncoderLayer(width, 4, 4 * width, device=device) for _ in range(layers))
    parameters = [parameter for layer in stack for parameter in layer.parameters()]
    for parameter in parameters:
        parameter.grad = torch.randn_like(parameter)
    return SimpleNamespace(optimizer=optimizer_of(variant, parameters))


def step(state: SimpleNamespace) -> None:
    state.optimizer.step()


if __name__ == "__main__":
    import timeit

    SIZES.update(timing=TIMING_SIZE)
    variant, device, size = sys.argv[1:] + ["adamw", "cpu", "timing"][len(sys.argv) - 1 :]
    state = setup(device, variant, size)
    print(f"{min(timeit.repeat(lambda: step(state), number=1)):.4f} s a step")
