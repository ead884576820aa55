"""Counters for CUDA, ROCm and the stand-in. No GPU is touched before the workload does."""

from __future__ import annotations

import time
from typing import Any

from torchleak.probe import allocator, captures, nullcuda
from torchleak.probe.devices import Device, DeviceAbsent, try_tensor
from torchleak.probe.nullcuda.limits import why_unserved
from torchleak.probe.nvml import Nvml
from torchleak.probe.resident import kernel_figures
from torchleak.verdict.thresholds import STRANDED_BYTES

_DEFAULT_POOL = (0, 0)
_SECONDS_BETWEEN_LOOKS = 0.25


class Cuda(Device):
    torch_name = "cuda"
    caches = can_weigh_cache = True

    def __init__(self) -> None:
        import torch

        self._cuda = torch.cuda
        if not torch.backends.cuda.is_built():
            raise DeviceAbsent("cuda is absent: this torch has no CUDA", self._way_out())
        captures.follow(torch)
        self._is_rocm = bool(getattr(getattr(torch, "version", None), "hip", None))
        self._baselines: dict[int, int] = {}
        self._gpus: list[int] = []
        self._looked_at, self._outside = 0.0, 0
        self._nvml: Nvml | None = None
        self._is_driver_silent = self._has_taken_snapshot = False

    def verify(self) -> None:
        if reason := self.why_unmeasured():
            raise DeviceAbsent(reason)
        if self._statistics():  # it has worked. After a device-side assert no tensor would.
            return
        try:
            self._cuda.init()
        except (RuntimeError, AssertionError) as error:  # torch says why: no GPU, or an old driver
            cause = " ".join(str(error).split()).partition(". ")[0].rstrip(".")
            raise DeviceAbsent(f"cuda is absent: {cause}", self._way_out()) from None
        known = try_tensor("cuda")
        if self.read()["device_allocated"] < known.numel():
            raise DeviceAbsent(
                self.why_unmeasured() or "cuda's allocator does not count a known tensor"
            )
        del known
        self.empty_cache()

    def why_unmeasured(self) -> str | None:
        return allocator.why_uncounted(self._cuda)

    def can_be_read(self) -> bool:
        return not (self._in_use() and captures.is_underway(self._cuda))

    def synchronize(self) -> None:
        with captures.held_off() as is_safe:
            for gpu in self._in_use() if is_safe else ():
                self._cuda.synchronize(gpu)

    def empty_cache(self) -> None:
        with captures.held_off() as is_safe:
            if is_safe:
                self._cuda.empty_cache()

    def read(self) -> dict[str, int]:
        return {"device_allocated": _total(self._statistics(), "allocated_bytes")}

    def read_stranded(self) -> dict[str, int]:
        # Not `inactive_split_bytes`, which leaves out expandable segments.
        statistics = self._statistics()
        held = _total(statistics, "allocated_bytes")
        free = _total(statistics, "reserved_bytes") - held
        pooled = sum(_free_in(segment) for segment in self._private_segments(free))
        return {"held": held, "stranded": free - pooled}

    def read_cache(self) -> dict[str, int]:
        statistics = self._statistics()
        held, reserved = _total(statistics, "allocated_bytes"), _total(statistics, "reserved_bytes")
        private = self._private_segments(reserved - held)
        split = sum(
            _free_in(segment)
            for segment in private
            if segment["active_size"] and not segment.get("is_expandable")
        )
        return {
            "held": held,
            "stranded": max(0, _total(statistics, "inactive_split_bytes") - split),
            "pooled": sum(map(_free_in, private)),
            "device_reserved": reserved,
            "segments": _total(statistics, "segment"),
            "flushes": sum(each.get("num_alloc_retries", 0) for each in statistics),
        }

    def read_beyond_tensors(self) -> dict[str, int]:
        statistics = self._statistics()
        used = self._driver_bytes(reserved := _total(statistics, "reserved_bytes"))
        self._is_driver_silent = used is None
        if used is not None:
            self._outside = used - reserved
        return {
            "device_driver": self._outside,
            "pinned": self._pinned_bytes(),
            "refusals": sum(each.get("num_ooms", 0) for each in statistics),
        }

    def correct(self, host: dict[str, int]) -> None:
        if "mapped" in host:  # the driver reserves addresses, so only shared pages can be counted
            host["mapped"] = kernel_figures("/proc/self/status", b"RssShmem")[0]

    def start_peak(self) -> None:
        statistics = self._by_gpu()
        for gpu in statistics:
            self._cuda.reset_peak_memory_stats(gpu)
        self._baselines = {g: _total([each], "allocated_bytes") for g, each in statistics.items()}

    def peak(self) -> int | None:
        """On the fullest GPU."""
        rises = (
            _total([each], "allocated_bytes", "peak") - self._baselines.get(gpu, 0)
            for gpu, each in self._by_gpu().items()
        )
        return max(rises, default=0)

    def free_bytes(self) -> int | None:
        """On the fullest GPU in use."""
        with captures.held_off() as is_safe:
            gpus = allocator.without_strays(self._by_gpu()) if is_safe else ()
            return min(map(self._free_on, gpus), default=None)

    def notes(self) -> list[str]:
        if not self._cuda.is_initialized():
            return ["The program has not used CUDA."]
        if reason := self.why_unmeasured():
            return [f"The device was not measured: {reason}."]
        if not self._is_driver_silent:
            return []
        why = (
            "ROCm's driver is not asked."
            if self._is_rocm
            else "the driver does not say which of the GPU's processes this is. In a container, "
            "pass --pid=host."
        )
        return [f"Device memory outside PyTorch's allocator is not measured: {why}"]

    def details(self) -> dict[str, Any]:
        gpus = [*allocator.without_strays(self._by_gpu())]
        name = {"device_name": self._cuda.get_device_name(gpus[0])} if gpus else {}
        return {**name, "allocator_settings": allocator.settings()}

    def _way_out(self) -> str:
        return "--device nullcuda needs no GPU"

    def _in_use(self) -> list[int]:
        """For what is asked in every step. Touching an idle GPU would create a context on it."""
        if not self._gpus or time.monotonic() - self._looked_at > _SECONDS_BETWEEN_LOOKS:
            self._by_gpu()
        return self._gpus

    def _by_gpu(self) -> dict[int, Any]:
        statistics = allocator.gpus_with_memory(self._cuda)
        self._gpus, self._looked_at = sorted({*self._gpus, *statistics}), time.monotonic()
        return statistics

    def _statistics(self) -> list[dict[str, Any]]:
        return list(self._by_gpu().values())

    def _private_segments(self, free: int) -> list[dict[str, Any]]:
        """A MemPool's or a CUDA graph's, which keep their free blocks on purpose."""
        # A snapshot is slow, and cudaMallocAsync refuses it. The first keeps some heap for good.
        is_needless = free < STRANDED_BYTES and self._has_taken_snapshot
        if is_needless or not self._in_use() or allocator.backend(self._cuda) != "native":
            return []
        self._has_taken_snapshot = True
        return [
            segment
            for segment in self._cuda.memory_snapshot()
            if tuple(segment.get("segment_pool_id", _DEFAULT_POOL)) != _DEFAULT_POOL
        ]

    def _driver_bytes(self, reserved: int) -> int | None:
        if not self._in_use():
            return 0  # until then, a lone process on the GPU may be another
        if self._is_rocm:
            return None
        self._nvml = self._nvml or Nvml()
        return self._nvml.own_bytes(at_least=reserved)

    def _pinned_bytes(self) -> int:
        """In use or cached. Releases before 2.7 do not tell, and later ones differ in the key."""
        statistics: Any = getattr(self._cuda, "host_memory_stats_as_nested_dict", dict)()
        owned = statistics.get("reserved_bytes") or statistics.get("allocated_bytes", {})
        return int(owned.get("current", 0))

    def _free_on(self, gpu: int) -> int:
        if hasattr(self._cuda, "mem_get_info"):
            return int(self._cuda.mem_get_info(gpu)[0])
        total = self._cuda.get_device_properties(gpu).total_memory
        return int(total - self._cuda.memory_reserved(gpu))


class NullCuda(Cuda):
    def __init__(self) -> None:
        nullcuda.prepare()
        super().__init__()

    def cannot_serve(self, error: BaseException, summary: str) -> str | None:
        return why_unserved(error, summary)

    def correct(self, host: dict[str, int]) -> None:
        if "mapped" in host:
            host["mapped"] -= nullcuda.mapped_bytes()

    def notes(self) -> list[str]:
        return [*nullcuda.notes(), *super().notes()]

    def details(self) -> dict[str, Any]:
        return {
            "unimplemented_calls": nullcuda.unimplemented_calls(),
            "allocator_settings": allocator.settings(),
        }

    def _way_out(self) -> str:
        return "the stand-in runtime did not take effect in this interpreter"

    def _driver_bytes(self, reserved: int) -> int:
        return nullcuda.used_bytes()


def _total(statistics: list[dict[str, Any]], kind: str, moment: str = "current") -> int:
    return sum(each[kind]["all"][moment] for each in statistics)


def _free_in(segment: dict[str, Any]) -> int:
    return int(segment["total_size"] - segment["allocated_size"])
