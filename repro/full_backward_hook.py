"""A module's full backward hook leaks the graph when gradients are taken with create_graph=True.

The hook's helper kept the gradients of the module's outputs after calling the hook. With
create_graph those gradients have a history, which runs through the node that owns the helper. The
loop crosses C++, so each step's activations and gradients stayed, even with autograd.grad.
"""

from __future__ import annotations

import sys

import torch

VARIANTS = {
    "hook": {
        "role": "case",
        "about": "A layer with a full backward hook is differentiated with create_graph.",
    },
    "no_hook": {"role": "control", "about": "The same layer without the hook."},
}
SIZES = {"quick": {"rows": 64, "width": 64}, "report": {"rows": 64, "width": 64}}
DEVICES = {"cpu": "home"}
UPSTREAM = {
    "url": "https://github.com/pytorch/pytorch/issues/82528",
    "claim": "The GPU runs out of memory under a full backward hook with create_graph=True; fixed "
    "in August 2022.",
    "device": "cuda",
    "introduced": None,
    "fixed": None,
    "also": [
        "https://github.com/pytorch/pytorch/pull/82788",
        "https://github.com/pytorch/pytorch/issues/71068",
    ],
    "symptoms": [
        "CUDA out of memory",
        "GPU memory grows at every step with register_full_backward_hook",
        "second-order gradients or a gradient penalty",
    ],
}


def setup(device: str, variant: str, size: str) -> tuple[torch.nn.Module, torch.Tensor]:
    rows, width = SIZES[size]["rows"], SIZES[size]["width"]
    layer = torch.nn.Linear(width, width).to(device)
    if variant == "hook":
        layer.register_full_backward_hook(lambda module, input_grads, output_grads: None)
    return layer, torch.rand(rows, width, device=device, requires_grad=True)


def step(state: tuple[torch.nn.Module, torch.Tensor]) -> None:
    layer, batch = state
    torch.autograd.grad(layer(batch).square().sum(), batch, create_graph=True)


if __name__ == "__main__":
    import resource

    variant, device, size = sys.argv[1:] + ["hook", "cpu", "quick"][len(sys.argv) - 1 :]
    state = setup(device, variant, size)
    for done in range(500, 2501, 500):
        for _ in range(500):
            step(state)
        print(f"step {done}: ru_maxrss {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss:,}")
