"""`torch.mps` and its tensors, with the memory rules that PyTorch documents.

`current_allocated_memory` has live tensors. `driver_allocated_memory` adds the allocator's cache
and what Metal's own frameworks hold. Only `empty_cache` gives the cache back.
"""

import os
from pathlib import Path

REFUSAL = (
    "MPS backend out of memory (MPS allocated: 0 bytes, other allocations: 0 bytes, max allowed: "
    "7.93 GB). Tried to allocate 256 bytes on private pool."
)
_held = {"live": 0, "cached": 0, "metal": 14 << 20}
_granted = int(os.environ.get("BUFFERS_GRANTED", 1 << 60))


def hold(**changes):
    for name, change in changes.items():
        _held[name] += change
    # For the stand-in libSystem's footprint. Of a fixed width, so that it is never read empty.
    with open(os.open(Path(f"metal-{os.getpid()}"), os.O_WRONLY | os.O_CREAT), "w") as file:
        file.write(f"{sum(_held.values()):20}")


class Tensor:
    size = 0

    def __init__(self, size, dtype=None, device="cpu"):
        global _granted
        if device == "cpu":
            self.data = bytearray(size)
            return
        if (_granted := _granted - 1) < 0:
            raise RuntimeError(REFUSAL)
        self.size = size
        hold(live=size, cached=-min(size, _held["cached"]))

    def __del__(self):
        if self.size:
            hold(live=-self.size, cached=self.size)

    def numel(self):
        return self.size or len(self.data)

    def _compute(self, *arguments):
        return Tensor(256, device="mps")

    __getitem__ = __matmul__ = float = reshape = sum = item = _compute


def synchronize():
    pass


def empty_cache():
    hold(cached=-_held["cached"])


def current_allocated_memory():
    return _held["live"]


def driver_allocated_memory():
    return sum(_held.values())
