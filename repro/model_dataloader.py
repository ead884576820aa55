"""A DataLoader that shuffles, augments and collates images.

A step is one epoch. Each sample is cropped, flipped and converted to float32, and the default
collate function stacks the dicts. There are no workers: their time is the scheduler's as much as
torch's.
"""

from __future__ import annotations

import sys
from types import SimpleNamespace

import torch
from torch.utils.data import DataLoader, Dataset

VARIANTS = {
    "in_process": {"role": "model", "about": "One epoch, with num_workers=0."},
}
SIZES = {
    "quick": {"images": 4, "pixels": 4, "batch": 2},
    "report": {"images": 1024, "pixels": 224, "batch": 64},
}
TIMING_SIZE = {"images": 256, "pixels": 64, "batch": 64}
DEVICES = {"cpu": "home"}
PRELOAD = ["torch._dynamo"]


class Images(Dataset):  # type: ignore[misc]
    def __init__(self, count: int, pixels: int) -> None:
        self.pixels = pixels
        self.images = torch.randint(256, (count, 3, pixels + 8, pixels + 8), dtype=torch.uint8)

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> dict[str, object]:
        top, left = torch.randint(8, (2,)).tolist()
        image = self.images[index, :, top : top + self.pixels, left : left + self.pixels]
        return {"image": image.flip(-1).float().div(255), "label": index % 10}


def setup(device: str, variant: str, size: str) -> DataLoader:
    torch.manual_seed(0)
    shape = SimpleNamespace(**SIZES[size])
    return DataLoader(Images(shape.images, shape.pixels), shape.batch, shuffle=True)


def step(loader: DataLoader) -> None:
    for _ in loader:
        pass


if __name__ == "__main__":
    import timeit

    SIZES.update(timing=TIMING_SIZE)
    variant, device, size = sys.argv[1:] + ["in_process", "cpu", "timing"][len(sys.argv) - 1 :]
    state = setup(device, variant, size)
    print(f"{min(timeit.repeat(lambda: step(state), number=1)):.4f} s a step")
