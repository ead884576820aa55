"""The host's counters alone, and also a GPU's from the moment that the program uses one."""

from __future__ import annotations

from typing import Any

from torchleak.probe.devices import Device, open_device
from torchleak.probe.gpu_use import gpu_use


class AutoDevice:
    """Stands in for a Device. It changes over only between readings."""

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
