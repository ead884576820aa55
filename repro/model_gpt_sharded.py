"""A GPT in training, sharded over eight GPUs.

It has 1.3 billion parameters, sharded block by block and gathered in bfloat16, and each rank trains
on 4 sequences of 1,024 tokens. One process plays rank 0 in torch's own fake process group, whose
collectives move nothing. So one GPU is enough and the memory is a rank's, but the values mean
nothing, and a time has no communication in it.
"""

from __future__ import annotations

import sys
from types import SimpleNamespace

import torch
from torch import nn

VARIANTS = {
    "fsdp": {"role": "model", "about": "FullyShardedDataParallel."},
    "fully_shard": {"role": "model", "about": "fully_shard, also called FSDP2."},
}
SIZES = {
    "quick": {"width": 64, "heads": 1, "layers": 2, "words": 64, "tokens": 16, "batch": 2},
    "report": {
        "width": 2048,
        "heads": 16,
        "layers": 24,
        "words": 50304,
        "tokens": 1024,
        "batch": 4,
    },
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


def sharded(model: GPT, variant: str) -> nn.Module:
    from torch.distributed import fsdp
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", rank=0, world_size=8, store=FakeStore())
    if variant == "fsdp":
        return fsdp.FullyShardedDataParallel(
            model,
            auto_wrap_policy=fsdp.wrap.ModuleWrapPolicy({nn.TransformerEncoderLayer}),
            mixed_precision=fsdp.MixedPrecision(torch.bfloat16),
        )
    shard, policy = fsdp.fully_shard, fsdp.MixedPrecisionPolicy(torch.bfloat16)
    mesh = torch.distributed.device_mesh.init_device_mesh("cuda", (8,))
    for part in (*model.blocks, model):
        shard(part, mesh=mesh, mp_policy=policy)
    return model


def setup(device: str, variant: str, size: str) -> SimpleNamespace:
    shape = SimpleNamespace(**SIZES[size])
    with torch.device(device):
        model = GPT(shape)
    model.mask = model.mask.bfloat16()
    model = sharded(model, variant)
    return SimpleNamespace(
        model=model,
        optimizer=torch.optim.AdamW(model.parameters(), lr=1e-4),
        text=torch.randint(shape.words, (shape.batch, shape.tokens + 1), device=device),
    )


def step(state: SimpleNamespace) -> None:
    state.optimizer.zero_grad()
    state.model(state.text).backward()
    state.optimizer.step()


if __name__ == "__main__":
    variant, device, size = sys.argv[1:] + ["fsdp", "cuda", "report"][len(sys.argv) - 1 :]
    state = setup(device, variant, size)
    for _ in range(3):
        step(state)
    print(f"max_memory_allocated {torch.cuda.max_memory_allocated():,}")
