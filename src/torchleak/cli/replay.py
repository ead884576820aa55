"""`torchleak replay`: judges a saved trace again, with no need of the program."""

import argparse
import dataclasses
from pathlib import Path

import msgspec

from torchleak.cli.console import print_json, show
from torchleak.cli.options import any_size
from torchleak.measuring.results import record_of
from torchleak.measuring.trace_file import not_a_trace, read_trace
from torchleak.records.model import Record
from torchleak.report.finding import as_json, record_lines
from torchleak.support.errors import UsageError
from torchleak.trace.outcomes import exit_code
from torchleak.verdict.judge import judge


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("file", type=Path, metavar="FILE", help="what --save-trace wrote")
    add("--tolerate", type=any_size, metavar="SIZE", help="growth per step that passes")
    add("--json", action="store_true", help="print one JSON object")


def run(options: argparse.Namespace) -> int:
    if not options.file.is_file():
        raise UsageError(f"{options.file} is not a file; name one that --save-trace wrote")
    saved = read_trace(options.file)
    trace = saved.trace
    if options.tolerate is not None:
        trace.policy = dataclasses.replace(trace.policy, tolerate=options.tolerate)
    try:
        record = msgspec.convert(msgspec.to_builtins(record_of(trace, judge(trace))), Record)
    except (LookupError, TypeError, ValueError, ArithmeticError, msgspec.ValidationError) as error:
        raise not_a_trace(options.file, f"it cannot be judged: {error!r}"[:200]) from None
    if options.json:
        print_json({**as_json(record), "undone": saved.undone})
    else:
        show(record_lines(record))
    return exit_code(record.verdict)
