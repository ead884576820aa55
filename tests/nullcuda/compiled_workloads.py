"""Compiled code and Triton's kernels, run on nullcuda. Arguments name the cases; none means all."""

import os
import sys
import traceback

import torch
import triton
import triton.language as tl
from torch import nn

MIB = 1 << 20


@triton.jit
def add_one(source, target, size, BLOCK: tl.constexpr):
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(target + places, tl.load(source + places, places < size) + 1, places < size)


def launch(tensor):
    result = torch.empty_like(tensor)
    add_one[(triton.cdiv(tensor.numel(), 256),)](tensor, result, tensor.numel(), BLOCK=256)
    return result


def peak_of(function, *arguments):
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    function(*arguments)
    return (torch.cuda.max_memory_allocated() - before) / MIB


def ones(*shape, **options):
    return torch.ones(*shape, device="cuda", **options)


def train(mode):
    model = nn.Sequential(nn.Linear(256, 512), nn.GELU(), nn.Linear(512, 255)).cuda().half()
    compiled = torch.compile(model, mode=mode)
    for _ in range(4):
        compiled(ones(64, 256).half()).sum().backward()
        model.zero_grad()


def case_fusion():
    def chain(tensor):
        return tensor.sin().cos() * tensor.exp()

    compiled, tensor = torch.compile(chain), ones(MIB)
    compiled(tensor)
    assert (peak_of(chain, tensor), peak_of(compiled, tensor)) == (12, 4)


def case_constants():
    def masked(tensor):
        return (tensor @ tensor @ tensor * torch.ones_like(tensor)).sum()

    compiled, tensor = torch.compile(masked), ones(1024, 1024)
    compiled(tensor)
    assert peak_of(compiled, tensor) >= 8  # the products would drop out if the mask read 0


def case_hand_written():
    assert peak_of(launch, ones(MIB)) == 4
    configs = [triton.Config({"BLOCK": size}) for size in (128, 256)]
    tuned, tensor = triton.autotune(configs, key=["size"])(add_one), ones(MIB)
    peaks = [peak_of(tuned[(1,)], tensor, tensor, MIB) for _ in range(2)]
    assert peaks == [256, 0]


def case_hand_written_in_a_graph():
    compiled, tensor = torch.compile(lambda tensor: launch(tensor * 2)), ones(MIB)
    compiled(tensor)
    assert peak_of(compiled, tensor) == 8


def case_training():
    train("default")


def case_graphs():
    train("reduce-overhead")
    assert torch._inductor.cudagraph_trees.get_manager(0).roots


def case_tuning():
    train("max-autotune")


def case_flex_attention():
    if torch.__version__ < "2.5":
        return
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    mask = create_block_mask(lambda batch, head, query, key: query >= key, None, None, 4096, 4096)
    query = ones(1, 4, 4096, 64, dtype=torch.bfloat16, requires_grad=True)
    compiled = torch.compile(flex_attention)

    def step():
        compiled(query, query, query, block_mask=mask).sum().backward()

    step()
    assert peak_of(step) < 32  # the scores alone would take 128 MiB


def case_fp8():
    if torch.cuda.get_device_capability() < (8, 9) or torch.__version__ < "2.5":
        return

    def product(left, right):
        left, right = left.to(torch.float8_e4m3fn), right.to(torch.float8_e4m3fn)
        return torch._scaled_mm(left, right.t(), ones(()), ones(()), out_dtype=torch.bfloat16)

    for function in (product, torch.compile(product)):
        assert function(ones(64, 64), ones(64, 64)).dtype == torch.bfloat16


failures = 0
for name in sys.argv[1:] or [name[5:] for name in dir() if name.startswith("case_")]:
    try:
        torch._dynamo.reset() if "torch._dynamo" in sys.modules else None
        globals()[f"case_{name}"]()
        print("ran", name, flush=True)
    except Exception:
        failures += 1
        traceback.print_exc()
os._exit(failures)
