"""What `compare` prints of one program on two torches."""

from collections.abc import Iterator
from typing import Any

from torchleak.bisection.side_by_side import SideBySide
from torchleak.history.observation import Observation
from torchleak.report import costs
from torchleak.report.bisection_text import verdict_of
from torchleak.report.catalogue import observation_json
from torchleak.report.finding import run_name
from torchleak.report.lines import Lines, line
from torchleak.report.peak_doubts import DOUBTS
from torchleak.support.masking import Mask

_OF_A_LEAK = {
    "began": "began",
    "worsened": "got worse",
    "ceased": "ceased",
    "eased": "eased",
    "persists": "in both",
    "sound": "in neither",
}
_OF_A_COST = {
    "began": "worse",
    "ceased": "better",
    "sound": "no change beyond noise",
    "persists": "out of memory in both",
}
_STYLES = {"began": "bold red", "worsened": "bold red", "ceased": "bold green"}


def side_by_side_lines(found: SideBySide) -> Lines:
    request, (before, after) = found.request, found.names
    subject = run_name(request.target.name, request.variant, found.device)
    yield line(f"{subject}, torch {before} -> {after}", "bold")
    for metric in found.measured:
        change = found.change(metric)
        if change.kind == "not_compared" and not any(
            map(_has_figure, (change.before, change.after))
        ):
            yield line(f"  {metric}  not compared")
        else:
            words = (_OF_A_LEAK if metric == "leak" else _OF_A_COST).get(change.kind)
            ratio = costs.ratio_of(change) if change.kind in _STYLES else None
            said = (words or "cannot be told") + (f", {ratio:.2f} times" if ratio else "")
            figures = f"{verdict_of(change.before)} -> {verdict_of(change.after)}"
            yield line(f"  {metric}  {figures}: {said}", _STYLES.get(change.kind, ""))
    yield from (line(note, "dim") for note in _notes(found))


def side_by_side_json(found: SideBySide, mask: Mask) -> dict[str, Any]:
    leak, request = found.change("leak"), found.request
    return {
        "before": found.names[0],
        "after": found.names[1],
        "scenario": request.target.name,
        "variant": request.variant,
        "device": found.device,
        "new_leak": found.is_worse("leak"),
        "leak": {
            "change": leak.kind,
            "before": observation_json(leak.before),
            "after": observation_json(leak.after),
        },
        "costs": [
            {
                "figure": metric,
                "change": costs.DIRECTIONS.get(change.kind, "not_compared"),
                "ratio": costs.ratio_of(change),
                "before": costs.estimate_json(change.before),
                "after": costs.estimate_json(change.after),
            }
            for metric in found.measured
            if metric != "leak"
            for change in [found.change(metric)]
        ],
        "notes": list(map(mask.text, _notes(found))),
    }


def _has_figure(found: Observation) -> bool:
    return bool(found.is_conclusive or found.estimate or found.record)


def _notes(found: SideBySide) -> Iterator[str]:
    reasons: dict[str, dict[str, None]] = {}
    for metric in found.measured:
        change = found.change(metric)
        for side in (change.before, change.after):
            if not side.is_conclusive:
                reasons.setdefault(" ".join(side.reason.split()), {})[side.release] = None
    for reason, releases in reasons.items():
        yield f"On {' and '.join(releases)}: {reason}"
    sides = [side for both in found.measured.values() for side in both]
    for doubt in sorted({doubt for side in sides for doubt in side.doubts}):
        yield f"The peak is an estimate: {DOUBTS[doubt]}."
    yield from dict.fromkeys(note for side in sides for note in side.device_notes)
