"""`torchleak explain`: the verdict of `check`, then the line and the holder behind it."""

import argparse

import msgspec

from torchleak.cli.console import mask_streams, notify, print_json, show
from torchleak.cli.folders import add_file_option, choose_file
from torchleak.cli.options import (
    add_request_options,
    add_torch_options,
    other_option_given,
    process_id,
    read_request,
    read_torch,
)
from torchleak.cli.verdicts import (
    mask_for,
    open_archive,
    print_answer,
    save_output,
    show_workload_output,
    write_page,
)
from torchleak.explain.investigation import explain
from torchleak.explain.point import NotReached, look_at, read_point
from torchleak.measuring.measurer import Measurer
from torchleak.report.explanation import explanation_json, explanation_lines
from torchleak.report.finding import record_lines
from torchleak.report.inventory import inventory_lines
from torchleak.support.errors import UsageError
from torchleak.trace.outcomes import exit_code

_PAGE = "torchleak-explain.html"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_request_options(parser)
    add_torch_options(parser)
    parser.add_argument(
        "--at",
        metavar="[FILE:]LINE|end",
        help="in place of a verdict, show what is alive and who holds it just before that line "
        "first runs, or at the end",
    )
    parser.add_argument(
        "--pid",
        type=process_id,
        help="in place of a run, ask a job under `watch` what is alive now and what has grown",
    )
    what = "also write one offline page with curves and a flame graph"
    add_file_option(parser, "--html", what, _PAGE)


def run(options: argparse.Namespace) -> int:
    if options.pid is not None:
        return _ask_running_job(options)
    if options.at is not None:
        return _run_at(options)
    page = options.html and choose_file("--html", options.html, _PAGE, ".html", ".htm")
    request = read_request(options)
    archive = open_archive(options, request.target)
    if not request.target.catalogued:
        notify(f"{request.target.name} will be run several times if it has a fault to trace.")
    with Measurer(read_torch(options)) as measurer:
        result = measurer.verdict(request)
        archive.keep(result.record)
        show_workload_output(result, request.target)
        if not options.json:
            show(record_lines(result.record))
        explanation = explain(request, measurer, result)
    if options.json:
        print_answer(explanation_json(result.record, explanation), request)
    else:
        show(explanation_lines(result.record, explanation))
    if page:
        from torchleak.report.explanation_html import render_page

        write_page(page, render_page(result, explanation, mask_for(request.target)))
    return exit_code(result.record.verdict)


def _run_at(options: argparse.Namespace) -> int:
    if options.html:
        raise UsageError("--html draws growth, and --at looks at one moment; leave one out")
    request = read_request(options)
    point = read_point(options.at, request.target)
    with Measurer(read_torch(options)) as measurer:
        try:
            inventory, output = look_at(point, request, measurer)
        except NotReached as error:
            save_output(error.output, request.target)
            raise
    save_output(output, request.target)
    if options.json:
        print_answer(msgspec.to_builtins(inventory), request)
    else:
        show(inventory_lines(inventory))
    return 0


def _ask_running_job(options: argparse.Namespace) -> int:
    from torchleak.explain.running import look_into

    if other := other_option_given(options, add_arguments, ("pid", "json")):
        raise UsageError(f"--pid asks a job that is running already; leave out {other}")
    inventory, mask = look_into(options.pid)
    mask_streams(mask)
    if options.json:
        print_json(msgspec.to_builtins(inventory), mask)
    else:
        show(inventory_lines(inventory))
    return 0
