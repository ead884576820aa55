"""Runs a workload again, once for each kind of evidence, after an untraced run gave the verdict."""

import dataclasses

import msgspec

from torchleak.explain import conclusion as conclude
from torchleak.explain import known, remedies
from torchleak.explain.model import Conclusion, Explanation, LeakSite, Stack
from torchleak.explain.plan import census_marks, last_marks, marks_within, plan_marks, troughs_of
from torchleak.explain.rerun import Inspecting, inspecting, judged_process
from torchleak.explain.sites import growing_sites, pinning_sites
from torchleak.measuring.failures import why_it_failed
from torchleak.measuring.measurer import Measurer
from torchleak.measuring.request import Request
from torchleak.measuring.results import Result
from torchleak.measuring.runner import M
from torchleak.protocol.findings import AllocationTrace, Cycles, Pins, ReachedStep, Survey
from torchleak.protocol.inspections import Inspect, Inspection
from torchleak.protocol.messages import Final
from torchleak.records.model import Record
from torchleak.support.progress import log
from torchleak.support.units import format_bytes
from torchleak.trace.counters import BYTE_COUNTERS
from torchleak.trace.outcomes import FAULTS
from torchleak.verdict.judge import judge
from torchleak.verdict.model import BuildUp
from torchleak.verdict.thresholds import CYCLE_BYTES, MIN_STEPS
from torchleak.verdict.trend import late_rate

_HEALTHY = ("clean", "bounded")
_HOST_COUNTERS = ("heap", "mapped", "resident")
_UNTRACEABLE = {
    "children": "the growth is in child processes, which are not traced; if they are a "
    "DataLoader's workers, explain it with num_workers=0, unless it is copy-on-write, which "
    "allocates nothing and so has no stacks",
    "pinned": "CUDA allocates pinned memory past the tracers; --device nullcuda traces it",
    "device_driver": "the driver's own memory has no stacks",
    "device_allocated": "the mps allocator records no stacks",
}
# A second counter is traced too if it grows this fast, compared with the verdict's.
_SECOND_COUNTER = 0.1
_TOO_MUCH, _TOO_LITTLE = 1.3, 0.8
# A mark that is taken early falls in mid-pass, where it cannot be compared with the others, so a
# program with passes gets this many budgets.
_PATIENCE_FOR_PASSES = 5


def explain(request: Request, measurer: Measurer, result: Result) -> Explanation:
    """Whatever cannot be found out is listed in `missing`; the verdict stands regardless."""
    record, verdict = result.record, judge(result.trace) if result.trace else None
    if verdict and verdict.build_up and (verdict.evidence == "epoch" or record.verdict in _HEALTHY):
        found = _explain_build_up(request, measurer, result, verdict.build_up)
    elif record.verdict not in FAULTS:
        return Explanation(conclusion=conclude.conclude_without_fault(record))
    elif (record.verdict, record.counter) == ("fragmentation", "resident"):
        found = _explain_holes(request, measurer, result)
        found.remedies.insert(0, remedies.remedy("heap_holes"))
    else:
        found = _Investigation(request, measurer, result, record).run()
    found.remedies = found.remedies or [remedies.without_a_holder(record)]
    return found


def _explain_build_up(
    request: Request, measurer: Measurer, result: Result, climb: BuildUp
) -> Explanation:
    """Within one pass it is traced as a leak."""
    assert result.subject is not None
    rate = round(climb.rate)
    growing = msgspec.structs.replace(
        result.record, verdict="leak", counter=climb.counter, bytes_per_step=rate, growth={}
    )
    subject = dataclasses.replace(result.subject, step_kind=climb.step_kind)
    result = dataclasses.replace(result, subject=subject)
    found = _Investigation(request, measurer, result, growing, marks_within(climb)).run()
    if not climb.overflows_in:
        found.conclusion = conclude.conclude_build_up(climb.size, found.conclusion)
    return found


def _explain_holes(request: Request, measurer: Measurer, result: Result) -> Explanation:
    """The little that each step keeps is what splits the heap, so it is traced as a leak."""
    samples = result.samples
    rate = round(result.record.growth.get("heap") or late_rate(samples["step"], samples["heap"]))
    if rate < BYTE_COUNTERS["heap"].floor:
        return Explanation(conclusion=conclude.conclude_holes(None))
    kept = msgspec.structs.replace(
        result.record, verdict="leak", counter="heap", bytes_per_step=rate
    )
    found = _Investigation(request, measurer, result, kept).run()
    found.conclusion = conclude.conclude_holes(found.conclusion)
    return found


