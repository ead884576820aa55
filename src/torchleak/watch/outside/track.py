"""One process's readings by the clock, and which of them are fit to be judged."""

from torchleak.protocol.messages import Reading
from torchleak.trace.steps import TICKS_PER_SECOND, Identity, StepKind
from torchleak.verdict import thresholds as limit

_BY_THE_CLOCK = StepKind("time")


class Track:
    """A process that exits frees what it leaked, and one that has filled its device stops growing.

    Either would hide the leak. So readings that may be a process's last are held back, and count
    only once it has outlived them.
    """

    def __init__(self, began: float) -> None:
        self.began = began
        self._ready: list[Reading] = []
        self._held: list[Reading] = []
        self._last: dict[str, int] = {}
        self._lowest = 0
        self.is_worth_judging = False

    def add(self, values: dict[str, int], now: float) -> None:
        age = now - self.began
        # What the driver does not tell for once has not been freed.
        values = {**self._last, **values, "step": round(age * TICKS_PER_SECOND), "pass": 1}
        self.is_worth_judging |= age >= limit.SHORTEST_LIFE or _is_full(values)
        longest = min(max(age * limit.EXIT_SHARE, limit.SHORTEST_EXIT), limit.LONGEST_EXIT)
        is_overdue = bool(self._held) and now - self._held[0].time > longest
        may_be_exiting = self._may_be_exiting(values)
        self._lowest = min(self._lowest, _level(values)) if self._held else _level(values)
        self._held.append(Reading(_BY_THE_CLOCK, values, now, (), Identity()))
        if is_overdue or not may_be_exiting:
            self._ready += self._held
            self._held = []
        self._last = values

    def take(self) -> list[Reading]:
        if not self.is_worth_judging:
            return []
        ready, self._ready = self._ready, []
        return ready

    def _may_be_exiting(self, values: dict[str, int]) -> bool:
        if _is_full(values):
            return values["device_used"] <= self._last.get("device_used", 0)
        if self._held:
            return _level(values) <= self._lowest + limit.SIZEABLE
        return _level(values) < _level(self._last) - limit.NOTICEABLE


def _level(values: dict[str, int]) -> int:
    return values.get("resident", 0) + values.get("device_used", 0)


def _is_full(values: dict[str, int]) -> bool:
    if "device_room" not in values:
        return False
    used = values["device_used"]
    return used >= limit.STILL_FULL * (used + values["device_room"])
