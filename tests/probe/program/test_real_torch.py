"""What only the real torch can show: its compiler, its workers and its ranks."""

import subprocess
from pathlib import Path

import pytest

pytestmark = [pytest.mark.real_torch, pytest.mark.long]
both = pytest.mark.parametrize("leak", [False, True], ids=["healthy", "leaking"])
MODEL = """
import os, torch
kept = []
def keep():
    if os.environ.get("LEAK"): kept.append(torch.ones(8192))
def build():
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.ReLU(), torch.nn.Linear(8, 1))
    return model, torch.optim.SGD(model.parameters(), 0.01)
"""
COMPILED = """
graphs = []
def backend(graph, inputs):
    graphs.append(len(graph.graph.nodes))
    return graph.forward
def repeat(model, x):
    for _ in range(3): x = x + model(x)
    return x
def forward(model, x): return repeat(model, x).sum()
def whole(x):
    optimizer.zero_grad(); model(x).sum().backward(); optimizer.step()
model, optimizer = build()
compiled = torch.compile(model, backend=backend, fullgraph=True)
function = torch.compile(forward, backend=backend, fullgraph=True)
step = torch.compile(whole, backend=backend)
for n in range(150):
    x = torch.randn(4, 8)
    (compiled(x).sum() + function(model, x)).backward()
    optimizer.step()
    step(x)
    keep()
    if n == 20: print(graphs, file=open("graphs", "w"), flush=True)
"""
SPAWNED = """
def work(rank):
    meet = f"file://{os.getcwd()}/meet"
    torch.distributed.init_process_group("gloo", meet, rank=rank, world_size=2)
    model, optimizer = build()
    model = torch.nn.parallel.DistributedDataParallel(model)
    for _ in range(30):
        for x in torch.utils.data.DataLoader(torch.randn(160, 8), 4, num_workers=1):
            optimizer.zero_grad(); model(x).sum().backward(); optimizer.step()
            if rank: keep()
if __name__ == "__main__":
    torch.multiprocessing.spawn(work, nprocs=2)
"""
RANKS = """
torch.distributed.init_process_group("gloo")
model, optimizer = build()
model = torch.nn.parallel.DistributedDataParallel(model)
while True:
    optimizer.zero_grad(); model(torch.randn(4, 8)).sum().backward(); optimizer.step()
    if torch.distributed.get_rank(): keep()
"""


@both
def test_the_compiler_makes_the_same_graphs(check, real_python, leak):
    Path("train.py").write_text(MODEL + COMPILED)
    subprocess.run([real_python, "train.py"], check=True)
    alone = Path("graphs").read_text()
    Path("graphs").unlink()
    answer = check("train.py", "--python", real_python, "--keep-writes", leak=leak)
    assert (answer["code"], Path("graphs").read_text()) == (int(leak), alone), answer


@both
@pytest.mark.parametrize(
    ("source", "launch"),
    [
        (SPAWNED, "python"),
        (RANKS, "torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2"),
    ],
    ids=["mp.spawn with workers", "torchrun"],
)
def test_only_the_rank_that_leaks_is_blamed(check, real_release, source, launch, leak):
    Path("train.py").write_text(MODEL + source)
    limits = ("--steps", "200", "--budget", "60")
    words = ("--torch", real_release, "--", *launch.split(), "train.py")
    answer = check(*words, leak=leak, limits=limits)
    rates = {process["rank"]: process["bytes_per_step"] for process in answer["processes"]}
    assert rates == {0: 0, 1: pytest.approx(33_000 * leak, rel=0.1)}, answer
    assert answer["code"] == int(leak)
