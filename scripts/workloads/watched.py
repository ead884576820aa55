"""The programs that measure_watch.py runs, with and without `torchleak watch`."""

import os
import sys
import time
from collections.abc import Callable
from typing import Any

import torch

LAYERS = 150


def layers(count: int) -> list[Any]:
    return [m for _ in range(count) for m in (torch.nn.Linear(8, 8), torch.nn.Tanh())]


def make_step(shape: str) -> Callable[[], None]:
    parts = layers(1 if shape in ("few modules", "inner loop") else LAYERS)
    model, batch = torch.nn.Sequential(*parts), torch.randn(4, 8)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)

    def step() -> None:
        output = batch
        if shape == "300 loose modules":
            for part in parts:
                output = part(output)
        else:
            output = model(output)
        if shape == "inner loop":
            for _ in range(2000):
                pass
        optimizer.zero_grad()
        output.sum().backward()
        optimizer.step()

    return step


def take_turns(shape: str) -> None:
    """Each line of input asks for some steps, each padded with some matrix products."""
    step, matrix = make_step(shape), torch.randn(128, 128)

    def pad(products: int) -> None:
        """No loop statement, which would be watched as well."""
        [torch.mm(matrix, matrix).shape for _ in range(products)]

    for line in sys.stdin:
        steps, products = map(int, line.split())
        cpu, wall = time.process_time(), time.perf_counter()
        for _ in range(steps):
            step()
            pad(products)
        print(time.process_time() - cpu, time.perf_counter() - wall, flush=True)


def hold_many_objects() -> None:
    records = [{"name": f"record {n}", "scores": [n + 0.5]} for n in range(750_000)]  # four each
    print(os.getpid(), flush=True)
    sys.stdin.read()
    del records


def leak_slowly() -> None:
    step, kept = make_step("few modules"), []
    print("begins", file=sys.stderr, flush=True)
    for _ in range(120):
        step()
        kept.append(torch.ones(1 << 20, dtype=torch.uint8))
        time.sleep(1)


if __name__ == "__main__":
    torch.set_num_threads(1)
    if sys.argv[1:] == ["many objects"]:
        hold_many_objects()
    elif sys.argv[1:]:
        take_turns(sys.argv[1])
    else:
        leak_slowly()
