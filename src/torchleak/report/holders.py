"""The words for who holds memory, for the terminal and for a notebook alike."""

from collections.abc import Iterator, Sequence

from torchleak.measuring.holders import grown
from torchleak.protocol.findings import LiveHolder
from torchleak.support.units import format_bytes, format_duration

StyledTexts = Iterator[tuple[str, str]]

_GROWN_SHOWN, _SHARERS_SHOWN = 5, 4


def device_lines(allocated: int | None, reserved: int | None) -> StyledTexts:
    if allocated is not None:
        sizes = format_bytes(allocated), format_bytes(reserved or 0)
        yield "  Device: {} allocated, {} reserved".format(*sizes), ""


def growth_lines(holders: Sequence[LiveHolder], seconds: float | None) -> StyledTexts:
    if seconds is None:
        yield "  Ask again to see what has grown.", "dim"
        return
    growing, since = grown(holders), f"since the last look, {format_duration(seconds)} ago"
    yield "", ""
    is_sure = all(holder.grown_bytes is not None for holder in holders)
    none = f"No holder {'has grown' if is_sure else 'was seen to grow'} {since}."
    yield f"Grown {since}" if growing else none, "bold"
    for holder in growing[:_GROWN_SHOWN]:
        yield f"  {amount(holder.grown_bytes or 0, holder.counter)}  {holder_text(holder)}", ""


def holder_lines(holders: Sequence[LiveHolder]) -> StyledTexts:
    yield "", ""
    yield "Holders" if holders else "Nothing holds a sizeable amount.", "bold"
    for holder in holders:
        text = holder_text(holder)
        if others := holder.also_held_by[:_SHARERS_SHOWN]:
            text += f"; also held by {', '.join(others)}"
        if holder.released and holder.kind != "cycle":
            text += ". Letting go of it gave the memory back."
        yield f"  {amount(holder.bytes, holder.counter)}  {text}", ""
        if holder.advice:
            yield f"        {holder.advice}", "green"


def holder_text(holder: LiveHolder) -> str:
    text = " -> ".join(holder.chain)
    if holder.kind == "cycle":
        return f"garbage in reference cycles, such as {text}"
    entries = f"{holder.entries:,} entries" if (holder.entries or 0) > 1 else ""
    remarks = (holder.scope, entries, "size from a sample" * holder.is_estimate)
    text += f" ({', '.join(filter(None, remarks))})" if any(remarks) else ""
    return text + ", with the autograd graph behind it" * holder.has_graph


def amount(size: int, counter: str) -> str:
    return f"{format_bytes(size):>10} {side_of(counter):6}"


def side_of(counter: str) -> str:
    return "device" if counter.startswith("device") else "host"
