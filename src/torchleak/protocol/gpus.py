"""How many simulated GPUs a process sees. Both the controller and a rank's start-up set that."""

from __future__ import annotations

GPUS_VARIABLE = "TORCHLEAK_NULLCUDA_GPUS"
"""What --gpus asked for, over all machines. Empty leaves it to the program's launcher."""
DEVICES_VARIABLE = "TORCHLEAK_NULLCUDA_DEVICES"
MOST_GPUS = 65_536
USUAL_MACHINE = 8
LARGEST_MACHINE = 16  # older releases of torch refuse more


def on_one_machine(gpus: int) -> int:
    return gpus if gpus <= LARGEST_MACHINE else USUAL_MACHINE


def device_variables(gpus: int) -> dict[str, str]:
    devices = on_one_machine(gpus)
    visible = ",".join(map(str, range(devices)))
    return {DEVICES_VARIABLE: str(devices), "CUDA_VISIBLE_DEVICES": visible}
