"""`torchleak list`: the catalogue, or what is known to leak in one release. Installs nothing."""

import argparse

from torchleak.cli.console import notify, print_json, say, show
from torchleak.cli.folders import add_results_option
from torchleak.history.load import load_history
from torchleak.releases.builds import build_version
from torchleak.releases.spec import parse_version
from torchleak.releases.table import is_release, version_order
from torchleak.report import catalogue as report
from torchleak.support.errors import TorchleakError, UsageError
from torchleak.targets.catalogue import catalogue


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--torch", metavar="VERSION", help="show what is known to leak in this release")
    add("--machine", metavar="NAME", help="with --torch: only this machine's results")
    add_results_option(parser, must_exist=True)
    add("--json", action="store_true", help="print one JSON object")


def run(options: argparse.Namespace) -> int:
    if options.torch is not None:
        _list_release(options)
    elif options.machine is not None or options.results:
        raise UsageError("--machine and --results choose among results; add --torch VERSION")
    elif options.json:
        print_json(report.catalogue_json(catalogue()))
    else:
        show(report.catalogue_lines(catalogue()))
    return 0


def _list_release(options: argparse.Namespace) -> None:
    history = load_history(own=options.results)
    for note in history.notes:
        notify(note)
    release = build_version(options.torch) or ""
    is_plain = release.endswith("+local") and "+" not in options.torch
    if is_plain or not any(release in machine.builds for machine in history.machines):
        if release and version_order(release).is_prerelease:
            raise UsageError(
                f"no build called {release} is stored. `torchleak run --torch WHEEL` measures one."
            )
        # People paste torch.__version__, which names the build too.
        version, _, build = options.torch.partition("+")
        release = parse_version(version)
        if build:
            notify(f"Showing the default build of {release}; +{build} may differ.")
    machines = [
        machine
        for machine in history.choose(options.machine)
        if machine.has_verdicts(release) or machine.faults(release)
    ]
    if not machines:
        raise TorchleakError(
            f"torch {release} has no verdicts, so nothing is known of it. "
            f"`torchleak run --torch {release if is_release(release) else 'WHEEL'}` measures it."
        )
    if options.json:
        print_json(report.release_json(release, machines, history.targets))
        return
    for machine in machines:
        show(report.release_lines(release, machine, history.targets))
        say()
    show(report.claim_lines(release, history.targets, machines))
    say(f"To see one for yourself: torchleak check NAME --torch {release}", "dim")
    raised = {known.found.metric for machine in machines for known in machine.faults(release)}
    for figure in sorted(raised - {"leak"}):
        say(
            f"For a raised {figure}: torchleak bisect NAME --metric {figure} --bad {release}", "dim"
        )
