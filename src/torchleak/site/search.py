"""What the search page knows of each scenario. static/search.js does the matching."""

import ast
from collections.abc import Iterator
from typing import NamedTuple

from torchleak.history.machine import Machine
from torchleak.history.observation import Observation
from torchleak.history.series import ReleaseSeries
from torchleak.report.wording import RAISED, extent
from torchleak.targets.scenario import is_main_block
from torchleak.targets.target import Target


class Finding(NamedTuple):
    series: ReleaseSeries
    found: Observation
    where: str
    releases: list[str]
    """Those for which a search shows it."""


def findings(machine: Machine, target: Target) -> list[Finding]:
    """Of cases that have a fault in the same releases, the first stands for all."""
    distinct: dict[tuple[str, str], Finding] = {}
    for series in machine.cases_at_home(target):
        own = [(span.typical, extent(series, span), span.members) for span in series.own_spans]
        builds = (series.on(build) for build in machine.builds)
        own += [(o, f"build {o.release}", [o]) for o in builds if series.is_reported_fault(o)]
        for typical, where, members in own:
            releases = [found.release for found in members if series.is_reported_fault(found)]
            distinct.setdefault((series.device, where), Finding(series, typical, where, releases))
    return list(distinct.values())


def claimed(machine: Machine, target: Target) -> dict[str, list[str]]:
    """By standing, the releases that its report names, or of which only that report speaks."""
    standings: dict[str, list[str]] = {}
    for release in (*machine.releases, *machine.builds):
        for known in machine.claims([target], release):
            if known.standing == "claimed" or (known.standing == "undated" and not known.measured):
                standings.setdefault(known.standing, []).append(release)
    return standings


def symptoms(target: Target) -> list[str]:
    declared = target.upstream.get("symptoms") or ()
    return [str(s) for s in (declared if isinstance(declared, list | tuple) else [declared])]


def fields(target: Target) -> Iterator[tuple[str, int, str]]:
    """Each text with its label, and the weight of a word that is found in it."""
    yield from (("Symptom or API", 4, symptom) for symptom in symptoms(target))
    yield from (("Calls", 3, name) for name in names_used(target.source))
    if claim := target.upstream.get("claim"):
        yield "Claimed upstream", 2, str(claim)
    for name, variant in target.variants.items():
        warning = f" Warning: {variant.warning}" if variant.warning else ""
        yield variant.role.capitalize(), 1, f"{name}: {variant.about}{warning}"
    for paragraph in target.doc.split("\n\n")[1:]:
        yield "Mechanism", 1, paragraph
    figures = {variant.figure for variant in target.variants.values()}
    for figure in sorted(figures & RAISED.keys()):
        yield "Kind", 5, f"a regression of {figure}: {RAISED[figure]} after an upgrade"
    homes = [device for device, role in target.devices.items() if role == "home"]
    for device in dict.fromkeys(filter(None, [*homes, target.upstream.get("device")])):
        yield "Device", 2, str(device)


def names_used(source: str) -> list[str]:
    """Of torch's, in full; and the methods and keywords of calls, whose owner is not known."""
    body = [node for node in ast.parse(source).body if not is_main_block(node)]
    nodes = [node for statement in body for node in ast.walk(statement)]
    imported = {"torch": "torch"}
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            within = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            imported |= {alias.asname or alias.name: within + alias.name for alias in node.names}

    names: set[str] = set()
    for call in (node for node in nodes if isinstance(node, ast.Call)):
        names.update(f"{keyword.arg}=" for keyword in call.keywords if keyword.arg)
    called = {node.func for node in nodes if isinstance(node, ast.Call)}
    owners = {node.value for node in nodes if isinstance(node, ast.Attribute)}
    for node in nodes:
        if isinstance(node, ast.Attribute | ast.Name) and node not in owners:
            first, dot, rest = ast.unparse(node).partition(".")
            if imported.get(first, "").partition(".")[0] == "torch":
                names.add(imported[first] + dot + rest)
            elif isinstance(node, ast.Attribute) and node in called:
                names.add(f".{node.attr}()")
    # `torch.ones(1).to` is a method of something unknown too.
    return sorted({f".{n.rpartition('.')[2]}()" if ")." in n else n for n in names})
