"""Finds the greatest number in a program's arguments with which it fits."""

import ast
import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass

from torchleak.measuring.measurer import Measurer
from torchleak.measuring.request import Request
from torchleak.peak.measure import find_peak, likely_device, with_need
from torchleak.peak.model import Capacity, Peak
from torchleak.support.errors import UsageError
from torchleak.support.progress import log
from torchleak.support.units import format_bytes
from torchleak.targets.needs import environment

PLACEHOLDER = "{n}"
# A straight line guides at most this many tries. Until there is one, the number is multiplied.
_GUESSES, _FIRST_STRIDE = 8, 4


@dataclass(frozen=True)
class LargestSearch:
    low: int
    high: int
    largest: int | None
    tries: dict[int, Peak]
    peak: Peak
    """Of the largest number that fits, or else of the try that ended the search."""


def check_searchable(request: Request, room: Capacity) -> None:
    if not any(PLACEHOLDER in word for word in request.target.arguments):
        raise UsageError(
            f"--largest replaces {PLACEHOLDER} in the program's arguments, and there is none; "
            f"end the command with, for instance, -- --batch {PLACEHOLDER}"
        )
    _check_limited(likely_device(request), room)


def _check_limited(device: str, room: Capacity) -> None:
    if room.capacity is None and device != "cuda":
        raise UsageError(f"--largest needs a limit on {device}; add --capacity SIZE")


def find_largest(
    request: Request, room: Capacity, measurer: Measurer, low: int, high: int, *, snapshot: bool
) -> LargestSearch:
    """Short runs narrow it down. The answer is then followed for as long as `peak` always does."""
    forks = _ForkedTries(request, room, measurer, snapshot)
    tries: dict[int, Peak] = {}
    followed: set[int] = set()
    is_short_run = True
    while True:
        needs = {n: _need(peak) for n, peak in tries.items()}
        sizes = (peak.profile.device_size for peak in tries.values() if peak.profile)
        number = next_number(low, high, needs, room.usable or next(filter(None, sizes), 0))
        if number is None:
            number = bracket(low, high, needs)[0]
            if number < low:
                return LargestSearch(low, high, None, tries, with_need(tries[low], measurer))
            if number in followed:
                return LargestSearch(low, high, number, tries, tries[number])
            is_short_run = False  # from now on: if it fails in full, short runs miss the peak
        peak = tries[number] = forks.run(number, is_short_run=is_short_run)
        if peak.is_error:
            failure = f"with {PLACEHOLDER} as {number}, {peak.failure}"
            return LargestSearch(low, high, None, tries, dataclasses.replace(peak, failure=failure))
        room = peak.room
        _check_limited(peak.request.device, room)
        if not (is_short_run and peak.was_stopped and peak.step_source != "scenario"):
            followed.add(number)
        outcome = (
            f"{'fits' if peak.fits else 'may fit'}, with {format_bytes(peak.least_needed or 0)}"
        )
        log.info(f"{number}: {'does not fit' if peak.fits is False else outcome}")


def bracket(low: int, high: int, needs: Mapping[int, int | None]) -> tuple[int, int]:
    """The greatest that fitted below the least that failed; one beyond the range for none."""
    failed = min((n for n, need in needs.items() if need is None), default=high + 1)
    return max((n for n in needs if n < failed), default=low - 1), failed


def next_number(low: int, high: int, needs: Mapping[int, int | None], room: int) -> int | None:
    """`needs` has the bytes that each number took, or None where it did not fit.

    Memory is nearly linear in a batch size, so a line through the last two that fitted is tried
    first. Where that is wrong, the range is halved. None means that the answer is known.
    """
    fitted, failed = bracket(low, high, needs)
    if failed - fitted == 1:
        return None
    if fitted < low:
        return low
    middle = (fitted + failed) // 2
    points = sorted((n, need) for n, need in needs.items() if need is not None and n < failed)
    if len(needs) >= _GUESSES:
        return middle
    if len(points) < 2 or points[-1][1] <= points[-2][1]:
        return min(max(fitted + 1, fitted * _FIRST_STRIDE), high if failed > high else middle)
    (before, less), (_, more) = points[-2:]
    guess = fitted + (room - more) * (fitted - before) // (more - less)
    if guess < failed or failed > high:
        return min(max(guess, fitted + 1), high)
    # The line came close, and the allocator's waste made the difference.
    is_close = guess - failed <= failed // 8
    return max(middle, failed - max(1, failed // 16)) if is_close else middle


def _need(peak: Peak) -> int | None:
    """None where only a smaller number can be sure to fit."""
    is_too_large = peak.fits is False or peak.is_tight
    return peak.least_needed if peak.profile and not is_too_large else None


class _ForkedTries:
    """Each try of a script is a fork of one process that has imported torch."""

    def __init__(
        self, request: Request, room: Capacity, measurer: Measurer, snapshot: bool
    ) -> None:
        self._request, self._room, self._measurer = request, room, measurer
        self._snapshot, self._device = snapshot, likely_device(request)
        self._preloads: tuple[str, ...] = ()
        if request.target.kind == "script":
            # Optimizers import the compiler. On a real GPU that may start CUDA, which breaks forks.
            self._preloads = ("torch",) if self._device == "cuda" else ("torch", "torch._dynamo")
            # What the script sets before its own import of torch must be in force before ours.
            variables = {
                **environment(ast.parse(request.target.source)),
                **request.target.environment,
            }
            target = dataclasses.replace(request.target, environment=variables)
            self._request = dataclasses.replace(request, target=target)

    def run(self, number: int, *, is_short_run: bool) -> Peak:
        target = self._request.target
        words = tuple(word.replace(PLACEHOLDER, str(number)) for word in target.arguments)
        target = dataclasses.replace(target, arguments=words)
        while True:
            peak = find_peak(
                dataclasses.replace(self._request, target=target),
                self._room,
                self._measurer,
                snapshot=self._snapshot,
                is_short_run=is_short_run,
                preloads=self._preloads,
                device=self._device,
            )
            if not peak.is_error or not self._preloads or peak.profile:
                self._device = peak.request.device
                return peak
            self._preloads = self._preloads[:-1]  # it may be the fork that cannot use the device
