"""What `explain` prints of one moment: a point of a program, or a job that is running."""

from itertools import starmap

from torchleak.explain.model import Inventory, RunningInventory
from torchleak.report.explanation import one_site_lines, place, rest_lines
from torchleak.report.holders import amount, device_lines, growth_lines, holder_lines
from torchleak.report.lines import Lines, line
from torchleak.trace.steps import Identity

_HOLDERS_SHOWN, _SITES_SHOWN = 10, 6


def inventory_lines(found: Inventory) -> Lines:
    yield line(f"{found.scenario} on {found.device}, torch {found.torch}")
    yield line(f"Alive {_when(found)}{_in_process(found)}", "bold")
    if found.raised:
        yield line(f"  It ended by raising {found.raised}", "yellow")
    yield from starmap(
        line, device_lines(found.device_allocated_bytes, found.device_reserved_bytes)
    )
    if isinstance(found, RunningInventory):
        yield from starmap(line, growth_lines(found.holders, found.seconds_since_last_look))
    yield from starmap(line, holder_lines(found.holders[:_HOLDERS_SHOWN]))
    yield from rest_lines(len(found.holders) - _HOLDERS_SHOWN, "--json")
    if found.sites:
        yield line()
        yield line("Sites that allocated it", "bold")
    for site in found.sites[:_SITES_SHOWN]:
        yield from one_site_lines(site, amount(site.bytes, site.counter))
    yield from rest_lines(len(found.sites) - _SITES_SHOWN, "--json")
    if found.missing or found.notes:
        yield line()
    yield from (line(text, "yellow") for text in found.missing)
    yield from (line(text, "dim") for text in found.notes)


def _when(found: Inventory) -> str:
    if isinstance(found, RunningInventory):
        return f"now, in process {found.process['pid']}"
    return f"before {place(found.file, found.line or 0)}" if found.file else "at the end"


def _in_process(found: Inventory) -> str:
    rank, name = found.process["rank"], found.process["name"]
    if rank is not None:
        return f", in rank {rank}"
    return "" if name == Identity.name else f", in {name}"
