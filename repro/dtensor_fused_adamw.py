"""Fused AdamW over DTensor parameters leaks Python objects at every step.

DTensor loses a reference to a sharding spec while building the key of its dispatch cache. Upstream
traces the way there to the optimizer's step counter, an ordinary scalar tensor that the fused
kernel also receives. About 1 KB of small objects stays per parameter and step; no tensor data
does. foreach=True is no way out: it leaks too.

The process group here is PyTorch's fake one with a single rank, so nothing is started or opened.
"""

from __future__ import annotations

import sys

import torch

VARIANTS = {
    "fused": {"role": "case", "about": "AdamW(fused=True) updates a replicated DTensor."},
    "plain_tensor": {"role": "control", "about": "The same optimizer updates an ordinary tensor."},
    "for_loop": {"role": "workaround", "about": "AdamW(foreach=False) updates the DTensor."},
}
SIZES = {"quick": {"elements": 8}, "report": {"elements": 8}}
DEVICES = {"cpu": "home"}
UPSTREAM = {
    "url": "https://github.com/pytorch/pytorch/issues/181761",
    "claim": "Host memory grows with each fused step on 2.10 and 2.11, and not on 2.8.",
    "device": "cpu",
    "introduced": None,
    "fixed": None,
    "also": [
        "https://github.com/pytorch/pytorch/issues/188174",
        "https://github.com/pytorch/pytorch/pull/181792",
    ],
    "seen": "2.11.0",
    "symptoms": [
        "host RAM grows at every optimizer.step in distributed training",
        "Python objects pile up with DTensor parameters",
        "DTensorSpec",
    ],
}
PRELOAD = ("torch._dynamo",)


def replicate(local: torch.Tensor) -> torch.Tensor:
    from torch.distributed import _tensor, init_process_group
    from torch.testing._internal.distributed.fake_pg import FakeStore

    init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
    mesh = _tensor.DeviceMesh(local.device.type, [0])
    return _tensor.DTensor.from_local(local, mesh, [_tensor.Replicate()], run_check=False)


def setup(device: str, variant: str, size: str) -> torch.optim.AdamW:
    if [int(part) for part in torch.__version__.split(".")[:2]] < [2, 4]:
        raise NotImplementedError("needs fused AdamW on the CPU, added in 2.4")
    values = torch.ones(SIZES[size]["elements"], device=device)
    parameter = torch.nn.Parameter(values if variant == "plain_tensor" else replicate(values))
    parameter.grad = torch.ones_like(parameter)
    return torch.optim.AdamW([parameter], fused=variant != "for_loop", foreach=False)


def step(optimizer: torch.optim.AdamW) -> None:
    optimizer.step()


if __name__ == "__main__":
    import gc

    variant, device, size = sys.argv[1:] + ["fused", "cpu", "quick"][len(sys.argv) - 1 :]
    state = setup(device, variant, size)
    for done in range(200, 1001, 200):
        for _ in range(200):
            step(state)
        gc.collect()
        print(f"step {done}: {sys.getallocatedblocks():,} Python blocks")
