"""What `list` prints: the catalogue, or the faults known in one release."""

from collections.abc import Sequence
from typing import Any

from torchleak.history.machine import KnownClaim, KnownFault, Machine
from torchleak.history.observation import Observation
from torchleak.history.series import ReleaseSeries
from torchleak.report import wording
from torchleak.report.costs import estimate_json
from torchleak.report.finding import VERDICT_STYLES
from torchleak.report.lines import Lines, line
from torchleak.report.models import model_lines, model_rows
from torchleak.targets.target import DEVICES, Target, Variant

_CLAIMED = {
    "claimed": "for this release",
    "undated": "and not ruled out for this release",
    "other_releases": "for other releases",
}
_NO_CLAIM = {"url": None, "claim": "", "device": None, "introduced": None, "fixed": None}


def catalogue_json(targets: Sequence[Target]) -> dict[str, Any]:
    scenarios = [
        {
            "name": target.name,
            "title": target.title,
            "default_variant": target.default_variant,
            "variants": {name: vars(variant) for name, variant in target.variants.items()},
            "devices": _device_roles(target),
            "upstream": {**_NO_CLAIM, **target.upstream},
        }
        for target in targets
    ]
    return {"scenarios": scenarios}


def catalogue_lines(targets: Sequence[Target]) -> Lines:
    for target in targets:
        yield line(target.name, "bold")
        if target.title:
            yield line(f"  {target.title}")
        devices = (
            device if role == "home" else f"{device} (control)"
            for device, role in _device_roles(target).items()
        )
        yield line(f"  devices:  {', '.join(devices)}", "dim")
        if variants := [_variant_label(*pair) for pair in target.variants.items()]:
            yield line(f"  variants: {', '.join(variants)}", "dim")
        for name, variant in target.variants.items():
            if variant.warning:
                yield line(f"  warning:  {name}: {variant.warning}", "yellow")
    yield line()
    models = sum(target.is_model for target in targets)
    everyday = f", and {wording.count(models, 'everyday model')}" if models else ""
    yield line(f"{wording.count(len(targets) - models, 'scenario')}{everyday}.")
    yield line("The first variant is the default.")
    yield line(f"nullcuda is {wording.DEVICE_NOTES['nullcuda']}.")
    yield line("`torchleak list --torch VERSION` shows what is known to leak in a release.")


def release_json(
    release: str, machines: Sequence[Machine], targets: Sequence[Target]
) -> dict[str, Any]:
    return {
        "torch": release,
        "machines": [
            {
                **machine_json(machine),
                "faults": [_fault_json(known) for known in faults if known.found.record],
                "regressions": [_fault_json(known) for known in faults if known.found.estimate],
                "claims": [_claim_json(known) for known in machine.claims(targets, release)],
                "without_verdict": [
                    {**series_json(series), "why": why}
                    for why, group in machine.without_verdict(release).items()
                    for series in group
                ],
            }
            for machine in machines
            for faults in [machine.faults(release)]
        ],
    }


def machine_json(machine: Machine) -> dict[str, Any]:
    return {"machine": machine.name, "yours": machine.is_yours}


def series_json(series: ReleaseSeries) -> dict[str, Any]:
    return {
        "scenario": series.target.name,
        "variant": series.variant,
        "role": series.role,
        "device": series.device,
        "device_role": series.target.role_on(series.device),
        "injected": series.declared.injected,
    }


def observation_json(found: Observation) -> dict[str, Any] | None:
    if found.estimate:
        return {"torch": found.release, **estimate_json(found)}
    fields = ("torch", "python", "verdict", "bytes_per_step", "counter", "stranded_bytes", "reason")
    return {name: getattr(found.record, name) for name in fields} if found.record else None


