"""What to do about a conclusion: the cure for each mistake that was seen, else the general one."""

import re
from collections.abc import Iterator, Sequence

from torchleak.explain.conclusion import SIZEABLE_SHARE
from torchleak.explain.model import Conclusion, KnownLeak, LeakHolder, Remedy
from torchleak.protocol.findings import Cycle, Survey
from torchleak.records.model import Record
from torchleak.support.allocator_settings import with_expandable_segments

_ADVICE = {
    "no_grad": "The model runs with autograd on, but no gradient is taken, so each kept result "
    "keeps its activations: run it under torch.no_grad() or torch.inference_mode().",
    "kept_graph": "A tensor is kept with its autograd graph: keep loss.item() or "
    "tensor.detach() instead.",
    "create_graph": "backward(create_graph=True) ties a leaf to its gradient's graph: use "
    "torch.autograd.grad, or set .grad = None after each step.",
    "hooks": "A hook is registered on every step and never removed: register it once, or call "
    ".remove() on its handle.",
    "autocast": "An autocast region stays open across steps and caches every cast: enter it inside "
    "the step, or pass cache_enabled=False.",
    "jit_constants": "TorchScript keeps every compiled graph, and the tensors that trace or freeze "
    "made its constants: compile once and reuse the result, or compile in a subprocess.",
    "native": "No variable can free it. Call what the largest site calls once, outside the loop, "
    "or in a subprocess that ends; `torchleak bisect` finds a release without the leak, if there "
    "is one.",
    "descriptors": "Close each file, socket or pipe in the step that opens it, as `with` does. A "
    "kept tensor in shared memory, such as a DataLoader's batch, has one: keep its .clone().",
    "threads": "Threads are started and never end: make one pool outside the loop, or stop and "
    "join() each.",
    "processes": "Processes are started and never end: make one pool or DataLoader outside the "
    "loop, or close() and join() each.",
    "children": "If the children are a DataLoader's workers, explain it again with num_workers=0, "
    "which names the holder. If the growth then goes, they were copying the dataset: keep it in a "
    "tensor or a numpy array, in place of a list or dict.",
    "heap_holes": "Keep no small tensor from each step: write results into one that is allocated "
    "up front. Otherwise set MALLOC_MMAP_THRESHOLD_, if the note above found that it helps.",
    "unknown": "Look at one moment in place of the growth: `torchleak explain --at LINE`, with a "
    "line after the loop, lists who holds what.",
}
_HOOK_TABLE = re.compile(r"\._\w*hooks\w*$")
_LAST_INDEX = re.compile(r"\[\d+\]$")
_NATIVE_MISTAKES = {"create_graph", "autocast", "jit_constants"}
_MOST_HOLDERS = 3


def remedy(mistake: str) -> Remedy:
    return Remedy(mistake, _ADVICE[mistake])


def for_leak(
    record: Record, census: Survey, holders: Sequence[LeakHolder], found: Conclusion, rate: float
) -> list[Remedy]:
    native = found.shares.get("native", 0) >= SIZEABLE_SHARE
    large = [h for h in holders if h.share >= SIZEABLE_SHARE] or list(holders[: not native])
    graphs = [holder for holder in large if holder.graph_nodes_per_step]
    kept = [holder for holder in graphs if not holder.chain[0].endswith(".grad")]
    seen = {
        "no_grad": graphs and census.only_infers,
        "kept_graph": kept,
        "create_graph": len(graphs) > len(kept) or "gradients_with_graph" in census.symptoms,
        # Of any size: a hook is small, but what it does on every later call need not be.
        "hooks": any(_HOOK_TABLE.search(row.chain[0]) for row in census.holders),
        "autocast": census.autocast_cache >= SIZEABLE_SHARE * rate,
        "jit_constants": native and "jit_functions" in census.symptoms,
    }
    remedies = [_for_graph(kept[0]) if m == "kept_graph" else remedy(m) for m in seen if seen[m]]
    others = [h for h in large if h not in graphs and not _HOOK_TABLE.search(h.chain[0])]
    remedies += (_for_holder(holder, record) for holder in others[:_MOST_HOLDERS])
    if record.counter in _ADVICE:
        remedies.append(remedy(record.counter))
    elif native and not any(each.mistake in _NATIVE_MISTAKES for each in remedies):
        remedies.append(remedy("native"))
    return remedies


