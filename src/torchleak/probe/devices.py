"""Counters for each device, behind one interface."""

from __future__ import annotations

from typing import Any, cast

from torchleak.probe.gpu_use import gpu_use
from torchleak.support.units import MIB


class DeviceAbsent(Exception):
    """This machine or this release cannot offer the device."""

    def __init__(self, cause: str, way_out: str = "") -> None:
        """`way_out` is for a user of the command."""
        super().__init__("; ".join(filter(None, (cause, way_out))))
        self.cause = cause


class Device:
    """The CPU: nothing beyond the host's counters."""

    torch_name = "cpu"
    caches = False
    can_weigh_cache = False
    """Whether live memory can be told from cached memory without emptying the cache."""

    def verify(self) -> None:
        """Raises DeviceAbsent unless a real operation works there."""

    def follow_program(self) -> None:
        """Under `auto`, turns to the GPU if the program has."""

    def why_unmeasured(self) -> str | None:
        """Why its counters would miss what the program does, and the way out."""
        return None

    def can_be_read(self) -> bool:
        return True

    def synchronize(self) -> None:
        pass

    def empty_cache(self) -> None:
        pass

    def read(self) -> dict[str, int]:
        return {}

    def read_stranded(self) -> dict[str, int]:
        """Called with the cache emptied and the step's output alive."""
        return {}

    def read_cache(self) -> dict[str, int]:
        """Between a program's steps, with the cache left as it is if it can be weighed."""
        return self.read_stranded()

    def read_beyond_tensors(self) -> dict[str, int]:
        """What no collection changes, and so is read only once."""
        return {}

    def cannot_serve(self, error: BaseException, summary: str) -> str | None:
        """Why a stand-in is at fault for this error, and the way out."""
        return None

    def correct(self, host: dict[str, int]) -> None:
        """Take the device's share out of the host's counters."""

    def start_peak(self) -> None:
        pass

    def peak(self) -> int | None:
        return None

    def free_bytes(self) -> int | None:
        return None

    def notes(self) -> list[str]:
        return []

    def details(self) -> dict[str, Any]:
        return {}


def open_device(name: str, *, tried: bool = False, for_program: bool = False) -> Device:
    """Raises DeviceAbsent unless it works. One that the program has `tried` is taken to.

    CUDA is never started `for_program`: that may have yet to choose its GPU, or to fork.
    """
    from torchleak.probe.cuda import Cuda, NullCuda  # which build on this module
    from torchleak.probe.mps import Mps

    if name == "auto":
        return cast(Device, AutoDevice())
    device = {"cpu": Device, "cuda": Cuda, "nullcuda": NullCuda, "mps": Mps}[name]()
    if not tried and not (for_program and isinstance(device, Cuda)):
        device.verify()
    return device


def try_tensor(device: str) -> Any:
    import torch

    try:
        return torch.ones(MIB, dtype=torch.uint8, device=device)
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
        raise DeviceAbsent(f"{device} is reported but fails on first use: {cause}") from None


class AutoDevice:
    """A Device that is the CPU until the program uses a GPU. It changes only between readings."""

    def __init__(self) -> None:
        self._device = Device()
        self._mapped_on_host: int | None = None
        self._shift: int | None = None
        self.follow_program()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._device, name)

    def can_be_read(self) -> bool:
        self.follow_program()
        return self._device.can_be_read()

    def synchronize(self) -> None:
        self.follow_program()
        self._device.synchronize()

    def correct(self, host: dict[str, int]) -> None:
        """CUDA counts `mapped` in another way, and the change must not read as a fall."""
        self._device.correct(host)
        if "mapped" not in host:
            return
        if not self._device.caches:
            self._mapped_on_host = host["mapped"]
        elif self._mapped_on_host is not None:
            if self._shift is None:
                self._shift = self._mapped_on_host - host["mapped"]
            host["mapped"] += self._shift

    def follow_program(self) -> None:
        name = None if self._device.caches else gpu_use.find()
        if name:
            self._device = open_device(name, tried=True)
