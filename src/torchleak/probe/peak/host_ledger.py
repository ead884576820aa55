"""Ledgers for the devices whose allocators keep no history."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import gc
import math
import sys
import threading
import weakref
from typing import Any, Callable

import torch

from torchleak.probe.devices import Device, open_device
from torchleak.probe.host import open_host
from torchleak.probe.internals import (
    PrivateName,
    dispatch_mode_class,
    find_module_spec,
    load_module,
)
from torchleak.probe.objects import tensors_in
from torchleak.probe.observers import Setting
from torchleak.probe.origin import origin_of
from torchleak.probe.peak.ledger import Context, Ledger, calls_from, site_in
from torchleak.probe.program import compiler
from torchleak.support.units import MIB


class CpuLedger(Ledger):
    """Sees each operator's results, and is called back when their storage is freed."""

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
            site = site_in(self.context, calls_from(sys._getframe()))
            self._allocate(address, storage.nbytes(), site, self.context)
        return address

    def _gone(self, key: int, reference: object) -> None:
        self._free(self._storages.pop(key)[0])


def _reporting_mode(ledger: Ledger) -> Any:
    class Reporting(dispatch_mode_class.get()):  # type: ignore[misc]
        supports_higher_order_operators = True

    def dispatch(mode: Any, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operator(*args, **(kwargs or {}))
        caller = sys._getframe().f_back
        if caller is None or origin_of(caller.f_code.co_filename) != "probe":
            ledger.forward_sites.note()
            ledger.label(tensors_in(result))
        return result

    # Set afterwards, or torch would wrap it in a function that imports the compiler.
    Reporting.__torch_dispatch__ = dispatch
    compiler.never_compile(Reporting, "__torch_dispatch__")
    return Reporting


class MpsLedger(Ledger):
    """Totals only, read whenever the program enters or leaves a module or a phase."""

    device_type = "none"

    def __init__(self) -> None:
        super().__init__()
        self.doubts.add("sampled")

    def enter(self, context: Context) -> None:
        self.catch_up()
        super().enter(context)

    def catch_up(self) -> None:
        self.clock += 1
        self.level = torch.mps.current_allocated_memory()
        self.peak = max(self.peak, self.level)
        self.reserved = max(self.reserved or 0, torch.mps.driver_allocated_memory())


class HighWaterLedger(Ledger):
    """Only the peak: a GPU's own, else the preloaded heap counter's, else the resident one."""

    device_type = "none"

    def __init__(self, device: str, steps: float = math.inf) -> None:
        """The peak stops rising after `steps`, so that a leak's is comparable between runs."""
        super().__init__()
        self._device_name, self._steps_left = device, steps
        self._host, self._heap = open_host(), _start_heap_counter()
        self._host.start_peak()
        self._device: Device | None = None
        self.clock = 1

    def after_step(self, setting: Setting) -> None:
        self._host, self._device = setting.host, setting.device
        if 0 <= self._steps_left < math.inf:
            gc.collect()  # or the peak would depend on when the collector happens to run
        self.catch_up()
        self._steps_left -= 1

    def catch_up(self) -> None:
        if self._steps_left < 0:
            return
        with contextlib.suppress(Exception):  # a launcher may have no use of the device
            device = self._device or open_device(self._device_name, tried=True)
            device.empty_cache()  # which is when mps shows its peak
            if (peak := device.peak()) is None:
                peak = self._heap.torchleak_peak() if self._heap else self._host.peak()
            is_exact = device.torch_name == "cuda" or (device.torch_name == "cpu" and self._heap)
            self.peak, self.doubts = peak, set() if is_exact else {"resident"}


def _start_heap_counter() -> Any:
    """measuring/heap_counter.c, if it was preloaded and tensors go through it."""
    heap = ctypes.CDLL(None)
    if not hasattr(heap, "torchleak_peak"):
        return None
    heap.torchleak_peak.restype = ctypes.c_int64
    heap.torchleak_start()
    torch.empty(4 * MIB, dtype=torch.uint8)
    if heap.torchleak_peak() < 4 * MIB:
        return None
    # What a library allocates as it is imported is no part of the work, however late that is.
    _leave_uncounted(heap, find_module_spec, lambda name: True)
    _leave_uncounted(heap, load_module, lambda spec: origin_of(spec.origin or "") != "user")
    heap.torchleak_start()
    return heap


def _leave_uncounted(heap: Any, name: PrivateName, applies: Callable[[Any], bool]) -> None:
    original = name.get()

    @functools.wraps(original)
    def uncounted(subject: Any, *args: Any, **kwargs: Any) -> Any:
        before = heap.torchleak_excuse(applies(subject))
        try:
            return original(subject, *args, **kwargs)
        finally:
            heap.torchleak_excuse(before)

    compiler.hide(uncounted)
    name.replace(uncounted)
