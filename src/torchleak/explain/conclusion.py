"""Weighs the evidence and says who holds the memory."""

from collections.abc import Mapping, Sequence

from torchleak.explain.model import Conclusion, Kind, LeakHolder, LeakSite
from torchleak.protocol.findings import Cycle, Survey, Tensors
from torchleak.records.model import Record
from torchleak.support.units import format_bytes
from torchleak.targets.target import Target
from torchleak.trace.counters import BYTE_COUNTERS

# Below this, a part of the leak may be no more than the error of the two runs.
SIZEABLE_SHARE = 0.2
_LISTED_SHARE = 0.02
_HELD = {
    "user": "by your code",
    "library": "by a module-level object in a library",
    "native": "natively, with no Python owner",
}


def measured_rate(record: Record) -> float:
    """Growth per step in the verdict's counter, which may be a count."""
    return record.bytes_per_step or record.growth.get(record.counter or "", 0.0)


def read_holders(census: Survey, record: Record, target: Target) -> list[LeakHolder]:
    """Each holds what Python can see behind it, or what letting go freed if that is more."""
    holders = []
    for row in census.holders:
        freed, kept_at = row.freed, row.kept_at
        held = max(row.visible, freed)
        holder = LeakHolder(
            kind=row.kind,
            scope=row.scope,
            chain=row.chain,
            file=kept_at.file if kept_at else None,
            line=kept_at.line if kept_at else None,
            source=target.source_line(kept_at) if kept_at else None,
            same_graph=row.same_graph,
            alike=row.alike,
            bytes_per_step=round(held) if record.counter in BYTE_COUNTERS else 0,
            share=round(min(1.0, held / measured_rate(record)), 4),
            released=freed > 0.8 * held,
            graph_nodes_per_step=round(row.graph_nodes, 2),
        )
        holders.append(holder)
    return sorted((h for h in holders if h.share >= _LISTED_SHARE), key=lambda h: -h.share)


def conclude_leak(
    record: Record, census: Survey, holders: Sequence[LeakHolder], tensors: Sequence[Tensors]
) -> Conclusion:
    shares = _shares(holders)
    sizeable: list[Kind] = [kind for kind in shares if shares[kind] >= SIZEABLE_SHARE]
    evidence = [_about_holder(holder) for holder in holders[:5]]
    if "native" in sizeable:
        evidence += _about_native(census, tensors, shares["native"])
    evidence += _about_handles(record, census)
    kind = sizeable[0] if len(sizeable) == 1 else "mixed"
    if kind == "mixed":
        parts = " and ".join(f"{shares[kind]:.0%} {_HELD[kind]}" for kind in sizeable)
        summary = f"The evidence is mixed: it is held {parts}."
    elif kind == "native":
        summary = f"Held {_HELD[kind]}."
    else:
        largest = next(holder for holder in holders if holder.kind == kind)
        summary = f"Held {_HELD[kind]}: {format_chain(largest.chain)}"
    return Conclusion(kind, summary, evidence, {k: round(v, 3) for k, v in shares.items() if v})


def conclude_cycle(record: Record, cycles: Sequence[Cycle]) -> Conclusion:
    freed = f"Only the cycle collector frees it: {format_bytes(measured_rate(record))} a step."
    evidence = [freed] + [
        f"{cycle.loop} leads back to itself ({format_chain([*cycle.members, cycle.members[0]])}): "
        f"{cycle.count_per_step:.3g} a step, with at least {format_bytes(cycle.bytes_per_step)} "
        f"a step behind them, most of it in {format_chain(cycle.holds)}."
        for cycle in cycles
    ]
    where = f": {cycles[0].loop}" if cycles else "."
    return Conclusion("cycle", f"Held by a reference cycle{where}", evidence, {"cycle": 1.0})


