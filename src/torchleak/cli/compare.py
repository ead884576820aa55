"""`torchleak compare A B`: changes in leaks, time and peak. Exits 1 on a new leak."""

import argparse

from torchleak.cli.console import notify, print_json, say, show
from torchleak.cli.folders import add_results_option
from torchleak.history.comparison import compare, has_new_fault
from torchleak.history.load import load_history
from torchleak.releases.spec import parse_version
from torchleak.report.comparison import comparison_json, comparison_lines
from torchleak.support.errors import TorchleakError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("before", metavar="A", help="the release that you have")
    add("after", metavar="B", help="the release that you would move to")
    add("--machine", metavar="NAME", help="only this machine's results")
    add_results_option(parser, must_exist=True)
    add("--json", action="store_true", help="print one JSON object")


def run(options: argparse.Namespace) -> int:
    before, after = parse_version(options.before), parse_version(options.after)
    history = load_history(own=options.results)
    for note in history.notes:
        notify(note)
    machines = history.choose(options.machine)
    comparisons = [compare(machine, before, after) for machine in machines]
    comparisons = [each for each in comparisons if each.changes or each.costs]
    advice = f"`torchleak run --torch {before},{after}` measures both."
    if not comparisons:
        raise TorchleakError(f"no one machine has measured both {before} and {after}. {advice}")

    if options.json:
        print_json(comparison_json(before, after, comparisons))
    else:
        for number, comparison in enumerate(comparisons):
            if number:
                say()
            show(comparison_lines(before, after, comparison))
    if (is_worse := has_new_fault(comparisons)) is None:
        notify(f"A new leak cannot be ruled out: verdicts are missing. {advice}")
        return TorchleakError.exit_code
    return int(is_worse)
