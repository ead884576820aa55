"""What a bisection says of peaks and times."""

from collections.abc import Iterator

from torchleak.bisection.answer import BisectionAnswer
from torchleak.bisection.levels import Level, figures
from torchleak.support.units import format_bytes


def amount(metric: str, value: float) -> str:
    if metric == "peak":
        return format_bytes(value)
    scale, unit = next((s for s in ((1, "s"), (1e3, "ms")) if value * s[0] >= 1), (1e6, "\u00b5s"))
    return f"{float(f'{value * scale:.3g}'):g} {unit}/step"


def level_of(level: Level) -> str:
    unsteady = f" (unsteady: \u00b1{level.figure.spread:.0%})" * (not level.figure.is_steady)
    return amount(level.metric, level.figure.value) + unsteady


def no_change(answer: BisectionAnswer) -> str:
    found = figures(answer.evidence.readings)
    values = sorted(found[release].value for release in answer.evidence.conclusive)
    low, high = (amount(answer.metric, value) for value in (values[0], values[-1]))
    if len(values) == 1:
        return f"Result: nothing to compare, since only one release gave a {answer.metric} ({low})"
    spread = low if low == high else f"{low} to {high}"
    return f"Result: no change in {answer.metric} ({spread}, on {len(values)} releases)"


def excess(answer: BisectionAnswer) -> str:
    values = [figure.value for figure in figures(answer.evidence.readings).values()]
    worst, best = (amount(answer.metric, pick(values)) for pick in (max, min))
    return f"{answer.metric} up to {worst}, against {best} at best"


def notes_on_jumps(answer: BisectionAnswer) -> Iterator[str]:
    found = figures(answer.evidence.readings)
    for older, newer in answer.evidence.jumps():
        before, after = (amount(answer.metric, found[r].value) for r in (older, newer))
        yield f"Most of the change lies between {older} ({before}) and {newer} ({after})."


def peak_change(answer: BisectionAnswer) -> str | None:
    """Ends where the command that follows it up belongs."""
    if not (extremes := answer.peak_change):
        return None
    (low, least), (high, most) = extremes
    return (
        f"No leak was found, but the peak changed: about {format_bytes(most)} on {high}, and "
        f"{format_bytes(least)} on {low}. To find where:"
    )
