"""A process's device memory, as NVIDIA's driver or nullcuda tells it to another process."""

import array
import contextlib
import functools
import os
from dataclasses import dataclass
from pathlib import Path

from torchleak.nullcuda.launch import CAPACITY_VARIABLE
from torchleak.probe.nvml import Nvml
from torchleak.probe.processes import words_in

# Whatever starts CUDA opens this. nvidia-smi, and others that only ask the driver, do not.
_CUDA_DEVICE = "/dev/nvidia-uvm"


@dataclass(frozen=True)
class GpuUse:
    device: str
    used: int
    """On all GPUs together."""
    room: int | None
    """What is free on the one where it has most."""


class Gpus:
    """The driver is left alone until a process may be using it, since starting NVML is slow."""

    def __init__(self) -> None:
        self._on_nullcuda: dict[int, tuple[Path, int]] = {}
        self.on_cuda: set[int] = set()
        self._unknown: set[int] = set()
        self._drivers_ids: dict[int, int] = {}

    @functools.cached_property
    def _nvml(self) -> Nvml:
        return Nvml()

    def look_for(self, pid: int) -> None:
        """Finds out whether the process has begun to use a GPU."""
        if pid in self._on_nullcuda or pid in self.on_cuda:
            return
        try:
            files = _open_files(pid)
        except PermissionError:  # another user's, whom the driver lists all the same
            self._unknown.add(pid)
            return
        if counters := files.get(f"/memfd:nullcuda-{pid} (deleted)"):
            variables = dict(word.partition("=")[::2] for word in words_in(pid, "environ"))
            capacity = variables.get(CAPACITY_VARIABLE, "")
            self._on_nullcuda[pid] = counters, int(capacity) if capacity.isdecimal() else 0
        elif _CUDA_DEVICE in files:
            self.on_cuda.add(pid)

    def forget(self, pid: int) -> None:
        self._on_nullcuda.pop(pid, None)
        self._drivers_ids.pop(pid, None)
        self.on_cuda.discard(pid)
        self._unknown.discard(pid)

    def read(self) -> dict[int, GpuUse]:
        """By process. One of which nothing is told is left out."""
        uses = self._ask_the_driver() if self.on_cuda or self._unknown else {}
        for pid, (path, capacity) in list(self._on_nullcuda.items()):
            if used := _published(pid, path):
                room = max(0, capacity - max(used)) if capacity else None
                uses[pid] = GpuUse("nullcuda", sum(used), room)
            else:
                del self._on_nullcuda[pid]
        return uses

    def _ask_the_driver(self) -> dict[int, GpuUse]:
        listed, has_seen_all = self._nvml.processes()
        # In a container the driver gives the host's ids, so only a lone process is known.
        if has_seen_all and len(listed) == len(self.on_cuda) == 1:
            (theirs,), (ours,) = listed, self.on_cuda
            if not os.path.exists(f"/proc/{theirs}"):
                self._drivers_ids.setdefault(ours, theirs)
        uses = {}
        for pid in self.on_cuda | self._unknown:
            if by_gpu := listed.get(pid) or listed.get(self._drivers_ids.get(pid, pid)):
                room = self._nvml.free_bytes(max(by_gpu, key=by_gpu.__getitem__))
                uses[pid] = GpuUse("cuda", sum(by_gpu.values()), room)
        return uses


def _open_files(pid: int) -> dict[str, Path]:
    """The way to each under /proc, by the file's name."""
    files = {}
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):  # it ended, or this is macOS
        for link in Path(f"/proc/{pid}/fd").iterdir():
            with contextlib.suppress(FileNotFoundError):
                files[os.readlink(link)] = link
    return files


def _published(pid: int, link: Path) -> list[int]:
    """See nullcuda/runtime/published.c. By now the descriptor may be another file's."""
    with contextlib.suppress(OSError, ValueError):
        if os.readlink(link).startswith(f"/memfd:nullcuda-{pid} "):
            return array.array("q", link.read_bytes()).tolist()
    return []
