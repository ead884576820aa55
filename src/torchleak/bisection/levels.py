"""Pure: a peak or a time as a reading. It is a fault only beside a better one."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from torchleak.history.fault import Fault, Reading
from torchleak.support.estimate import LEAST_CHANGE, Estimate


@dataclass(frozen=True)
class Excess(Fault):
    """`counter` is the metric, and `size` the bytes or seconds above the best release."""

    @property
    def gravity(self) -> tuple[int, float, str]:
        return 0, self.size, self.counter

    def dwarfs(self, other: Fault) -> bool:
        return False


@dataclass(frozen=True)
class Level(Reading):
    metric: str = field(kw_only=True)
    figure: Estimate = field(kw_only=True)

    @property
    def is_conclusive(self) -> bool:
        return self.verdict != "inconclusive"

    @property
    def faults(self) -> list[Fault]:
        return [Excess("worse", metric, size) for metric, size in self.sizes.items()]

    def beside(self, others: list[Estimate]) -> "Level":
        figure, best = self.figure, min(other.value for other in others)
        if any(map(figure.is_worse_than, others)):
            excess = {self.metric: figure.value - best}
            return replace(self, verdict="affected", sizes=excess, reason="")
        if not figure.is_steady and figure.value > best * (1 + LEAST_CHANGE):
            reason = "too unsteady to tell from the best release; raise --budget"
            return replace(self, verdict="inconclusive", sizes={}, reason=reason)
        return replace(self, verdict="unaffected", sizes={}, reason="")


def figures(readings: Mapping[str, Reading]) -> dict[str, Estimate]:
    return {release: r.figure for release, r in readings.items() if isinstance(r, Level)}


def graded(readings: Mapping[str, Reading]) -> dict[str, Reading]:
    """Each level as it stands among these. A verdict stands alone, and stays."""
    others = list(figures(readings).values())
    return {name: r.beside(others) if isinstance(r, Level) else r for name, r in readings.items()}
