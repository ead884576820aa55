"""Running each inference on a new thread is said to leave memory behind.

Servers that start a thread per request have reported steady growth since 2018, and the threads
blame per-thread state in MKL or OpenMP that outlives its thread. The scenario is here to watch for
that. With the official Linux wheels and one intra-op thread, growth of the reported size has not
been reproduced.
"""

from __future__ import annotations

import sys
from concurrent.futures import ThreadPoolExecutor

import torch

VARIANTS = {
    "new_thread": {"role": "case", "about": "Each forward pass runs on a thread of its own."},
    "same_thread": {"role": "control", "about": "Each forward pass runs on the calling thread."},
}
SIZES = {"quick": {"batch": 4}, "report": {"batch": 4}}
DEVICES = {"cpu": "home"}
UPSTREAM = {
    "url": "https://github.com/pytorch/pytorch/issues/64412",
    "claim": "Memory grows when every call comes from a new thread; reports from 2018 to 2021, "
    "the last still open.",
    "device": "cpu",
    "introduced": None,
    "fixed": None,
    "also": [
        "https://github.com/pytorch/pytorch/issues/24237",
        "https://github.com/pytorch/pytorch/issues/15502",
    ],
    "symptoms": [
        "host RAM (RSS) grows in an inference server with a thread for each request, such as Flask",
        "multithreaded inference on the CPU",
    ],
}


def setup(device: str, variant: str, size: str) -> tuple[str, torch.nn.Module, torch.Tensor]:
    classifier = torch.nn.Sequential(
        torch.nn.Conv2d(3, 8, kernel_size=5), torch.nn.Flatten(), torch.nn.Linear(8 * 12 * 12, 10)
    )
    return variant, classifier.to(device), torch.rand(SIZES[size]["batch"], 3, 16, 16).to(device)


def step(state: tuple[str, torch.nn.Module, torch.Tensor]) -> None:
    variant, classifier, images = state
    if variant == "same_thread":
        classifier(images)
        return
    # Unlike a bare Thread, an executor passes on what the forward pass raises.
    with ThreadPoolExecutor(max_workers=1) as one_thread:
        one_thread.submit(classifier, images).result()


if __name__ == "__main__":
    import resource

    variant, device, size = sys.argv[1:] + ["new_thread", "cpu", "quick"][len(sys.argv) - 1 :]
    state = setup(device, variant, size)
    for done in range(500, 2501, 500):
        for _ in range(500):
            step(state)
        print(f"step {done}: ru_maxrss {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss:,}")
