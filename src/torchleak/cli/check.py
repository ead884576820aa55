"""`torchleak check`: one verdict, with `git bisect run`'s exit codes."""

import argparse
import dataclasses
from contextlib import suppress
from pathlib import Path

from torchleak.cli.console import notify, show
from torchleak.cli.folders import add_file_option, choose_file
from torchleak.cli.options import (
    add_request_options,
    add_torch_options,
    add_trace_option,
    read_request,
    read_torch,
)
from torchleak.cli.verdicts import (
    mask_for,
    open_archive,
    print_answer,
    show_workload_output,
    trace_path,
)
from torchleak.environments.external import interpreter_build
from torchleak.measuring.measurer import Measurer
from torchleak.measuring.results import Result
from torchleak.measuring.trace_file import encode_trace
from torchleak.report.finding import as_json, record_lines
from torchleak.support.errors import Unavailable
from torchleak.support.files import write_atomically
from torchleak.trace.outcomes import exit_code

_PLOT = "torchleak.png"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_request_options(parser)
    add_torch_options(parser)
    add_trace_option(parser)
    what = "draw the growth curve or, on CUDA where nothing grows, the allocator's segments"
    add_file_option(parser, "--plot", what, _PLOT)


def run(options: argparse.Namespace) -> int:
    request = read_request(options)
    plot = options.plot and choose_file("--plot", options.plot, _PLOT, ".png", ".svg", ".pdf")
    if plot:
        request = dataclasses.replace(request, segments=True)
    saved = trace_path(options)
    archive = open_archive(options, request.target)
    torch = read_torch(options)
    if options.python and isinstance(torch, Path) and not request.settings():
        with suppress(Unavailable):  # the check says why, in its verdict
            torch = interpreter_build(torch)
    with Measurer(torch) as measurer:
        result = measurer.verdict(request)
    archive.keep(result.record)
    show_workload_output(result, request.target)
    if options.json:
        print_answer(as_json(result.record), request)
    else:
        show(record_lines(result.record))
    if saved and result.trace:
        content = encode_trace(result.trace, request.undoing.undone, mask_for(request.target))
        write_atomically(saved.resolve(), content)
        notify(f"Trace: {saved}")
    if plot:
        _plot(result, plot)
    return exit_code(result.record.verdict)


def _plot(result: Result, path: Path) -> None:
    from torchleak.report.picture import draw  # slow to import

    if picture := draw(result, path.suffix[1:].lower()):
        write_atomically(path.resolve(), picture)
        notify(f"Plot: {path}")
    else:
        notify("Nothing was measured, so there is no plot.")
