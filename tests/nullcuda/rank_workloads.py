"""Run by torchrun, on nullcuda. Each rank prints one line of JSON for each workload named."""

import gc
import json
import os
import sys
import time
import traceback

import torch
import torch.distributed as dist
from torch import nn

WIDTH, LAYERS = 2048, 4
WEIGHTS = LAYERS * WIDTH * WIDTH * 4


held_before = 0


def build(layers=LAYERS):
    global held_before
    for _ in range(2):  # NCCL lets go of an earlier workload's tensors at a later collective
        dist.all_reduce(torch.ones(1, device="cuda"))
        time.sleep(0.12)
        gc.collect()
    held_before = torch.cuda.memory_allocated()
    return nn.Sequential(*(nn.Linear(WIDTH, WIDTH, False, "cuda") for _ in range(layers)))


def mesh(*shape):
    from torch.distributed.device_mesh import init_device_mesh

    return init_device_mesh("cuda", shape, mesh_dim_names=("outer", "inner")[: len(shape)])


def train(model, optimizer=None):
    """What it holds after a step, in sets of weights."""
    optimizer = optimizer or torch.optim.Adam(model.parameters())
    for _ in range(3):
        optimizer.zero_grad()
        model(torch.ones(2, WIDTH, device="cuda")).sum().backward()
        optimizer.step()
    torch._C._cuda_clearCublasWorkspaces()
    return round((torch.cuda.memory_allocated() - held_before) / WEIGHTS, 2)


def ddp():
    return train(nn.parallel.DistributedDataParallel(build(), find_unused_parameters=True))


def ddp_on_gloo():
    group = dist.new_group(backend="gloo")
    return train(nn.parallel.DistributedDataParallel(build(), process_group=group))


def ddp_on_the_host():
    nn.parallel.DistributedDataParallel(
        nn.Linear(4, 4), process_group=dist.new_group(backend="gloo")
    )


def zero():
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model = nn.parallel.DistributedDataParallel(build(4 * LAYERS))
    return round(train(model, ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam)) / 4, 2)


def fsdp1():
    from torch.distributed.fsdp import FullyShardedDataParallel
    from torch.distributed.fsdp.wrap import ModuleWrapPolicy

    policy = ModuleWrapPolicy([nn.Linear])
    return train(
        FullyShardedDataParallel(build(), auto_wrap_policy=policy, sync_module_states=True)
    )


def shard(model, devices):
    from torch.distributed.fsdp import fully_shard

    for part in (*model, model):
        fully_shard(part, mesh=devices)
    return model


def split(model, devices):
    from torch.distributed.tensor import parallel

    styles = (parallel.ColwiseParallel, parallel.RowwiseParallel)
    plan = {str(n): styles[n % 2]() for n in range(LAYERS)}
    return parallel.parallelize_module(model, devices, plan)


def fsdp2():
    return train(shard(build(), mesh(8)))


def hybrid():
    return train(shard(build(), mesh(2, 4)))


def tensor_parallel():
    return train(split(build(), mesh(8)))


def both():
    devices = mesh(4, 2)
    return train(shard(split(build(), devices["inner"]), devices["outer"]))


def checkpoint():
    from torch.distributed import checkpoint

    checkpoint.save(shard(build(), mesh(8)).state_dict(), checkpoint_id="saved")
    dist.barrier()
    return "saved"


def values():
    rank, host = dist.get_rank(), dist.new_group(backend="gloo")
    count, seed = torch.tensor([3], device="cuda"), torch.tensor([rank + 41], device="cuda")
    dist.all_reduce(count)
    dist.broadcast(seed, 0)
    dist.broadcast(on_host := torch.tensor([rank + 5.0]), 0, host)
    dist.all_gather(sizes := [torch.empty_like(seed) for _ in range(8)], seed)
    return [count.item(), on_host.item(), [size.item() for size in sizes]]


def objects():
    rank, shared, gathered, dealt = dist.get_rank(), [None], [None] * 8, [None]
    if rank == 0:
        shared = [{"name": "run"}]
        open("prepared", "w").close()
    dist.barrier()
    dist.broadcast_object_list(shared)
    dist.all_gather_object(gathered, "x")
    dist.scatter_object_list(dealt, list(range(10, 18)) if rank == 0 else None)
    return [os.path.exists("prepared"), shared, "".join(gathered), dealt[0] - rank]


def from_the_middle():
    shared = [dist.get_rank()]
    dist.broadcast_object_list(shared, src=3)
    return shared


def pipeline():
    from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

    rank, last = dist.get_rank(), dist.get_world_size() - 1
    stage = PipelineStage(nn.Linear(8, 8).cuda(), rank, last + 1, torch.device("cuda"))
    schedule, batch = ScheduleGPipe(stage, 4, nn.MSELoss()), torch.ones(8, 8, device="cuda")
    schedule.step(*[batch][: rank == 0], target=batch if rank == last else None)
    return stage.submod.weight.grad is not None


def place():
    names = ("WORLD_SIZE", "LOCAL_WORLD_SIZE", "LOCAL_RANK", "GROUP_RANK")
    return [*(int(os.environ[name]) for name in names), torch.cuda.device_count()]


if __name__ == "__main__":
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
    dist.init_process_group("nccl", **({"device_id": device} if torch.__version__ > "2.3" else {}))
    for name in sys.argv[1:]:
        try:
            result = globals()[name]()
        except BaseException as error:
            result = str(error)[-500:]
            traceback.print_exc()
        os.write(1, f"{json.dumps([name, dist.get_rank(), result])}\n".encode())
