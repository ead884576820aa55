"""What the search page knows of each scenario. static/search.js does the matching."""

import ast
from collections.abc import Iterator

from torchleak.report.wording import RAISED
from torchleak.targets.scenario import is_main_block
from torchleak.targets.target import Target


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
    yield from (("Device", 1, device) for device in homes)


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
