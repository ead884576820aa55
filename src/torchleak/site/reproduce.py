"""The commands that show a scenario's fault: where it was measured, or else where it is claimed."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass

from torchleak.history.machine import Claim, Machine
from torchleak.history.observation import Observation
from torchleak.history.series import ReleaseSeries
from torchleak.nullcuda import DEFAULT_CAPACITY
from torchleak.report import wording
from torchleak.support.units import format_bytes
from torchleak.targets.target import Target, torch_device


@dataclass(frozen=True)
class Recipe:
    device: str
    about: str
    commands: Sequence[str]


def recipes(machine: Machine, target: Target) -> list[Recipe]:
    """Never on a device where it is only a control."""
    if target.is_model:
        return _of_model(machine, target)
    faulty: dict[tuple[str, bool], ReleaseSeries] = {}
    for series in machine.cases_at_home(target):
        if series.own_spans:
            faulty.setdefault((series.device, bool(_first_raised(series))), series)
    found = list(map(_measured, faulty.values()))
    homes = [device for device, role in target.devices.items() if role == "home"] or ["cpu"]
    for device in homes:
        if not any(series.device == device for series in faulty.values()):
            # The stand-in says more about a GPU than the CPU does.
            alike = sorted(faulty.values(), key=lambda s: torch_device(s.device) != device)
            found.append(_unshown(machine, target, device, next(iter(alike), None)))
    return found


def _of_model(machine: Machine, target: Target) -> list[Recipe]:
    found = []
    for device in dict.fromkeys(t.device for t in machine.timings_of(target)) or target.devices:
        timed = list(dict.fromkeys(t.torch or "" for t in machine.timings_of(target, device)))
        words = ["--scenario", target.name, "--device", device, "--timings-only"]
        command = shlex.join(
            ["torchleak", "run", "--torch", ",".join(timed[-2:]) or "latest", *words]
        )
        found.append(Recipe(device, "Takes its figures on your machine.", [command]))
    return found


def _measured(series: ReleaseSeries) -> Recipe:
    target, lead = series.target, _first_raised(series) or series.newest_at_worst
    assert lead
    about = f"Measured on {lead.release}: {wording.headline(lead)}"
    if not lead.record:
        commands = [_bisect(series, lead, _options(target, series.device, series.variant))]
        return Recipe(series.device, f"{about} ({wording.detail(lead)}).", commands)
    about += "."
    options = _options(target, series.device, series.variant)
    if lead.record.size != target.default_size(series.device):
        options += ["--size", lead.record.size]
    capacity = target.upstream.get("capacity") if series.device == "nullcuda" else None
    if capacity:
        about += (
            f" --capacity makes the stand-in as small as the report's card, {capacity}, so that "
            f"it runs out of memory. The history was taken with {format_bytes(DEFAULT_CAPACITY)}."
        )
    sized = ["--capacity", str(capacity).replace(" ", "")] if capacity else []
    commands = [
        _command("check", target, "--torch", lead.release, *options, *sized),
        _command("explain", target, "--torch", lead.release, *options),
    ]
    if series.nearest_without(lead):
        commands.append(_bisect(series, lead, options))
    return Recipe(series.device, about, commands)


def _unshown(machine: Machine, target: Target, device: str, alike: ReleaseSeries | None) -> Recipe:
    """`alike` shows the fault on another device."""
    here = machine.cases(target, device)
    was_tried = any(s.on(release).is_conclusive for s in here for release in machine.releases)
    about = "No release that was measured here shows it." if was_tried else "Not measured here."
    claim = Claim(target)
    if claim.device == device and (releases := wording.claimed_releases(target)):
        about += f" Claimed upstream: {releases}."
    variant = alike.variant if alike else target.default_variant
    options, release = _options(target, device, variant), claim.affected_release
    if alike and (raised := _first_raised(alike)):
        about += f" These releases differ on {alike.device}."
        return Recipe(device, about, [_bisect(alike, raised, options)])
    if alike and alike.newest_at_worst:
        release = alike.newest_at_worst.release
        about += f" {release} has it on {alike.device}."
    elif variant and (figure := target.variants[variant].figure) != "leak":
        ends = ["--bad", release] if release else []
        command = _command("bisect", target, "--metric", figure, *ends, *options)
        return Recipe(device, about, [command])
    if device == "cuda" and (capacity := target.upstream.get("capacity")):
        about += f" It runs out of memory on a card of {capacity}, and may fit on a larger one."
    command = _command("check", target, "--torch", release or "latest", *options)
    return Recipe(device, about, [command])


def _first_raised(series: ReleaseSeries) -> Observation | None:
    """Where the steepest rise of its time or peak begins."""
    rises = (span for span in series.spans if span.typical.estimate)
    steepest = max(rises, key=lambda span: span.typical.size, default=None)
    return steepest.members[0] if steepest else None


def _bisect(series: ReleaseSeries, bad: Observation, options: list[str]) -> str:
    good = bad.baseline or min(series.nearest_without(bad), key=lambda other: bool(other.fault))
    metric = ["--metric", bad.metric] if bad.estimate else []
    ends = ["--good", good.release, "--bad", bad.release]
    return _command("bisect", series.target, *metric, *ends, *options)


def _options(target: Target, device: str, variant: str | None) -> list[str]:
    options = ["--variant", variant] if variant and variant != target.default_variant else []
    return options if device == "cpu" else [*options, "--device", device]


def _command(name: str, target: Target, *options: str) -> str:
    return shlex.join(["torchleak", name, target.name, *options])