def release_lines(release: str, machine: Machine, targets: Sequence[Target]) -> Lines:
    yield line(f"torch {release}, measured on {wording.machine_label(machine)}", "bold")
    faults = machine.faults(release)
    for device in machine.devices:
        cases = (s for s in machine.cases(device=device) if not s.declared.injected)
        shown = ((series, series.on(release)) for series in cases)
        judged = [s.is_reported_fault(found) for s, found in shown if found.is_conclusive]
        here = [fault for fault in faults if fault.series.device == device]
        if not judged and not here:
            continue
        note = f" ({wording.DEVICE_NOTES[device]})" if device in wording.DEVICE_NOTES else ""
        yield line()
        yield line(f"On {device}{note}", "bold underline")
        yield line(f"Faults in {sum(judged)} of {wording.count(len(judged), 'case')}.")
        for fault in (fault for fault in here if fault.is_reported):
            yield from _fault_lines(fault)
        if others := [fault for fault in here if not fault.is_reported]:
            yield line("Not counted, since they are not the reported faults:")
        for fault in sorted(others, key=lambda fault: fault.series.role != "case"):
            yield line(f"  {_heading(fault)}", "dim")
    yield from model_lines(model_rows(machine, targets, release))
    if gaps := machine.without_verdict(release):
        yield line()
    for why, group in gaps.items():
        names = wording.names_by_device(group, machine)
        yield line(f"{wording.unknown_because(why)}: {names}.")


def claim_lines(release: str, targets: Sequence[Target], machines: Sequence[Machine]) -> Lines:
    """Reports about a GPU that no machine has measured, there or on any device where they apply."""
    claims = [
        {known.claim.target.name: known for known in machine.claims(targets, release)}
        for machine in machines
    ]
    for name, known in claims[0].items():
        is_untried = all(name in own and not own[name].measured for own in claims)
        if is_untried and known.standing in _CLAIMED:
            claim, releases = known.claim, wording.claimed_releases(known.claim.target)
            where = f"{name} on {claim.device}" + (f" ({releases})" if releases else "")
            said = f"Claimed upstream {_CLAIMED[known.standing]}, not measured: {where}"
            yield line(f"{said} {claim.target.upstream.get('url') or ''}".strip(), "dim")


def _variant_label(name: str, variant: Variant) -> str:
    if variant.role in ("case", "model"):
        return name if variant.figure == "leak" else f"{name} ({wording.RAISED[variant.figure]})"
    only_for = f" for {' and '.join(variant.belongs_to)}" if variant.belongs_to else ""
    return f"{name} ({variant.role}{only_for})"


def _heading(known: KnownFault) -> str:
    found = known.found
    detail = f" ({wording.detail(found)})" if found.estimate else ""
    figure = f"{known.series.name}: {wording.headline(found)}{detail}"
    return "; ".join([figure, *wording.caveats_of(known)])


def _fault_lines(known: KnownFault) -> Lines:
    series, found = known.series, known.found
    yield line(f"  {_heading(known)}", VERDICT_STYLES.get(found.verdict, "bold cyan"))
    is_default = series.variant == series.target.default_variant
    if about := (is_default and series.target.title) or series.declared.about:
        yield line(f"    {about}")
    yield line(f"    nearest release without it: {wording.nearest_without(known)}")
    for other, own in known.workarounds:
        yield line(f"    workaround: {other.variant} ({wording.workaround_outcome(own, found)})")
        if other.declared.warning:
            yield line(f"    warning: {other.declared.warning}", "yellow")


def _fault_json(known: KnownFault) -> dict[str, Any]:
    found, warnings = known.found, {s.variant: s.declared.warning for s, _ in known.workarounds}
    baseline = found.baseline and observation_json(found.baseline)
    return {
        **series_json(known.series),
        **(observation_json(found) or {}),
        **({"figure": found.metric, "ratio": found.size, "baseline": baseline} if baseline else {}),
        "nearest_without": list(map(observation_json, known.nearest_without)),
        "workarounds": {series.variant: observation_json(own) for series, own in known.workarounds},
        "warnings": {variant: text for variant, text in warnings.items() if text},
        "control_has_it": known.control_has_it,
        "reported": known.is_reported,
    }


def _claim_json(known: KnownClaim) -> dict[str, Any]:
    target = known.claim.target
    said = {key: target.upstream.get(key) for key in ("device", "claim", "url")}
    return {"scenario": target.name, **said, "standing": known.standing}


def _device_roles(target: Target) -> dict[str, str]:
    return {device: role for device in DEVICES if (role := target.role_on(device))}
