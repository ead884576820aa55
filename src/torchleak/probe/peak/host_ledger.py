"""Ledgers for the devices whose allocators keep no history."""

from __future__ import annotations

import functools
import sys
import threading
import weakref
from typing import Any

import torch

from torchleak.probe.host import peak_resident
from torchleak.probe.objects import (
    tensors_in,
)
from torchleak.probe.origin import origin_of
from torchleak.probe.peak.ledger import Context, Ledger, calls_from, site_of
from torchleak.probe.program import compiler


class CpuLedger(Ledger):
    """Sees each operator's results, and hears when their storage is freed."""

    def __init__(self) -> None:
        super().__init__()
        self.doubts.add("tensors_only")
        self._storages: dict[int, tuple[int, object]] = {}
        mode = _reporting_mode(self)
        mode().__enter__()
        start = threading.Thread._bootstrap_inner  # type: ignore[attr-defined]

        def start_in_mode(thread: threading.Thread) -> None:  # a mode belongs to one thread
            with mode():
                start(thread)

        threading.Thread._bootstrap_inner = start_in_mode  # type: ignore[attr-defined]

    def _address(self, tensor: Any) -> int:
        storage = tensor.untyped_storage()
        key, address = storage._cdata, int(storage.data_ptr())
        known = self._storages.get(key)
        if address and (known is None or known[0] != address):
            if known:  # it was resized
                self._free(known[0])
            elif address in self.live:  # two tensors over one NumPy array
                return address
            self._storages[key] = address, weakref.ref(storage, functools.partial(self._gone, key))
            site = site_of(calls_from(sys._getframe()), self.context.site)
            self._allocate(address, storage.nbytes(), site, self.context)
        return address

    def _gone(self, key: int, reference: object) -> None:
        self._free(self._storages.pop(key)[0])


def _reporting_mode(ledger: Ledger) -> Any:
    from torch.utils._python_dispatch import TorchDispatchMode

    class Reporting(TorchDispatchMode):  # type: ignore[misc]
        supports_higher_order_operators = True

    def dispatch(mode: Any, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operator(*args, **(kwargs or {}))
        caller = sys._getframe().f_back
        if caller is None or origin_of(caller.f_code.co_filename) != "probe":
            ledger.label((tensor, None) for tensor in tensors_in(result))
        return result

    # Set afterwards, or torch would wrap it in a function that imports the compiler.
    Reporting.__torch_dispatch__ = dispatch
    compiler.never_compile(Reporting, "__torch_dispatch__")
    return Reporting


class SampledLedger(Ledger):
    """Totals only, read whenever the program enters or leaves a module or a phase."""

    device_type = "none"

    def __init__(self, device: str) -> None:
        super().__init__()
        self._is_mps = device == "mps"
        self.doubts.add("sampled" if self._is_mps else "resident")
        self._reserved = 0
        self._baseline = peak_resident()

    def enter(self, context: Context) -> None:
        self.catch_up()
        super().enter(context)

    def catch_up(self) -> None:
        self.clock += 1
        if self._is_mps:
            self.level = torch.mps.current_allocated_memory()
            self._reserved = max(self._reserved, torch.mps.driver_allocated_memory())
        else:
            self.level = peak_resident() - self._baseline
        self.highest = max(self.highest, self.level)

    def reserved_bytes(self) -> int | None:
        return self._reserved if self._is_mps else None
