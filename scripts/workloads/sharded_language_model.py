"""Trains a Llama of 70 billion parameters under torchrun, sharded by FSDP2, with no weights."""

import os

import torch
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from transformers import AutoModelForCausalLM, LlamaConfig  # type: ignore[import-not-found]

torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
torch.distributed.init_process_group("nccl")
config = LlamaConfig(
    vocab_size=128_256,
    hidden_size=8192,
    intermediate_size=28_672,
    num_hidden_layers=80,
    num_attention_heads=64,
    num_key_value_heads=8,
    use_cache=False,
)
with torch.device("meta"):
    model = AutoModelForCausalLM.from_config(config)
model.gradient_checkpointing_enable({"use_reentrant": False})
policy = MixedPrecisionPolicy(torch.bfloat16, reduce_dtype=torch.float32)
for part in (*model.model.layers, model):
    fully_shard(part, mp_policy=policy)
model.to_empty(device="cuda").train()
optimizer = torch.optim.AdamW(model.parameters(), fused=True)

for _ in range(1000):
    tokens = torch.randint(config.vocab_size, (1, 8192), device="cuda")
    model(tokens, labels=tokens).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
