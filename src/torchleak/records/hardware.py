"""`machine.json`: the hardware behind a machine's timings, in the form that asv reads."""

import hashlib
import json
import os
import platform
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import psutil

from torchleak.records.machine import operating_system
from torchleak.records.ownership import is_whole_json
from torchleak.records.store import RecordStore, set_aside
from torchleak.support.files import write_atomically
from torchleak.support.progress import log

MACHINE_FILE = "machine.json"
_CPU_INFO = Path("/proc/cpuinfo")
_NVIDIA_GPUS = Path("/proc/driver/nvidia/gpus")


def read_description(folder: Path) -> dict[str, Any] | None:
    """None unless it is whole, and is about the machine that the folder is named for."""
    try:
        fields = json.loads((folder / MACHINE_FILE).read_bytes())
        is_sound = fields["machine"] == folder.name and fields["version"] == 1
    except (OSError, ValueError, TypeError, KeyError, RecursionError):
        return None
    return dict(fields) if is_sound else None


def write_description(folder: Path, fields: dict[str, Any]) -> None:
    """In a machine's folder. A user's own file of this name stays."""
    path = folder / MACHINE_FILE
    if os.path.lexists(path) and read_description(folder) is None:
        if not path.is_file() or is_whole_json(path.read_bytes()):
            log.info(f"{path} does not describe this machine to asv. It is left as it is.")
            return
        set_aside(path)
    text = json.dumps({**fields, "machine": folder.name, "version": 1}, indent=1, sort_keys=True)
    write_atomically(path, f"{text}\n".encode())


def describe_this_machine(store: RecordStore, machine: str) -> None:
    """The first description stands, so that measuring under a shared name rewrites nothing."""
    folder = store.root / machine
    with store.lock(machine):
        if read_hardware(folder) is None:
            write_description(folder, this_hardware())


def read_hardware(folder: Path) -> dict[str, Any] | None:
    """None too for a description that was derived from records, and so names no hardware."""
    fields = read_description(folder)
    return fields if fields and "cpu" in fields else None


def this_hardware() -> dict[str, Any]:
    from asv.util import get_cpu_info

    fields = {
        "os": operating_system(),
        "arch": platform.machine(),
        "cpu": _arm_cores() or get_cpu_info(),
        "num_cpu": str(os.cpu_count()),
        "ram": str(psutil.virtual_memory().total),
    }
    about_gpus = "".join(path.read_text() for path in _NVIDIA_GPUS.glob("*/information"))
    if models := sorted(set(re.findall(r"^Model:\s*(.+)", about_gpus, re.MULTILINE))):
        fields["gpu"] = ", ".join(models)
    return fields


def _arm_cores() -> str:
    """Linux gives Arm no model name, or one for all designs. These numbers tell them apart."""
    text = _CPU_INFO.read_text(errors="replace") if _CPU_INFO.exists() else ""
    cores = re.findall(r"^CPU implementer\s*: (\w+).*?^CPU part\s*: (\w+)", text, re.M | re.S)
    return ", ".join(f"Arm implementer {maker} part {part}" for maker, part in sorted(set(cores)))


def kind_of(hardware: Mapping[str, Any]) -> str:
    """Equal for computers whose timings compare. `ram` is left out: it varies even among those."""
    traits = [hardware.get(name) for name in ("os", "arch", "cpu", "num_cpu", "gpu")]
    return hashlib.sha256(ascii(traits).encode()).hexdigest()[:6]
