"""Checks a callable in this process, with the torch that is installed here."""

import importlib
import inspect
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Literal

from torchleak.api.holders import search_between_calls
from torchleak.api.recorders import without_recorders
from torchleak.api.recording import device_in_use, record_calls
from torchleak.api.report import LeakError, Report, holders_of, make_report
from torchleak.api.whole_run import WholeRun
from torchleak.probe.devices import DeviceAbsent
from torchleak.probe.program.imports import no_waiting_afterwards
from torchleak.trace.model import Limits, Policy
from torchleak.trace.outcomes import Outcome
from torchleak.verdict.judge import judge
from torchleak.verdict.thresholds import MIN_STEPS

__all__ = ["LeakError", "Report", "assert_no_leak", "check"]

DeviceName = Literal["cpu", "cuda", "mps"]


def check(
    step: Callable[[], object],
    *,
    device: DeviceName | None = None,
    budget: float = Limits.budget,
    steps: int = Limits.max_steps,
    min_steps: int = 0,
    tolerate: float = 0,
) -> Report:
    """Call `step` until the verdict is sure, for at most `steps` calls or `budget` seconds.

    A callable that trains for many steps is judged by those. Growth of up to `tolerate` bytes a
    step passes. Without `device`, it is the accelerator that is in use after a first step, if any.
    What `step` raises passes through, unless it ran out of memory by leaking.
    """
    return _check(step, device, Limits(budget, steps, min_steps), tolerate, find_holders=False)


def assert_no_leak(
    step: Callable[[], object],
    *,
    allow: Collection[Outcome] = (),
    device: DeviceName | None = None,
    budget: float = Limits.budget,
    steps: int = Limits.max_steps,
    min_steps: int = 0,
    tolerate: float = 0,
) -> Report:
    """Like `check`, but raises LeakError unless the verdict is clean, bounded or in `allow`.

    On a leak it may call `step` some more, to name the holder.
    """
    __tracebackhide__ = True
    limits = Limits(budget, steps, min_steps)
    report = _check(step, device, limits, tolerate, find_holders="leak" not in allow)
    if not report.ok and report.verdict not in allow:
        raise LeakError(report)
    return report


def _check(
    step: Callable[[], object],
    device: str | None,
    limits: Limits,
    tolerate: float,
    *,
    find_holders: bool,
) -> Report:
    _refuse_bad_arguments(step, device, limits, tolerate)
    importlib.import_module("torch")
    policy = Policy("api", limits, tolerate)
    with without_recorders(), no_waiting_afterwards():
        try:
            with WholeRun(step, policy, device) as run:
                if trace := run.record(find_holders=find_holders):
                    report = make_report(trace, judge(trace))
                    has_holders = find_holders and report.verdict == "leak"
                    return replace(
                        report, holders=holders_of(report, run.holders() if has_holders else ())
                    )
            trace = record_calls(step, policy, device or device_in_use(), done=int(bool(device)))
        except DeviceAbsent as absent:
            return Report("unsupported", absent.cause, device=device or device_in_use())
        verdict = judge(trace)
        report = make_report(trace, verdict)
        if find_holders and report.verdict == "leak":
            return replace(report, holders=holders_of(report, search_between_calls(step, verdict)))
        return report


def _refuse_bad_arguments(step: object, device: object, limits: Limits, tolerate: object) -> None:
    if not callable(step) or inspect.iscoroutinefunction(step):
        raise TypeError("pass a plain function that runs one step, such as `lambda: model(x)`")
    if device not in (None, "cpu", "cuda", "mps"):
        raise ValueError(f"device must be 'cpu', 'cuda' or 'mps', not {device!r}")
    if not limits.budget > 0 or limits.max_steps < max(MIN_STEPS, limits.min_steps):
        raise ValueError(f"budget must be positive, and steps at least {MIN_STEPS} and min_steps")
    if not (isinstance(tolerate, int | float) and tolerate >= 0):
        raise ValueError(f"tolerate must be a number of bytes, such as 4096, not {tolerate!r}")
