"""The scenarios of repro/ as asv benchmarks. The workloads themselves are written there.

asv's process runs this one file, so it imports no torch. The probe steps each workload in the
release's own interpreter, and a time_ or peakmem_ method returns what the probe saw there.
Put benchmarks of your own in another file: see README.md.
"""

from __future__ import annotations

from torchleak.asv_plugin.probed import Probed, variants_of
from torchleak.asv_plugin.suite import host_peak
from torchleak.measuring.request import Request
from torchleak.support.estimate import Estimate
from torchleak.targets.catalogue import IMPORT_TORCH, catalogue_paths, catalogued
from torchleak.targets.target import DEVICES


class Scenario(Probed):
    """Each figure is named SCENARIO.METHOD, and is taken on the devices where it has a meaning."""

    param_names = ("variant", "device")

    def setup(self, variant: str, device: str) -> None:
        self.request = Request(catalogued(self.scenario), device, variant)

    def track_leaked_bytes_per_step(self, variant: str, device: str) -> int | None:
        """Growth that has not stopped when the run ends; 0 below the detection limit."""
        return self.probe.verdict(self.request).bytes_per_step

    def track_peak_host_bytes(self, variant: str, device: str) -> Estimate | None:
        """Resident memory's peak above the baseline, at the verdict's size."""
        return host_peak(self.probe.verdict(self.request))

    def track_peak_device_bytes(self, variant: str, device: str) -> int | None:
        """The device's peak above the baseline."""
        return self.probe.verdict(self.request).peak_device_bytes

    def track_stranded_bytes(self, variant: str, device: str) -> int | None:
        """Reserved minus allocated, with the device's cache emptied."""
        return self.probe.verdict(self.request).stranded_bytes

    def time_step(self, variant: str, device: str) -> Estimate | None:
        """One synchronised step at the timing size, taken in turns with the machine's anchor."""
        return self.probe.timing(self.request).time

    def peakmem_steps(self, variant: str, device: str) -> Estimate | None:
        """What the first steps at the timing size add to the imports' resident memory."""
        return self.probe.timing(self.request).added_resident_peak

    def track_peak_work_bytes(self, variant: str, device: str) -> Estimate | None:
        """Over the same steps, the device's peak; on cpu, of what the workload itself allocates."""
        return self.probe.timing(self.request).work_peak


class MaxPool2d(Scenario):
    """Training through MaxPool2d on MPS fills Metal's memory: pytorch/pytorch#125217."""

    scenario = "maxpool2d"
    params = (variants_of(scenario), DEVICES)


class CopyCast(Scenario):
    """A copy from MPS to the CPU that also casts leaks a buffer: pytorch/pytorch#114096."""

    scenario = "copy_cast"
    params = (variants_of(scenario), DEVICES)


class JitFreeze(Scenario):
    """Tracing or freezing a module keeps its weights for good: pytorch/pytorch#96726."""

    scenario = "jit_freeze"
    params = (variants_of(scenario), DEVICES)


class RequiresGradAlias(Scenario):
    """A binding loses the handle that requires_grad_() returns: dotnet/TorchSharp#1057."""

    scenario = "requires_grad_alias"
    params = (variants_of(scenario), DEVICES)


class ConvSoftmax(Scenario):
    """An element-wise operation between two convolutions strands 4 GiB: the PyTorch forum."""

    scenario = "conv_softmax"
    params = (variants_of(scenario), DEVICES)


class ImportTorch(Probed):
    """`import torch` in a fresh process."""

    scenario = IMPORT_TORCH.name

    def setup(self) -> None:
        self.request = Request(IMPORT_TORCH)

    def time_import(self) -> Estimate | None:
        return self.probe.timing(self.request).time

    def peakmem_import(self) -> Estimate | None:
        return self.probe.timing(self.request).resident_peak


# Every other file in repro/ gets a class like the five above.
for _name in sorted(catalogue_paths().keys() - {c.scenario for c in Scenario.__subclasses__()}):
    _attributes = {"scenario": _name, "params": (variants_of(_name), DEVICES)}
    globals()[f"Scenario_{_name}"] = type(_name, (Scenario,), _attributes)
