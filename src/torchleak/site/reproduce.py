"""The commands that show a scenario's fault: where it was measured, or else where it is claimed."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass

from torchleak.history.claims import Claim
from torchleak.history.fault import is_fault
from torchleak.history.machine import Machine
from torchleak.history.series import ReleaseSeries
from torchleak.nullcuda import DEFAULT_CAPACITY
from torchleak.report import cases
from torchleak.support.units import format_bytes
from torchleak.targets.target import Target, torch_device


@dataclass(frozen=True)
class Recipe:
    device: str
    is_measured: bool
    about: str
    commands: Sequence[str]


def recipes(machine: Machine, target: Target) -> list[Recipe]:
    """Never on a device where it is only a control."""
    faulty: dict[tuple[str, bool], ReleaseSeries] = {}
    for series in machine.cases_at_home(target):
        if series.regressions or series.worst:
            faulty.setdefault((series.device, bool(series.regressions)), series)
    found = [_raised(s) if is_cost else _leaking(s) for (_, is_cost), s in faulty.items()]
    homes = [device for device, role in target.devices.items() if role == "home"] or ["cpu"]
    for device in homes:
        if not any(series.device == device for series in faulty.values()):
            # The stand-in says more about a GPU than the CPU does.
            alike = sorted(faulty.values(), key=lambda s: torch_device(s.device) != device)
            found.append(_unshown(machine, target, device, next(iter(alike), None)))
    return found


def _leaking(series: ReleaseSeries) -> Recipe:
    target, lead = series.target, series.newest_at_worst
    assert lead and lead.torch
    options = _options(target, series.device, series.variant)
    if lead.size != target.default_size(series.device):
        options += ["--size", lead.size]
    about = f"Measured on {lead.torch}: {cases.outcome_on(series, lead.torch).headline}."
    capacity = target.upstream.get("capacity") if series.device == "nullcuda" else None
    if capacity:
        about += (
            f" --capacity makes the stand-in as small as the report's card, {capacity}, so that "
            f"it runs out of memory. The history was taken with {format_bytes(DEFAULT_CAPACITY)}."
        )
    sized = ["--capacity", str(capacity).replace(" ", "")] if capacity else []
    commands = [
        _command("check", target, "--torch", lead.torch, *options, *sized),
        _command("explain", target, "--torch", lead.torch, *options),
    ]
    for good in sorted(series.nearest_without(lead), key=is_fault)[:1]:
        ends = ["--good", good.torch or "", "--bad", lead.torch]
        commands.append(_command("bisect", target, *ends, *options))
    return Recipe(series.device, True, about, commands)


def _raised(series: ReleaseSeries) -> Recipe:
    bad = _first_raised(series)
    outcome = cases.outcome_on(series, bad)
    about = f"Measured on {bad}: {outcome.headline} ({outcome.detail})."
    return Recipe(series.device, True, about, [_bisect_cost(series, series.device)])


def _unshown(machine: Machine, target: Target, device: str, alike: ReleaseSeries | None) -> Recipe:
    """`alike` shows the fault on another device."""
    cases_here = [series for series in machine.variants(target, device) if series.role == "case"]
    was_tried = any(s.is_known_on(release) for s in cases_here for release in machine.releases)
    about = "No release that was measured here shows it." if was_tried else "Not measured here."
    claim = Claim(target)
    if claim.device == device and (releases := cases.claimed_releases(target)):
        about += f" Claimed upstream: {releases}."
    if alike and alike.regressions:
        about += f" These releases differ on {alike.device}."
        return Recipe(device, False, about, [_bisect_cost(alike, device)])

    variant = alike.variant if alike else target.default_variant
    options, release = _options(target, device, variant), claim.affected_release
    if alike and alike.newest_at_worst:
        release = alike.newest_at_worst.torch
        about += f" {release} has it on {alike.device}."
    elif variant and (figure := target.variants[variant].figure) != "leak":
        ends = ["--bad", release] if release else []
        command = _command("bisect", target, "--metric", figure, *ends, *options)
        return Recipe(device, False, about, [command])
    if device == "cuda" and (capacity := target.upstream.get("capacity")):
        about += f" It runs out of memory on a card of {capacity}, and may fit on a larger one."
    command = _command("check", target, "--torch", release or "latest", *options)
    return Recipe(device, False, about, [command])


def _first_raised(series: ReleaseSeries) -> str:
    return max(series.regressions, key=lambda spell: spell.typical.ratio).costs[0].release


def _bisect_cost(series: ReleaseSeries, device: str) -> str:
    bad = series.costs[_first_raised(series)]
    assert bad.baseline
    ends = ["--good", bad.baseline.release, "--bad", bad.release]
    options = _options(series.target, device, series.variant)
    return _command("bisect", series.target, "--metric", series.figure, *ends, *options)


def _options(target: Target, device: str, variant: str | None) -> list[str]:
    options = ["--variant", variant] if variant and variant != target.default_variant else []
    return options if device == "cpu" else [*options, "--device", device]


def _command(name: str, target: Target, *options: str) -> str:
    return shlex.join(["torchleak", name, target.name, *options])
