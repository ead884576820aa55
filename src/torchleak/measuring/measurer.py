"""The one way to measure: `check`, `explain`, `bisect`, `run` and asv all come through here."""

import dataclasses
import os
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import Any

from torchleak.environments.cache import use_environment, use_extras
from torchleak.environments.interpreter import Interpreter
from torchleak.environments.triton import use_triton
from torchleak.measuring.conditions import describe_inputs
from torchleak.measuring.devices import why_unsupported
from torchleak.measuring.failures import uncaught
from torchleak.measuring.holes import add_plain_runs
from torchleak.measuring.launch import launch_variables, workload_of
from torchleak.measuring.probe_process import ProbeProcess
from torchleak.measuring.request import Request
from torchleak.measuring.results import (
    Result,
    Subject,
    complete_trace,
    identity,
    record_of,
    unsupported,
)
from torchleak.measuring.runner import AnyRunner, Runner
from torchleak.measuring.verdict_rule import VerdictRule
from torchleak.protocol.jobs import Guard, Job, Measure, Prepare, Task
from torchleak.protocol.messages import Environment, Hello, Segments
from torchleak.releases.builds import Build
from torchleak.support.errors import Unavailable
from torchleak.support.progress import log
from torchleak.targets.catalogue import IMPORT_TORCH
from torchleak.trace.steps import Identity, StepKind
from torchleak.verdict.judge import judge

Torch = str | Build | Path
"""A release's version, another build, or an interpreter whose results join no history."""


