"""`torchleak compare A B`: changes in leaks, time and peak, of the catalogue or of one program."""

import argparse
import os
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import cast, get_args

from torchleak.cli.console import notify, print_json, say, show
from torchleak.cli.options import add_request_options, find_python, other_option_given, read_request
from torchleak.cli.verdicts import mask_for, open_archive, print_answer, show_workload_output
from torchleak.environments.external import interpreter_build
from torchleak.history.comparison import compare, got_worse
from torchleak.history.load import load_history
from torchleak.history.machine import Machine
from torchleak.history.observation import Metric
from torchleak.measuring.measurer import Torch
from torchleak.releases.builds import Build, build_version, names_a_wheel
from torchleak.releases.spec import parse_torch, parse_version
from torchleak.report.comparison import comparison_json, comparison_lines
from torchleak.support.errors import TorchleakError, UsageError

_FOR_THE_HISTORY = ("before", "after", "fail_on", "machine", "results", "json")
_MAY_HIDE = {
    "leak": "A new leak cannot be ruled out: verdicts are missing.",
    "peak": "A higher peak cannot be ruled out: peaks are missing, or in doubt.",
    "time": "A slowdown cannot be ruled out: timings are missing, or unsteady.",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("before", metavar="A", help="the torch that you have: a version, wheel or interpreter")
    add("after", metavar="B", help="the one that you would move to")
    add(
        "--fail-on",
        type=_metrics,
        default=["leak"],
        metavar="leak,peak,time",
        help="exit 1 if one of these got worse (default: leak)",
    )
    add_request_options(parser)
    parser.epilog = "Without TARGET or a command, it compares the catalogue's stored results."


def run(options: argparse.Namespace) -> int:
    if options.target or options.script_arguments:
        return _compare_program(options)
    if other := other_option_given(options, add_arguments, _FOR_THE_HISTORY):
        raise UsageError(f"{other} is for a program; name one after A and B")
    if options.results and not options.results.is_dir():
        raise UsageError(f"--results {options.results} is not a folder")
    return _compare_history(options)


def _compare_history(options: argparse.Namespace) -> int:
    sides = [_stored_torch(text) for text in (options.before, options.after)]
    before, after = map(str, sides)
    if before == after and sides[0] != sides[1]:
        raise UsageError(
            f"A and B both go by {before}, and only one build is stored under a version. Name a "
            "scenario or a program after them, and it is measured on both."
        )
    history = load_history(own=options.results)
    for note in history.notes:
        notify(note)
    machines = history.choose(options.machine)
    able = [machine for machine in machines if all(_counts_on(machine, side) for side in sides)]
    comparisons = [compare(machine, before, after) for machine in able]
    comparisons = [each for each in comparisons if each.changes or each.costs]
    advice = f"`torchleak run {_run_options(sides)}` measures both."
    if not comparisons:
        builds = ", ".join(dict.fromkeys(b for machine in machines for b in machine.builds))
        stored = f" Builds that are stored: {builds}." if builds else ""
        raise TorchleakError(
            f"no one machine has measured both {before} and {after}. {advice}{stored}"
        )
    worse = {metric: got_worse(comparisons, metric) for metric in options.fail_on}
    if options.json:
        print_json({**comparison_json(before, after, comparisons), "worse": worse})
    else:
        for number, comparison in enumerate(comparisons):
            if number:
                say()
            show(comparison_lines(before, after, comparison))
    return _exit_code(worse, advice)


def _compare_program(options: argparse.Namespace) -> int:
    from torchleak.bisection.side_by_side import measure_side_by_side
    from torchleak.report.side_by_side import side_by_side_json, side_by_side_lines

    torches = [_torch(text) for text in (options.before, options.after)]
    request = read_request(options)
    target = request.target
    if request.device == "nullcuda" and "time" in options.fail_on:
        raise UsageError("nullcuda computes nothing, so it has no time; take it out of --fail-on")
    if not target.catalogued:
        notify(f"{target.name} will be run several times on each: for its leak, peak and time.")
    found = measure_side_by_side(request, torches, open_archive(options, target))
    for side in found.measured["leak"]:
        if side.result and side.found.verdict == "error":
            show_workload_output(side.result, target)
    worse = {metric: found.is_worse(metric) for metric in options.fail_on}
    if options.json:
        print_answer({**side_by_side_json(found, mask_for(target)), "worse": worse}, request)
    else:
        show(side_by_side_lines(found))
    return _exit_code(worse, "")


def _exit_code(worse: Mapping[Metric, bool | None], advice: str) -> int:
    if any(worse.values()):
        return 1
    if doubts := [_MAY_HIDE[metric] for metric, answer in worse.items() if answer is None]:
        notify(" ".join([*doubts, advice]).strip())
        return TorchleakError.exit_code
    return 0


def _torch(text: str) -> Torch:
    is_interpreter = not names_a_wheel(text) and (os.sep in text or text.startswith("python"))
    is_environment = not text[:1].isdigit() and Path(text, "bin", "python").exists()
    return find_python(text) if is_interpreter or is_environment else parse_torch(text)


def _stored_torch(text: str) -> str | Build:
    """A build may go by the version that it is stored under."""
    version = build_version(text)
    is_plain = not text.strip().lower().removeprefix("v").strip("0123456789.")
    if version and not is_plain:
        return version
    torch = parse_version(text) if is_plain else _torch(text)
    return interpreter_build(torch) if isinstance(torch, Path) else torch


def _counts_on(machine: Machine, torch: str | Build) -> bool:
    """Not if what the machine has under that version is another build."""
    return not isinstance(torch, Build) or machine.build_ids.get(torch.version) == torch.id


def _run_options(sides: list[str | Build]) -> str:
    pythons = [s.source for s in sides if isinstance(s, Build) and not s.is_wheel]
    others = [s for s in sides if not isinstance(s, Build) or s.is_wheel]
    named = [
        s.source if isinstance(s, Build) else "WHEEL" if build_version(s) == s else s
        for s in others
    ]
    words = ["--torch", ",".join(named)] * bool(named)
    return shlex.join([*words, *(word for path in pythons for word in ("--python", path))])


def _metrics(text: str) -> list[Metric]:
    names = list(dict.fromkeys(filter(None, (name.strip() for name in text.lower().split(",")))))
    if not names or not set(names) <= set(get_args(Metric)):
        raise argparse.ArgumentTypeError(f"{text!r} is not a comma list of leak, peak and time")
    return cast(list[Metric], names)
