"""One verdict, for the terminal and as JSON."""

from collections.abc import Mapping
from typing import Any

import msgspec

from torchleak.records.model import Record
from torchleak.report.lines import Lines, line
from torchleak.support.units import format_bytes, format_duration
from torchleak.trace.counters import BYTE_COUNTERS, COUNTERS

VERDICT_STYLES = {
    "leak": "bold red",
    "cycle": "bold yellow",
    "fragmentation": "bold magenta",
    "bounded": "green",
    "clean": "bold green",
    "inconclusive": "yellow",
    "unsupported": "dim",
    "error": "red",
}
_STORAGE_FIELDS = ("format", "settings", "details", "conditions", "modules")


def as_json(record: Record) -> dict[str, Any]:
    fields = msgspec.structs.asdict(record)
    shown = {name: value for name, value in fields.items() if name not in _STORAGE_FIELDS}
    # A scenario has one process and one kind of step, so its record does not spell them out.
    own = {"role": "main", "rank": None, "verdict": record.verdict}
    scenario = {
        "step_source": "scenario" if record.steps else None,
        "processes": [{**own, "bytes_per_step": record.bytes_per_step}] if record.steps else [],
    }
    details = {name: value for name, value in record.details.items() if name != "device_notes"}
    return {**scenario, "packages": {}, "faults": [], "allowances": [], **details, **shown}


def run_name(scenario: str, variant: str | None, device: str, torch: str | None = None) -> str:
    name = f"{scenario} [{variant}]" if variant else scenario
    return f"{name} on {device}" + (f", torch {torch}" if torch else "")


def heading(record: Record) -> str:
    return run_name(record.scenario, record.variant, record.device, record.torch)


def step_unit(record: Record) -> str:
    return "second" if record.details.get("step_source") == "time" else "step"


def figure(record: Record) -> str:
    """The one number that goes with the verdict; empty if there is none."""
    if record.verdict == "fragmentation" and not record.bytes_per_step:
        return f"{format_bytes(record.stranded_bytes or 0)} stranded"
    if record.bytes_per_step:
        return f"{format_bytes(record.bytes_per_step)}/{step_unit(record)}"
    if record.verdict == "leak" and record.counter:
        return f"{record.growth.get(record.counter, 0):.3g} {record.counter}/{step_unit(record)}"
    return f"at {format_bytes(record.plateau_bytes)}" if record.plateau_bytes else ""


def process_name(process: Mapping[str, Any]) -> str:
    role = f"rank {process['rank']}" if process["role"] == "rank" else f"{process['role']} process"
    return f"{role} (pid {process['pid']})"


def _memory(record: Record) -> str:
    return "device" if (record.counter or "").startswith("device") else "host"


def _where(record: Record) -> str:
    """Which memory a figure is, and whose."""
    if not record.counter or not figure(record):
        return ""
    is_count = record.counter in COUNTERS and record.counter not in BYTE_COUNTERS
    processes = [p for p in record.details.get("processes", ()) if _has_role(p)]
    own = (record.verdict, record.bytes_per_step)
    names = [process_name(p) for p in processes if (p["verdict"], p["bytes_per_step"]) == own]
    if record.counter == "children":
        names = [f"the child processes of {names[0]}" if names else "child processes"]
    memory = "" if is_count else f" of {_memory(record)} memory"
    return memory + (f", in {names[0]}" if names else "")


def _outlook(record: Record) -> str:
    details, parts = record.details, []
    if "bytes_per_hour" in details:
        parts.append(f"{format_bytes(details['bytes_per_hour'])} an hour at this pace")
    if "count_per_hour" in details:
        parts.append(f"{details['count_per_hour']:,} {record.counter} an hour at this pace")
    if "steps_until_full" in details:
        what = details.get("fills", _memory(record))
        what = what if "bytes_per_hour" in details else "table of descriptors"
        parts.append(f"the {what} is full after about {details['steps_until_full']:,} steps")
    if details.get("seconds_left") is not None:
        left = format_duration(details["seconds_left"])
        parts.append(f"the {details['fills']} is full in about {left}")
    return "; ".join(parts)


def _has_role(process: Mapping[str, Any]) -> bool:
    return bool(process["role"] != "main")


def record_lines(record: Record) -> Lines:
    unit = step_unit(record)
    yield line(heading(record) + (f", Python {record.python}" if record.python else ""))
    headline = f"{record.verdict} {figure(record)}".strip() + _where(record)
    yield line(headline, VERDICT_STYLES[record.verdict])
    yield line(f"  {record.reason}")
    if outlook := _outlook(record):
        yield line(f"  {outlook}")
    peaks = {"host": record.peak_host_bytes, "device": record.peak_device_bytes}
    if where := [
        f"{format_bytes(n)} on the {place}" for place, n in peaks.items() if n is not None
    ]:
        yield line(f"  peak {' and '.join(where)}, in set-up and the first steps, above the import")
    if record.detection_limit_bytes is not None:
        counter = f"counter {record.counter}; " if record.counter else ""
        limit = format_bytes(record.detection_limit_bytes)
        yield line(f"  {counter}{record.steps:,} {unit}s; detection limit {limit} a {unit}", "dim")
    processes = record.details.get("processes", ())
    for process in processes if len(processes) > 1 or any(map(_has_role, processes)) else ():
        rate = f" {format_bytes(n)}/{unit}" if (n := process["bytes_per_step"]) else ""
        said = f"{process['verdict']}{rate}, in {process['steps']:,} {unit}s"
        if process.get("device", record.device) != record.device:
            said += f", on {process['device']}"
        yield line(f"  {process_name(process)}: {said}", VERDICT_STYLES[process["verdict"]])
    for note in record.notes:
        yield line(f"  {note}", "dim")
