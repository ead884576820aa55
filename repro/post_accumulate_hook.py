"""A post-accumulate-grad hook that refers to its parameter keeps it for good.

A hook that steps an optimizer during backward refers to the parameter, which refers to the hook.
A tensor holds its dict of hooks twice: from Python, and from a C++ hook object. For register_hook
it shows both references to the collector, which can then free the cycle. For these hooks it shows
only the first, so the dict seems to be in use. Removing the hook by its handle breaks the cycle.
"""

from __future__ import annotations

import sys

import torch

VARIANTS = {
    "post_accumulate": {
        "role": "case",
        "about": "A new parameter gets a hook that refers to it, and is dropped.",
    },
    "register_hook": {"role": "control", "about": "The same hook is given to register_hook."},
}
SIZES = {"quick": {"elements": 1024}, "report": {"elements": 1024}}
DEVICES = {"cpu": "home"}
UPSTREAM = {
    "url": None,
    "claim": "No public report is known.",
    "device": "cpu",
    "introduced": None,
    "fixed": None,
    "symptoms": [
        "Tensor.register_post_accumulate_grad_hook",
        "optimizer step in backward",
        "model is not freed after del and gc.collect",
    ],
}


def setup(variant: str, size: str) -> tuple[str, int]:
    if not hasattr(torch.Tensor, "register_post_accumulate_grad_hook"):
        raise NotImplementedError("needs Tensor.register_post_accumulate_grad_hook")
    return variant, SIZES[size]["elements"]


def step(state: tuple[str, int]) -> None:
    variant, elements = state
    parameter = torch.ones(elements, requires_grad=True)

    def clear_gradient(_: torch.Tensor) -> None:
        parameter.grad = None

    if variant == "post_accumulate":
        parameter.register_post_accumulate_grad_hook(clear_gradient)
    else:
        parameter.register_hook(clear_gradient)


if __name__ == "__main__":
    import resource

    variant, device, size = sys.argv[1:] + ["post_accumulate", "cpu", "quick"][len(sys.argv) - 1 :]
    state = setup(variant, size)
    for done in range(5000, 25001, 5000):
        for _ in range(5000):
            step(state)
        print(f"step {done}: ru_maxrss {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss:,}")
