"""`torchleak peak`: what fills the device, and what fits."""

import argparse
import dataclasses
import re
from pathlib import Path

from torchleak.cli.console import notify, show
from torchleak.cli.folders import add_file_option, choose_file
from torchleak.cli.options import (
    add_request_options,
    add_torch_options,
    any_size,
    read_request,
    read_torch,
)
from torchleak.cli.verdicts import mask_for, print_answer, save_output, write_page
from torchleak.measuring.measurer import Measurer
from torchleak.measuring.peak_rule import BUDGETS_OF_PATIENCE
from torchleak.measuring.request import Request
from torchleak.nullcuda.launch import GENERATIONS, generation_variables
from torchleak.peak.largest import PLACEHOLDER, check_searchable, find_largest
from torchleak.peak.measure import capacity_on, find_peak, with_need
from torchleak.peak.model import Peak
from torchleak.protocol.peak import BUDGETS_FOR_A_PASS
from torchleak.report.peak import peak_lines
from torchleak.report.peak_json import peak_json, snapshot_file
from torchleak.support.errors import TorchleakError, UsageError
from torchleak.support.files import write_atomically

_PAGE, _SNAPSHOT = "torchleak-peak.html", "torchleak-peak.pickle"
_BUDGET = 2.0
_HELP = {
    "capacity": "what it must fit in (default: 16GiB on nullcuda, the GPU's own on cuda)",
    "budget": f"follow it this long; up to {BUDGETS_OF_PATIENCE} times as long for a validation "
    f"pass, and {BUDGETS_FOR_A_PASS} times for data that varies in size (default: %(default)g)",
    "steps": "but for no more steps than this",
    "min_steps": "and for at least this many",
    "timeout": "longest wait for set-up or one step (default: 120)",
    # A peak is no verdict, and is not stored.
    **dict.fromkeys(("machine", "results", "tolerate"), argparse.SUPPRESS),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_request_options(parser)
    add_torch_options(parser)
    parser.set_defaults(budget=_BUDGET)
    for action in parser._actions:
        action.help = _HELP.get(action.dest, action.help)
    add = parser.add_argument
    add(
        "--largest",
        type=_range,
        metavar="LO..HI",
        help=f"find the greatest number that fits in place of {PLACEHOLDER} in the arguments",
    )
    add(
        "--context",
        type=any_size,
        metavar="SIZE",
        help="set aside for a real GPU's context and NCCL's buffers; 0 allows for none "
        "(default: a 32nd of the capacity, at most 512MiB, and a 64th for each communicator)",
    )
    add("--gpu", choices=GENERATIONS, help="the generation that nullcuda is (default: ampere)")
    add_file_option(parser, "--html", "also write one offline page with memory over a step", _PAGE)
    add_file_option(parser, "--snapshot", "write a file for PyTorch's memory viewer", _SNAPSHOT)


def run(options: argparse.Namespace) -> int:
    page = options.html and choose_file("--html", options.html, _PAGE, ".html", ".htm")
    snapshot = options.snapshot and choose_file(
        "--snapshot", options.snapshot, _SNAPSHOT, ".pickle"
    )
    request, search = _read_request(options), None
    if snapshot and request.device in ("cpu", "mps"):
        raise UsageError("--snapshot is the CUDA allocator's; add --device nullcuda or cuda")
    room = capacity_on(request.device, options.capacity, options.context)
    with Measurer(read_torch(options)) as measurer:
        if options.largest:
            check_searchable(request, room)
            notify(f"{request.target.name} will be run several times, once for each number tried.")
            search = find_largest(
                request, room, measurer, *options.largest, snapshot=bool(snapshot)
            )
            peak = search.peak
        else:
            peak = with_need(find_peak(request, room, measurer, snapshot=bool(snapshot)), measurer)
    save_output(peak.output, request.target, peak.traceback if peak.is_error else "")
    if options.json:
        print_answer(peak_json(peak, search), request)
    else:
        show(peak_lines(peak, search))
    if page:
        from torchleak.report.peak_html import render_page

        write_page(page, render_page(peak, search, mask_for(peak.request.target)))
    if snapshot:
        _write_snapshot(snapshot, peak)
    if peak.is_error or peak.is_undecided:
        return TorchleakError.exit_code
    return int(peak.fits is False)


def _read_request(options: argparse.Namespace) -> Request:
    request = read_request(argparse.Namespace(**{**vars(options), "capacity": None}))
    target = request.target
    if not options.largest and PLACEHOLDER in target.arguments:
        raise UsageError(f"{PLACEHOLDER} stands for the number that --largest LO..HI tries; add it")
    if options.gpu is None:
        return request
    if request.device != "nullcuda":
        raise UsageError("--gpu chooses what nullcuda stands in for; add --device nullcuda")
    variables = {**target.environment, **generation_variables(options.gpu)}
    return dataclasses.replace(request, target=dataclasses.replace(target, environment=variables))


def _write_snapshot(path: Path, peak: Peak) -> None:
    if peak.profile and peak.profile.snapshot:
        content = snapshot_file(peak.profile.snapshot, mask_for(peak.request.target))
        write_atomically(path.resolve(), content)
        notify(f"Snapshot: {path}; https://pytorch.org/memory_viz opens it")
    else:
        notify("There is no snapshot: it needs memory on the device, and torch 2.1 or later.")


def _range(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"([0-9]{1,12})\.\.([0-9]{1,12})", text.strip())
    if not match or int(match[1]) > int(match[2]):
        raise argparse.ArgumentTypeError(f"{text!r} is not a range; write it like 1..64")
    return int(match[1]), int(match[2])
