"""Knows a leak of the catalogue by the frames of torch in which its memory is allocated."""

import re
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import msgspec

from torchleak.explain.conclusion import SIZEABLE_SHARE
from torchleak.explain.model import Explanation, KnownLeak
from torchleak.explain.sites import steady_rates
from torchleak.history.change import Span, find_spans
from torchleak.history.load import load_history
from torchleak.history.series import ReleaseSeries
from torchleak.protocol.findings import AllocationTrace, Frame
from torchleak.releases.table import version_order
from torchleak.support.paths import suite_dir

SIGNATURES = Path(__file__).with_name("signatures.json")
"""Written by scripts/measure_signatures.py."""
_MACHINERY = re.compile(
    r"(THP(?!Variable_[a-z])|at::\w*DLPack|at::mkl::"
    r"|torch::(?!autograd::(THPVariable_|VariableType|generated)|ADInplaceOrView|TraceType))\S*$"
)
_BACKWARD = "THPEngine_run_backward"
# A compiler inlines other functions in each release, and a program's route may differ a little.
_OWN_SHARE, _ORDINARY_SHARE = 0.75, 0.9


class Signature(msgspec.Struct, frozen=True):
    scenario: str
    variant: str
    torch: str
    """The release on which it was measured."""
    own: list[str]
    """Frames that no ordinary leak of tensors and graphs has."""
    ordinary: list[str]


@cache
def shipped_cases() -> dict[tuple[str, str], ReleaseSeries]:
    """By scenario and variant, without those that plant their own fault."""
    return {
        (series.target.name, series.variant or ""): series
        for machine in load_history(suite_dir() / "results").machines[:1]
        for series in machine.series
        if series.device == "cpu" and series.role == "case" and not series.declared.injected
    }


def growing_frames(trace: AllocationTrace) -> set[str]:
    """torch's own machinery in the stacks that grow, however little. Operators are left out."""
    stacks = (stack for stack in trace.stacks if steady_rates(stack.live, trace.marks)[0] > 0)
    return {name for stack in stacks for name in map(_name_of, stack.frames) if name}


def could_be_known(found: Explanation) -> bool:
    """What the user's own variable holds is never PyTorch's leak, wherever it was allocated."""
    return found.conclusion.kind in ("native", "cycle", "library", "mixed")


def recognise(found: Explanation, frames: set[str], verdict: str, torch: str) -> list[KnownLeak]:
    """Only where the shipped history has that fault on this release, or on those around it."""
    fitting = [each for each in load_signatures() if _fits(each, found, frames)]
    known: dict[str, KnownLeak] = {}
    for signature in fitting:
        is_part_of_another = any(
            set(signature.own) < set(other.own) and other.scenario != signature.scenario
            for other in fitting
        )
        series = shipped_cases().get((signature.scenario, signature.variant))
        span = series and _span_with(series, verdict, torch)
        if series and span and not is_part_of_another:
            fixed = span.after if span.is_relieved else None
            later = _fault_from(series, fixed) if fixed else None
            title, workaround = series.target.title, _workaround(series)
            own = KnownLeak(signature.scenario, title, fixed, workaround, later)
            known.setdefault(signature.scenario, own)
    return list(known.values())


@cache
def load_signatures() -> list[Signature]:
    return msgspec.json.decode(SIGNATURES.read_bytes(), type=list[Signature])


def _name_of(frame: Frame) -> str | None:
    if frame.origin == "native":
        return frame.function if _MACHINERY.match(frame.function) else None
    _, is_torchs, path = frame.file.rpartition("/torch/")
    module = path.removesuffix(".py").removesuffix("__init__").replace("/", ".")
    is_named = is_torchs and frame.origin == "library"
    return f"torch.{module}".rstrip(".") + f" {frame.function}" if is_named else None


def _fits(signature: Signature, found: Explanation, frames: set[str]) -> bool:
    """The frames must be there, and the memory held in the way that those frames would hold it."""
    in_python = [name for name in signature.own if " " in name]
    others = (each.own for each in load_signatures() if each.scenario != signature.scenario)
    telling = frames.intersection(in_python).difference(*others)
    if telling and _share(in_python, frames) >= _OWN_SHARE:
        large = (h for h in found.holders if h.kind == "library" and h.share >= SIZEABLE_SHARE)
        if any(holder.chain[0].startswith("torch.") for holder in large):
            return True
        functions = {name.partition(" ")[2] for name in in_python}
        if any(name.split()[-1] in functions for cycle in found.cycles for name in cycle.members):
            return True
    return (
        found.conclusion.kind == "native"
        and _share(signature.own, frames) >= _OWN_SHARE
        and (not signature.ordinary or _share(signature.ordinary, frames) >= _ORDINARY_SHARE)
        and (_BACKWARD in frames) == (_BACKWARD in signature.ordinary)
    )


def _share(names: Sequence[str], frames: set[str]) -> float:
    return len(frames.intersection(names)) / max(1, len(names))


def _span_with(series: ReleaseSeries, verdict: str, torch: str) -> Span | None:
    version = version_order(torch)
    for span in find_spans(series.verdicts):
        typical = span.typical
        has_begun = not span.before or version >= version_order(span.first)
        has_ended = span.after and version >= version_order(span.after)
        is_it = typical.verdict == verdict and not series.is_leftover(typical)
        if is_it and has_begun and not has_ended:
            return span
    return None


def _fault_from(series: ReleaseSeries, release: str) -> str | None:
    for span in find_spans(series.verdicts):
        is_later = version_order(span.first) >= version_order(release)
        if is_later and not series.is_leftover(span.typical):
            releases = " to ".join(dict.fromkeys([span.first, span.last]))
            return f"a {span.typical.verdict} on {releases}"
    return None


def _workaround(series: ReleaseSeries) -> str:
    """The scenario's own advice; else its workaround, or its control, which were measured."""
    if series.declared.workaround:
        return series.declared.workaround
    variants = series.target.variants
    own = [each for each in variants.values() if series.variant in (each.belongs_to or variants)]
    for role in ("workaround", "control"):
        if found := next((each for each in own if each.role == role), None):
            return f"Do as its {role} does: {found.about} {found.warning}".strip()
    return "Do that work once, outside the loop, or in a subprocess that ends."