class Measurer(AbstractContextManager["Measurer"]):
    """One torch, on any device. Environments and warm processes are held until it is closed."""

    def __init__(self, torch: Torch, python: str | None = None, numpy: str | None = None) -> None:
        """`python` and `numpy` depart from a release's standard environment."""
        self._torch = torch
        self._known = None if isinstance(torch, Path) else torch
        self.release = str(self._known) if self._known else None
        """The version that it is stored under."""
        self._overrides = (
            {"python": python, "numpy": numpy} if self.release else {"executable": str(torch)}
        )
        self._held = ExitStack()
        self._interpreters: dict[object, Interpreter | Unavailable] = {}
        self._has_sought_triton: set[object] = set()
        self._idle_probes: list[tuple[object, ProbeProcess]] = []
        self._lock, self._triton_lock = threading.Lock(), threading.Lock()
        self._environments: dict[Path, Environment | None] = {}

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        while self._idle_probes:
            self._idle_probes.pop()[1].close()
        self._interpreters.clear()
        self._has_sought_triton.clear()
        self._held.close()

    def verdict(self, request: Request) -> Result:
        """Raises only UsageError: whatever else goes wrong is the record's verdict."""
        job, started = Runner(request, VerdictRule(request)), time.time()
        try:
            self.run(Measure(request.limits, request.segments), job)
        except Unavailable as error:
            return unsupported(request, self.release, str(error))
        trace = job.rule.trace
        digest, modules = describe_inputs(job, started)
        header = {**self.describe(request), "conditions": digest, "modules": modules}
        complete_trace(job, header, self.interpreter(request).extras or {})
        verdict = judge(trace)
        add_plain_runs(self.run, request, trace, verdict)
        process = verdict.process
        verdict = judge(trace) if process and process.plain_runs else verdict
        subject = Subject(
            verdict.series.step_kind if verdict.series else StepKind("run"),
            process.identity if process else Identity(),
        )
        result = Result(
            record_of(trace, verdict),
            verdict.samples,
            job.output,
            raised.traceback if (raised := uncaught(job)) else "",
            (job.last(Segments, process.pid if process else None) or Segments([])).segments,
            subject=subject if job.last(Hello) else None,
            trace=trace,
        )
        if _too_large_for_gpu(request, result):
            return self.verdict(dataclasses.replace(request, size="quick"))
        return result

    def describe(self, request: Request) -> dict[str, Any]:
        """The fields of an entry for this request, with what its latest job found."""
        try:
            interpreter = self.interpreter(request)
        except Unavailable:
            return identity(request, self.release)
        found = self._environments.get(interpreter.executable)
        torch = self.release or (found.torch if found else None)
        return {
            **identity(request, torch, **self._overrides),
            "python": found and found.python,
            "numpy": found and found.numpy,
            "build": interpreter.build,
            "build_id": self._torch.id if isinstance(self._torch, Build) else "",
        }

    def interpreter(self, request: Request) -> Interpreter:
        """Installed if need be. Raises Unavailable, and does not try a failed install again."""
        if reason := why_unsupported(request, self._known):
            raise Unavailable(reason)
        device, requirements = request.device, request.target.requirements
        if (device, requirements) not in self._interpreters:
            found: Interpreter | Unavailable
            try:
                found = self._held.enter_context(
                    use_extras(Interpreter(self._torch), requirements)
                    if isinstance(self._torch, Path)
                    else use_environment(
                        self._torch, device, requirements=requirements, **self._overrides
                    )
                )
            except Unavailable as error:
                found = error
            self._interpreters[device, requirements] = found
        if isinstance(found := self._interpreters[device, requirements], Unavailable):
            raise found
        return found

    def offers_triton(self, request: Request) -> bool:
        is_sought = (request.device, request.target.requirements) in self._has_sought_triton
        return request.device == "nullcuda" and not is_sought

    def add_triton(self, request: Request) -> None:
        """From now on, `interpreter` has it. If it cannot be had, a program may do without."""
        key = request.device, request.target.requirements
        with self._triton_lock:
            if key not in self._has_sought_triton:
                log.info("The program needs Triton, so it is started again with it")
                try:
                    extended = use_triton(self.interpreter(request))
                    self._interpreters[key] = self._held.enter_context(extended)
                except Unavailable as error:
                    log.warning(f"It runs without Triton after all: {error}")
                self._has_sought_triton.add(key)

    def run(
        self,
        task: Task,
        runner: AnyRunner,
        adjust: Callable[[Mapping[str, str]], dict[str, str]] = dict,
        *,
        preloads: tuple[str, ...] = (),
    ) -> None:
        """Do the task on the runner's request. The runner keeps what comes of it.

        `adjust` has the last word on the environment variables. Threads may run jobs side by side.
        With `preloads`, a script runs in a fork of a process that has imported them.
        """
        request = runner.request
        offers_triton = self.offers_triton(request)
        target, interpreter = request.target, self.interpreter(request)
        variables = adjust(launch_variables(interpreter, request, exact_heap=task.exact_heap))
        package_dirs = tuple(map(str, interpreter.package_dirs))
        shared = preloads if target.kind == "script" else ()
        if target.kind == "scenario" and target is not IMPORT_TORCH:
            # Some releases touch CUDA as they import torch._dynamo, and then no fork can use it.
            shared = ("torch", *(target.preload if request.device == "cpu" else ()))
        workload = workload_of(request, interpreter, variables)
        prepare = Prepare(shared, package_dirs)
        kind = (interpreter.executable, prepare, os.getcwd(), *variables.items())
        with self._guard(task, runner) as guard:
            device = request.probed_device
            job = Job(task, workload, device, target.preload, package_dirs, guard, offers_triton)
            probe = self._take_probe(kind)
            probe = probe or ProbeProcess(interpreter.executable, variables, prepare)
            try:
                probe.run(job, runner)
            finally:
                self._idle_probes.append((kind, probe))
        if runner.has_missed_triton:
            self.add_triton(request)
            runner.start_over()
            self.run(task, runner, adjust, preloads=preloads)
            return
        self._environments[interpreter.executable] = runner.last(Environment)
        for found in runner.all(Environment):
            wanted = (interpreter.manifest and interpreter.manifest.reported) or interpreter.release
            if wanted and wanted not in (found.torch, found.torch.partition("+")[0]):
                way_out = (
                    "start the program as `python -m MODULE`, and name its packages with --with"
                    if target.kind == "command"
                    else "unset PYTHONPATH"
                )
                raise Unavailable(
                    f"torch {found.torch} was imported in place of {self.release}; {way_out}"
                )

    @contextmanager
    def _guard(self, task: Task, runner: AnyRunner) -> Iterator[Guard | None]:
        request = runner.request
        undoing, undoes = request.undoing, not request.undoing.keeps_writes
        if request.target.catalogued:
            yield None
            return
        with undoing.journal() as journal:
            runner.journal = Path(journal)
            # Only a verdict on a release is ever reused.
            notes_reads = undoes and isinstance(task, Measure) and self.release is not None
            yield Guard(journal, undoes, request.device == "nullcuda", notes_reads)
        undoing.refusals += [runner.refusal] if runner.killed_for == "refusal" else []
        has_run = runner.tree.worker is not None
        undoing.lacks_kernel |= undoes and has_run and not runner.is_undone_whole

    def _take_probe(self, kind: object) -> ProbeProcess | None:
        with self._lock:
            for idle in [idle for idle in self._idle_probes if idle[0] == kind]:
                self._idle_probes.remove(idle)
                if idle[1].alive:
                    return idle[1]
                idle[1].close()
        return None


def _too_large_for_gpu(request: Request, result: Result) -> bool:
    by_default = (
        request.device == "cuda" and request.size is None and request.chosen_size == "report"
    )
    return by_default and result.ran_out_of == "device" and result.record.verdict == "error"