def for_cycle(cycles: Sequence[Cycle]) -> Remedy:
    loop = f"one link of {cycles[0].loop}" if cycles else "one link of the cycle"
    return Remedy(
        "cycle",
        f"Make {loop} a weakref, or set it to None when you are done with the object. If the cycle "
        "is a library's, call gc.collect() every few steps.",
    )


def for_pins(record: Record) -> Remedy:
    setting = with_expandable_segments(str(record.details.get("allocator_settings", "")))
    return Remedy(
        "pinned_segments",
        "Allocate what the largest site keeps before the large temporary is freed, or move it to "
        "the CPU." + (f" Or start the program with {setting}." if setting else ""),
    )


def with_known(remedies: list[Remedy], known: Sequence[KnownLeak]) -> list[Remedy]:
    """The catalogue's advice takes the place of the general one."""
    general = ("native", "library_state", "cycle") if known else ()
    return [*map(_for_known, known), *(each for each in remedies if each.mistake not in general)]


def _for_known(leak: KnownLeak) -> Remedy:
    fix = (
        f"Upgrading to torch {leak.fixed} fixes it"
        if leak.fixed
        else "No release that was measured fixes it"
    )
    fix += f", but the same work has {leak.later_fault}" if leak.later_fault else ""
    return Remedy(
        "known",
        f"It allocates as the catalogue's {leak.scenario} does. {leak.title} {fix}. "
        f"{leak.workaround}",
    )


def without_a_holder(record: Record) -> Remedy:
    return remedy(record.counter if record.counter in _ADVICE else "unknown")


def _for_graph(holder: LeakHolder) -> Remedy:
    """One tensor whose graph grows is carried from step to step. A container's are merely kept."""
    name, *types = holder.chain
    if len(types) > 1:
        return remedy("kept_graph")
    whole = _LAST_INDEX.sub("", name)
    how = f"{name} = {name}.detach()" if whole == name else f"[t.detach() for t in {whole}]"
    return Remedy(
        "kept_graph",
        f"{whole} carries the autograd graph of every earlier step into the next: detach it "
        f"between steps, as with {how}. If it is a running total, add loss.item() to it instead.",
    )


def _for_holder(holder: LeakHolder, record: Record) -> Remedy:
    name = holder.chain[0]
    if holder.kind == "library":
        call = f"the call on line {holder.line}" if holder.line else "the call at the largest site"
        return Remedy(
            "library_state",
            f"A library adds to {name} on every step: make {call} once, outside the loop, or "
            "undo it with the library's own close, remove or clear. `torchleak bisect` finds a "
            "version that does not keep it, if there is one.",
        )
    ways = "; ".join(_ways_to_keep_less(holder, record))
    return Remedy("growing_container", f"{name} grows with every step: {ways}.")


def _ways_to_keep_less(holder: LeakHolder, record: Record) -> Iterator[str]:
    container = holder.chain[1] if len(holder.chain) > 1 else ""
    if "lru_cache" in container:
        yield "give its lru_cache a maxsize, and keep tensors and `self` out of its arguments"
        return
    if "dict" in container.lower():
        yield "delete the entries that you are done with, or bound it as an LRU cache"
    elif container in ("list", "deque"):
        yield "clear it once it is used, or keep only the latest in a deque(maxlen=...)"
    else:
        yield "empty it once it is used, or limit its size"
    yield "if all of it is needed, keep a summary such as a running mean, or write it to disk"
    if (record.counter or "").startswith("device"):
        yield "keeping .cpu() of each tensor at least frees the GPU"
