"""Times workloads against each other in short turns, so that a machine's drift hits all alike."""

import random
from collections.abc import Sequence
from contextlib import ExitStack, closing
from time import monotonic

from torchleak.measuring.measurer import Measurer
from torchleak.measuring.request import Request
from torchleak.measuring.stepping import Stepping, at_timing_size, find_stepping
from torchleak.measuring.timed_workload import TimedWorkload
from torchleak.support.errors import Unavailable
from torchleak.support.estimate import LEAST_CHANGE, STEADY, Estimate, Unmeasured, estimate_in_turns

# Six are the fewest that have a 95% interval. Quick steps get more, in several processes.
_FEWEST_ROUNDS, _ROUNDS_WHEN_QUICK, _MOST_ROUNDS = 6, 24, 120
_QUICK_SECONDS = 5.0
_PRECISE = STEADY / 2


def time_in_turns(sides: Sequence[tuple[Measurer, Request]]) -> list[Estimate | Unmeasured]:
    """Seconds per step. Intervals come from the ratios to the first side that can be timed.

    It goes on until all are precise or the request's budget is spent, and for as long again while
    one is unsteady, or may lie on either side of a measurable change.
    """
    sides = [(measurer, at_timing_size(request)) for measurer, request in sides]
    steppings = _with_same_loop([why_untimed(*side) or find_stepping(*side) for side in sides])
    failures = {n: found for n, found in enumerate(steppings) if isinstance(found, Unmeasured)}
    with ExitStack() as held:
        running = {
            n: held.enter_context(closing(TimedWorkload(*sides[n], found)))
            for n, found in enumerate(steppings)
            if isinstance(found, Stepping)
        }
        seconds: dict[int, list[float]] = {n: [] for n in running}
        estimates: list[Estimate] = []
        started = monotonic()
        while seconds and not _is_enough(estimates, monotonic() - started, sides[0][1]):
            for n in random.sample(list(seconds), len(seconds)):
                if isinstance(turn := running[n].take_turn(), Unmeasured):
                    failures[n] = turn
                    del seconds[n]
                else:
                    seconds[n].append(turn)
            if not estimates:  # the first round also starts every side
                started = monotonic()
            estimates = estimate_in_turns(list(seconds.values())) if seconds else []
    timed = dict(zip(seconds, estimates, strict=True))
    return [timed.get(n) or failures[n] for n in range(len(sides))]


def _is_enough(estimates: Sequence[Estimate], seconds: float, request: Request) -> bool:
    rounds, budget = len(estimates[0].samples) if estimates else 0, request.limits.budget
    if rounds < (_ROUNDS_WHEN_QUICK if seconds < min(_QUICK_SECONDS, budget) else _FEWEST_ROUNDS):
        return False
    if rounds >= _MOST_ROUNDS:
        return True
    if any(not each.is_steady or _is_close_call(each, estimates[0]) for each in estimates[1:]):
        return seconds >= 2 * budget
    return seconds >= budget or all(each.spread <= _PRECISE for each in estimates)


def _is_close_call(side: Estimate, first: Estimate) -> bool:
    lines = first.value * (1 + LEAST_CHANGE), first.value / (1 + LEAST_CHANGE)
    return any(side.low < line < side.high for line in lines)


def why_untimed(measurer: Measurer, request: Request) -> Unmeasured | None:
    if request.device == "nullcuda":
        return Unmeasured("unsupported", "nullcuda computes nothing, so it has no timings")
    try:
        measurer.interpreter(request)  # an install must not run beside anyone's turn
    except Unavailable as error:
        return Unmeasured("unsupported", str(error))
    return None


def _with_same_loop(steppings: Sequence[Stepping | Unmeasured]) -> list[Stepping | Unmeasured]:
    """Times the same loop on every side, although a leak may have made one choose another."""
    loops = [(s, s.step_kind.loop) for s in steppings if isinstance(s, Stepping) and s.step_kind]
    first, loop = loops[0] if loops else (None, None)
    strays = [s for s, own in loops if own and loop and own != loop and own.file == loop.file]
    return [first if first and s in strays else s for s in steppings]
