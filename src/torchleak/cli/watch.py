"""`torchleak watch`: runs a job once, to its own end, and warns as soon as its growth is sure."""

import argparse
import json
import math
import time
from collections.abc import Sequence
from pathlib import Path

import msgspec

from torchleak.cli.console import JSON_SCHEMA, notify, show
from torchleak.cli.folders import choose_file
from torchleak.cli.options import (
    add_program_options,
    add_torch_options,
    add_trace_option,
    any_size,
    other_option_given,
    positive_seconds,
    process_id,
    read_torch,
)
from torchleak.cli.undoing import tell_what_was_undone
from torchleak.cli.verdicts import mask_for, trace_path
from torchleak.cli.watch_process import find_process, follow
from torchleak.measuring.devices import why_absent
from torchleak.measuring.measurer import Measurer
from torchleak.measuring.request import Request
from torchleak.measuring.trace_file import encode_trace
from torchleak.measuring.undoing import Undoing
from torchleak.records.privacy import anonymous
from torchleak.report.finding import as_json, record_lines
from torchleak.report.watching import Announcer
from torchleak.report.watching_html import render_page
from torchleak.support.errors import TorchleakError, Unavailable, UsageError
from torchleak.support.files import write_atomically
from torchleak.support.masking import Mask
from torchleak.targets.load import load_target
from torchleak.targets.step import parse_step
from torchleak.targets.target import Target
from torchleak.trace.model import Limits
from torchleak.trace.outcomes import exit_code
from torchleak.watch.job import JobState
from torchleak.watch.relay import end_like
from torchleak.watch.running import watch

# Files are rewritten when a verdict changes, and otherwise ever less often as the job ages.
_SHARE_OF_ITS_AGE, _SHORTEST_PAUSE, _LONGEST_PAUSE = 1 / 30, 1.0, 30.0
_FOR_A_PROCESS = ("misplaced", "pid", "report", "html", "budget", "tolerate", "save_trace")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [--report FILE] [--html FILE] [options] (-- COMMAND... | --pid PID)"
    add = parser.add_argument
    add("misplaced", nargs="*", help=argparse.SUPPRESS)
    add(
        "--pid",
        type=process_id,
        help="follow a running process from outside, in place of a command",
    )
    add("--report", type=Path, metavar="FILE", help="keep the object of `check --json` in it")
    add("--html", type=Path, metavar="FILE", help="keep one offline page with the curves in it")
    add(
        "--budget",
        type=positive_seconds,
        default=30.0,
        metavar="SECONDS",
        help="warn of growth that has lasted this long, or sooner if memory is about to run out "
        "(default: %(default)g)",
    )
    add("--tolerate", type=any_size, metavar="SIZE", help="growth per step that passes")
    add_program_options(parser)
    add("--loop", metavar="[FILE:]LINE", help="the loop whose iteration is a step")
    add("--keep-writes", action="store_true", help="on nullcuda too, where they are undone")
    add_torch_options(parser)
    add_trace_option(parser)
    parser.set_defaults(target=None)


def run(options: argparse.Namespace) -> int:
    if options.pid is not None:
        return _watch_process(options)
    if options.misplaced or not options.script_arguments:
        raise UsageError("give the command after --, as in: torchleak watch -- python train.py")
    step = parse_step(options.step, options.loop)
    if step.source == "run":
        raise UsageError("--loop 0 repeats a script, and watch runs it once; use check")
    target = load_target(None, step=step, arguments=options.script_arguments)
    outputs = _open_outputs(options, target)
    if reason := why_absent(options.device):
        raise Unavailable(reason)
    with Measurer(read_torch(options)) as measurer:
        request = Request(
            target,
            options.device,
            capacity=options.capacity,
            limits=Limits(options.budget),
            tolerate=options.tolerate,
            gpus=options.gpus,
            is_watched=True,
            undoing=options.undoing,
        )
        is_named = bool(options.torch or options.python)
        status = watch(request, measurer, outputs.show, is_named=is_named)
    if status < 0 and not options.undoing.refusals:  # nothing is said after `end_like`
        tell_what_was_undone(options.undoing, with_the_answer=False)
    return TorchleakError.exit_code if options.undoing.refusals else end_like(status)


def _watch_process(options: argparse.Namespace) -> int:
    if options.misplaced or options.script_arguments:
        raise UsageError("give either --pid or a command after --, not both")
    if other := other_option_given(options, add_arguments, _FOR_A_PROCESS):
        raise UsageError(f"{other} is for a command that watch starts; leave it out with --pid")
    process, target = find_process(options.pid)
    outputs = _open_outputs(options, target)
    state = follow(process, target, options, outputs.show)
    outputs.write(state)
    show(record_lines(state.record))
    return exit_code(state.record.verdict)


def _open_outputs(options: argparse.Namespace, target: Target) -> "_Outputs":
    return _Outputs(
        options.report and choose_file("--report", options.report, "", ".json"),
        options.html and choose_file("--html", options.html, "", ".html", ".htm"),
        trace_path(options),
        mask_for(target),
        options.undoing,
    )


class _Outputs:
    def __init__(
        self,
        report: Path | None,
        page: Path | None,
        trace: Path | None,
        mask: Mask,
        undoing: Undoing,
    ) -> None:
        self._report, self._page, self._mask, self._undoing = report, page, mask, undoing
        self._trace = trace
        self._announcer = Announcer()
        self._written_at = -math.inf
        self._verdicts: Sequence[str] = []
        self._unwritable: set[Path] = set()

    def show(self, state: JobState) -> None:
        now = time.monotonic()
        verdicts = [own.outcome for own in state.verdict.processes]
        pause = min(max((now - state.started) * _SHARE_OF_ITS_AGE, _SHORTEST_PAUSE), _LONGEST_PAUSE)
        news = list(self._announcer.news(state, now))
        is_due = news or verdicts != self._verdicts or now - self._written_at >= pause
        if is_due or state.status is not None:
            self._verdicts, self._written_at = verdicts, now
            self.write(state)  # first, so that whoever acts on a warning finds it there
        for text in news:
            notify(f"torchleak: {text}")

    def write(self, state: JobState) -> None:
        name = self._mask.identifier(state.record.scenario)
        named = msgspec.structs.replace(state.record, scenario=name)
        record = anonymous(named, self._mask)
        if self._report:
            undone = self._mask.data({"undone": self._undoing.undone})
            fields = {"schema": JSON_SCHEMA, **as_json(record), **undone}
            self._keep(self._report, json.dumps(fields) + "\n")
        if self._page:
            self._keep(self._page, render_page(record, state, self._mask.with_own_note()))
        if self._trace:
            saved = encode_trace(state.trace, self._undoing.undone, self._mask.with_own_note())
            self._keep(self._trace, saved.decode())

    def _keep(self, path: Path, text: str) -> None:
        try:
            write_atomically(path.resolve(), text.encode(errors="backslashreplace"))
        except OSError as error:
            if path not in self._unwritable:
                self._unwritable.add(path)
                notify(f"torchleak: cannot write {path}: {error.strerror}. It will be tried again.")