class _Investigation:
    def __init__(
        self,
        request: Request,
        measurer: Measurer,
        result: Result,
        record: Record,
        marks: list[int] | None = None,
    ) -> None:
        """`record` is the fault to trace. `marks` are the steps that show it, if not all do."""
        self._marks = marks
        self._frames: dict[Inspection, set[str]] = {}
        assert result.subject is not None
        self._measurer, self._subject = measurer, result.subject
        self._request = dataclasses.replace(request, size=result.record.size)
        self._record, self._samples = record, result.samples
        self._ran_out = result.ran_out_of is not None
        self._counter = record.counter or ""
        self._cycle = record.verdict == "cycle"
        self._rate = conclude.measured_rate(record)
        self._in_passes = (
            bool(marks or troughs_of(result.samples)) or result.record.steps < MIN_STEPS
        )
        process, self._earlier_programs = judged_process(result.record, self._subject)
        self._found = Explanation(
            conclusion=Conclusion("unknown", "The holder was not found."),
            process=process,
        )

    def run(self) -> Explanation:
        if self._record.verdict == "fragmentation":
            self._find_pins()
        else:
            marks = self._marks or plan_marks(
                self._samples, self._counter, self._rate, cycle=self._cycle
            )
            self._find_sites(marks)
            log.info("Looking for what holds it")
            find = self._find_cycles if self._cycle else self._find_holders
            find(census_marks(marks))
            self._recognise(marks)
        return self._found

    def _recognise(self, marks: list[int]) -> None:
        found, record = self._found, self._record
        if self._marks or not record.torch or not known.could_be_known(found):
            return
        if "host_trace" not in self._frames and self._counter == "device_allocated":
            log.info("Looking at the host's side of it, whose stacks have C++ frames")
            trace = self._rerun("host_trace", marks).last(AllocationTrace)
            self._frames["host_trace"] = known.growing_frames(trace) if trace else set()
        frames = set().union(*self._frames.values())
        found.known = known.recognise(found, frames, record.verdict, record.torch)
        found.remedies = remedies.with_known(found.remedies, found.known)

    def _traceable(self) -> dict[str, float]:
        """Growth per step of the counters that get sites."""
        growth = {**self._record.growth, self._counter: self._rate}
        return {
            counter: rate
            for counter, rate in growth.items()
            if (counter in _HOST_COUNTERS and rate >= _SECOND_COUNTER * self._rate)
            or (counter == "device_allocated" and self._record.device != "mps")
        }

    def _find_sites(self, marks: list[int]) -> None:
        found, traceable = self._found, self._traceable()
        if self._counter not in traceable:
            why = f"what grows is {self._counter}, and only memory is traced"
            self._miss("The sites", _UNTRACEABLE.get(self._counter, why))
        on_host = {c: rate for c, rate in traceable.items() if c in _HOST_COUNTERS}
        on_device = {c: rate for c, rate in traceable.items() if c not in _HOST_COUNTERS}
        tracers: dict[Inspection, dict[str, float]] = {
            "host_trace": on_host,
            "device_trace": on_device,
        }
        for module, measured in tracers.items():
            traced = self._trace(module, marks, measured) if measured else None
            late = self._marks or troughs_of(self._samples)[-3:] or last_marks(self._record.steps)
            if traced and self._share(traced[0]) > _TOO_MUCH and late[-1] > marks[-1]:
                # A cache that was filled before tracing began frees blocks that have no stack.
                traced = self._trace(module, late, measured) or traced
            if traced:
                found.sites += traced[0]
                found.stacks += traced[1]
                if self._counter in measured:
                    self._note_share(self._share(traced[0]))
        found.sites.sort(key=lambda site: -site.bytes_per_step)

    def _trace(
        self, module: Inspection, marks: list[int], measured: dict[str, float]
    ) -> tuple[list[LeakSite], list[Stack]] | None:
        log.info(f"Tracing {' and '.join(measured)} over steps {marks[0]:,} to {marks[-1]:,}")
        topic = f"The sites of {'host' if module == 'host_trace' else 'device'} memory"
        trace = self._inspect(topic, module, marks, AllocationTrace)
        self._frames[module] = known.growing_frames(trace) if trace else set()
        return growing_sites(trace, measured, self._request.target) if trace else None

    def _share(self, sites: list[LeakSite]) -> float:
        return sum(site.share for site in sites if site.counter == self._counter)

    def _note_share(self, share: float) -> None:
        self._found.explained_share = round(share, 3)
        if share < _TOO_LITTLE:
            self._found.missing.append(
                f"{1 - share:.0%} of the growth has no site: it bypasses the traced allocators, "
                "comes in rare lumps, or did not recur under tracing."
            )
        elif share > _TOO_MUCH:
            self._found.missing.append(
                "The sites add up to more than was measured, so some of them are caches that were "
                "filled before tracing began, or grow unevenly."
            )

    def _find_holders(self, marks: list[int]) -> None:
        found, record = self._found, self._record
        if self._counter == "children":
            self._miss("The holders", "they are in another process")
        elif census := self._inspect("The holders", "holders", marks, Survey):
            found.tensors = census.tensors
            found.holders = conclude.read_holders(census, record, self._request.target)
            found.conclusion = conclude.conclude_leak(record, census, found.holders, found.tensors)
            found.remedies = remedies.for_leak(
                record, census, found.holders, found.conclusion, self._rate
            )
            if not self._marks:
                self._note_garbage()

    def _note_garbage(self) -> None:
        steps = self._samples["step"]
        half = (len(steps) - 1) // 2
        columns = (self._samples.get(f"freed_{name}", ()) for name in BYTE_COUNTERS)
        garbage = max(sum(freed[half + 1 :]) for freed in columns) / (steps[-1] - steps[half])
        if garbage >= CYCLE_BYTES:
            self._found.conclusion.evidence.append(
                f"Apart from the leak, reference cycles keep {format_bytes(garbage)} a step until "
                "the collector runs."
            )

    def _find_cycles(self, marks: list[int]) -> None:
        if census := self._inspect("The cycle's members", "cycles", marks, Cycles):
            self._found.tensors = census.tensors
            cycles = census.cycles
            self._found.cycles = cycles[:1] + [
                cycle for cycle in cycles[1:] if cycle.bytes_per_step >= self._rate / 20
            ]
        self._found.conclusion = conclude.conclude_cycle(self._record, self._found.cycles)
        self._found.remedies = [remedies.for_cycle(self._found.cycles)]

    def _find_pins(self) -> None:
        found, measured = self._found, self._record.stranded_bytes or 1
        steps = self._record.steps + 1
        if not self._ran_out:
            readings = zip(self._samples["step"], self._samples["stranded"], strict=True)
            steps = next(step for step, stranded in readings if step and stranded >= measured)
        log.info("Looking for what pins the segments")
        if done := self._inspect("The sites", "pins", [steps], Pins):
            found.sites = pinning_sites(done.stacks, measured, self._request.target)
            found.stacks = [Stack(stack.frames, stack.live[0]) for stack in done.stacks]
            found.explained_share = round(sum(site.share for site in found.sites), 3)
            pins = sorted(done.tensors, key=lambda pin: -pin[0])
            found.tensors = [tensor for stranded, tensor in pins if stranded >= measured / 100]
        found.conclusion = conclude.conclude_fragmentation(found.sites)
        found.remedies = [remedies.for_pins(self._record)]

    def _rerun(self, what: Inspection, marks: list[int]) -> Inspecting:
        subject = self._subject
        budget = self._request.limits.budget * (_PATIENCE_FOR_PASSES if self._in_passes else 1)
        plan = tuple(marks), self._counter, self._cycle, budget
        repeats = subject.step_kind.source == "run"
        job = inspecting(self._request, repeats=repeats, earlier=self._earlier_programs)
        self._measurer.run(Inspect(subject.step_kind, subject.process, what, *plan), job)
        return job

    def _inspect(self, topic: str, what: Inspection, marks: list[int], kind: type[M]) -> M | None:
        job = self._rerun(what, marks)
        if (end := job.rule.ended_after() or 0) >= MIN_STEPS:  # as one that stops at a loss may
            log.info("The program ended sooner this time, so earlier steps are compared")
            earlier = last_marks(min(end, marks[-1] - 1))
            job = self._rerun(what, census_marks(earlier) if what == "holders" else earlier)
        if job.rule.ended_after() is not None:
            self._miss(topic, "run again, the program ended before the steps that were to be seen")
            return None
        found = job.last(kind, job.rule.inspected)
        if not isinstance(found, Final):
            self._miss(
                "The sizes of what holders keep in C++" if found else topic, why_it_failed(job)
            )
        elif any(reached.is_early_mark for reached in job.all(ReachedStep)):
            self._found.missing.append(
                f"{topic} come from fewer or earlier steps than planned, and may include a cache "
                "that was still filling; raise --budget."
            )
        return found

    def _miss(self, what: str, why: str) -> None:
        self._found.missing.append(f"{what} are missing: {why.rstrip('.')}.")