def conclude_fragmentation(sites: Sequence[LeakSite]) -> Conclusion:
    evidence = [
        f"What line {site.line} allocates keeps {format_bytes(site.stranded_bytes or 0)} of free "
        "space from going back to the driver."
        for site in sites[:3]
    ]
    summary = "Nothing leaks: live tensors pin segments of the allocator that are mostly free."
    return Conclusion("fragmentation", summary, evidence)


def conclude_holes(kept: Conclusion | None) -> Conclusion:
    """`kept` is about the live memory that grows, if any does."""
    summary = "Resident memory grows through holes in malloc's heap"
    if kept is None:
        return Conclusion("fragmentation", f"{summary}, though nothing is kept from step to step.")
    summary += ", which open between the small blocks that each step keeps."
    return Conclusion("fragmentation", summary, [kept.summary, *kept.evidence], kept.shares)


def conclude_build_up(size: int, held: Conclusion) -> Conclusion:
    summary = f"Nothing leaks, but {format_bytes(size)} builds up in a pass before it is let go."
    return Conclusion(held.kind, f"{summary} {held.summary}", held.evidence, held.shares)


def conclude_without_fault(record: Record) -> Conclusion:
    if record.has_value:
        return Conclusion("none", "No culprit: nothing accumulates from step to step.")
    return Conclusion("unknown", "Nothing to explain without a verdict.")


def format_chain(chain: Sequence[str]) -> str:
    return " -> ".join(chain)


def _shares(holders: Sequence[LeakHolder]) -> dict[Kind, float]:
    """Largest first. Whatever Python's objects do not account for is held natively."""
    shares: dict[Kind, float] = {"user": 0.0, "library": 0.0}
    for holder in holders:
        shares[holder.kind] += holder.share
    shares["native"] = max(0.0, 1 - sum(shares.values()))
    total = sum(shares.values())
    return {kind: shares[kind] / total for kind in sorted(shares, key=lambda k: -shares[k])}


def _about_holder(holder: LeakHolder) -> str:
    others = f", and {holder.alike} like it" if holder.alike else ""
    amount = f"{format_bytes(holder.bytes_per_step)} a step, " if holder.bytes_per_step else ""
    text = (
        f"{format_chain(holder.chain)} ({holder.scope}{others}): "
        f"{amount}{holder.share:.0%} of the leak"
    )
    if holder.graph_nodes_per_step:
        text += f"; the autograd graph behind it gains {holder.graph_nodes_per_step:g} nodes a step"
    if holder.same_graph:
        text += f"; it is also behind {', '.join(holder.same_graph[:5])}"
    return text + (". Letting go of it gave the memory back." if holder.released else ".")


def _about_native(census: Survey, tensors: Sequence[Tensors], share: float) -> list[str]:
    evidence = [
        f"No object that Python can reach, from any global or running function, accounts for "
        f"{share:.0%} of the leak, and the collector does not free it."
    ]
    if count := sum(kind.count_per_step for kind in tensors if kind.chain is None):
        evidence.append(f"Tensors that nothing in Python leads to stay alive: {count:.3g} a step.")
    others = {name: rate for name, rate in census.ownerless.items() if name != "Tensor"}
    if others:
        evidence.append(f"Python objects that only native code keeps, a step: {_list(others)}.")
    if cached := census.autocast_cache:
        evidence.append(
            f"An autocast region is open between steps; clearing its cache of casts freed "
            f"{format_bytes(cached)} a step."
        )
    if functions := census.symptoms.get("jit_functions"):
        evidence.append(
            f"Functions pile up in TorchScript's global compilation unit: {functions:.3g} a step."
        )
    return evidence


def _about_handles(record: Record, census: Survey) -> list[str]:
    handles = {
        "descriptors": ("Descriptors left open", census.descriptors),
        "threads": ("Threads that never end", census.threads),
    }
    return [
        f"{what}, a step: {_list(rates)}."
        for counter, (what, rates) in handles.items()
        if counter in record.growth and rates
    ]


def _list(rates: Mapping[str, float]) -> str:
    return ", ".join(f"{rate:.3g} {name}" for name, rate in rates.items())
