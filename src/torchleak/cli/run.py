"""`torchleak run`: measure the catalogue on releases, store the results and publish the site."""

import argparse
import re
import signal
from pathlib import Path

from torchleak.cli.console import notify, out, print_json, say, show
from torchleak.cli.folders import add_results_option, add_site_option
from torchleak.cli.options import add_machine_option, find_python, positive_seconds, whole_number
from torchleak.environments.external import interpreter_build
from torchleak.measuring.archive import Archive
from torchleak.records.machine import chosen_name
from torchleak.releases.builds import Build
from torchleak.releases.spec import parse_torches
from torchleak.report.sweep import (
    machines_of,
    plan_summary,
    progress,
    summary,
    table_lines,
    warn_of_unusual_conditions,
)
from torchleak.site.folder import refuse_foreign
from torchleak.support.errors import TorchleakError, Unavailable, UsageError
from torchleak.sweep.plan import (
    Plan,
    Scope,
    choose_targets,
    default_anchor,
    default_releases,
    plan_releases,
    shard_of,
)
from torchleak.sweep.runner import SweepOptions, sweep
from torchleak.sweep.slurm.settings import parse_setting
from torchleak.targets.catalogue import IMPORT_TORCH
from torchleak.targets.target import DEVICES
from torchleak.trace.model import Limits

_BRIEF_TIMING_SECONDS = 4.0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--torch",
        metavar="SPEC",
        help="2.5.1, a comma list, 2.1..2.6, '>=2.1,<2.6', latest or all; an item may be a "
        f"wheel (default: {','.join(default_releases())})",
    )
    add(
        "--python",
        dest="pythons",
        action="append",
        default=[],
        metavar="PATH",
        help="an interpreter whose torch is measured under its own version; repeatable",
    )
    add(
        "--device",
        dest="devices",
        action="append",
        default=[],
        choices=DEVICES,
        help="repeatable (default: all that are there)",
    )
    add(
        "--scenario",
        dest="scenarios",
        action="append",
        default=[],
        metavar="NAME",
        help="repeatable (default: the whole catalogue; without --torch, the five reports)",
    )
    add_machine_option(parser)
    add_results_option(parser)
    add_site_option(parser)
    add("--shard", type=_shard, default=(1, 1), metavar="I/N", help="share I of N of the releases")
    add("--again", "--force", action="store_true", help="measure again what is already stored")
    only = parser.add_mutually_exclusive_group().add_argument
    only("--verdicts-only", action="store_true", help="no timings")
    only("--timings-only", action="store_true", help="no verdicts")
    add("--time-all", action="store_true", help="also time the scenarios that are not TIMED")
    add(
        "--timing-budget",
        type=positive_seconds,
        metavar="SECONDS",
        help="for each timing, and twice that for an unsteady one "
        f"(default: {Limits.budget:g}; for a bare run, {_BRIEF_TIMING_SECONDS:g})",
    )
    add(
        "--jobs",
        type=whole_number(1, 999),
        metavar="N",
        help="verdicts at once (default: one a core, up to 4)",
    )
    add(
        "--executor",
        choices=("local", "slurm"),
        default="local",
        help="slurm submits a job for each release (default: local)",
    )
    add(
        "--slurm",
        action="append",
        default=[],
        type=parse_setting,
        metavar="KEY=VALUE",
        help="an option of sbatch, such as partition=gpu, gpus=1 or time=02:00:00; repeatable",
    )
    add("--no-publish", action="store_true", help="leave the site as it is")
    add("--json", action="store_true", help="print one JSON object")


def run(options: argparse.Namespace) -> int:
    if options.slurm and options.executor != "slurm":
        raise UsageError("--slurm has no effect on a local run. Add --executor slurm.")
    scope = _read_scope(options)
    releases = _read_torches(options)
    archive = Archive(options.machine, options.results)
    site = None if options.no_publish else options.html
    _refuse_foreign_folders(archive, site)
    budget = _BRIEF_TIMING_SECONDS if scope.is_bare_run else Limits.budget
    order = SweepOptions(
        scope, default_anchor(releases), options.timing_budget or budget, options.jobs
    )
    releases = shard_of(releases, *options.shard)
    if options.executor == "slurm":
        plans = _on_slurm(archive, list(map(str, releases)), order, options)
    else:
        plans = plan_releases(archive, releases, scope)
        notify(plan_summary(plans, archive.machine))
        warn_of_unusual_conditions()
        sweep(archive, plans, order, lambda step: notify(progress(step)))
    if plans and all(
        (plan.failure or plan.unfinished) and not (plan.reused or plan.measured) for plan in plans
    ):
        if options.json:
            print_json({**summary(plans, archive.machine), "site": None})
        _fail_if_unfinished(plans)
        raise Unavailable("no release could be installed, so nothing was measured.")

    if not options.json:
        show(table_lines(plans, scope.targets, out.width))
    page = _export_and_publish(archive.history.root, site)
    if options.json:
        print_json({**summary(plans, archive.machine), "site": page and str(page)})
    else:
        _say_where(archive, plans, page, options)
    _fail_if_unfinished(plans)
    return 0


def _read_torches(options: argparse.Namespace) -> list[str | Build]:
    if options.torch is None and not options.pythons:
        return [*default_releases()]
    torches = [] if options.torch is None else parse_torches(options.torch)
    torches += [interpreter_build(find_python(text)) for text in options.pythons]
    builds: dict[str, Build] = {}
    for build in (each for each in torches if isinstance(each, Build)):
        if (first := builds.setdefault(build.version, build)).id != build.id:
            raise UsageError(
                f"{first.source} and {build.source} are two builds of {build.version}, and only "
                "one can be stored under it. Measure one, or set them against each other with "
                "`torchleak compare A B TARGET`."
            )
    if builds and options.executor == "slurm":
        raise UsageError(
            "--executor slurm takes official releases. For a build, run this command in a job."
        )
    return [*(each for each in torches if isinstance(each, str)), *builds.values()]


def _on_slurm(
    archive: Archive, releases: list[str], order: SweepOptions, options: argparse.Namespace
) -> list[Plan]:
    from torchleak.sweep.slurm.controller import sweep_on_slurm
    from torchleak.sweep.slurm.machines import NodeMachines

    # A lost connection is no reason to cancel the jobs: the same command takes them up again.
    if signal.getsignal(signal.SIGHUP) is signal.default_int_handler:
        signal.signal(signal.SIGHUP, signal.SIG_DFL)
    warn_of_unusual_conditions()
    machines = NodeMachines(archive, is_chosen=bool(chosen_name(options.machine)))
    settings = dict(options.slurm)
    return sweep_on_slurm(machines, releases, order, settings, lambda step: notify(progress(step)))


def _fail_if_unfinished(plans: list[Plan]) -> None:
    if given_up := [plan for plan in plans if plan.unfinished]:
        raise TorchleakError(
            f"Slurm did not finish torch {', '.join(plan.release for plan in given_up)}. "
            f"Finished measurements are kept; run it again to resume. {given_up[0].unfinished}"
        )


def _say_where(
    archive: Archive, plans: list[Plan], page: Path | None, options: argparse.Namespace
) -> None:
    say()
    if left_out := [plan.release for plan in plans if plan.failure]:
        say(f"Could not be installed: {', '.join(left_out)}")
    if _is_bare_run(options):
        say("These are the five reports, each timed in its first case. --torch SPEC measures all.")
    for machine in machines_of(plans) or [archive.machine]:
        say(f"Results: {archive.history.root / machine}")
    if page:
        say(f"Site: {page.absolute().as_uri()} (`torchleak preview` serves it with asv's graphs)")


def _is_bare_run(options: argparse.Namespace) -> bool:
    return options.torch is None and not (options.scenarios or options.pythons)


def _read_scope(options: argparse.Namespace) -> Scope:
    targets = choose_targets(options.scenarios)
    if _is_bare_run(options):
        # A first run should take minutes, and each leak is followed for up to its whole budget.
        targets = [target for target in targets if target.timed]
        if not (options.time_all or options.timings_only):  # the import is the slowest to time
            targets = [target for target in targets if target is not IMPORT_TORCH]
    devices = list(dict.fromkeys(options.devices))
    if devices and not any(target.role_on(device) for target in targets for device in devices):
        raise UsageError(
            f"{targets[0].name} does not apply to {' or '.join(devices)}; it runs on "
            f"{', '.join(targets[0].devices)}"
        )
    return Scope(
        targets,
        devices,
        verdicts=not options.timings_only,
        timings=not options.verdicts_only,
        # Naming scenarios and asking for timings alone can only mean those scenarios' timings.
        time_all=options.time_all or (options.timings_only and bool(options.scenarios)),
        again=options.again,
        is_bare_run=_is_bare_run(options) and not options.time_all,
    )


def _refuse_foreign_folders(archive: Archive, site: Path | None) -> None:
    """Now, rather than after an hour of measuring."""
    archive.history.refuse_foreign(archive.machine)
    if site:
        refuse_foreign(site)
        if archive.history.root.resolve().is_relative_to(site.resolve()):
            raise UsageError(
                f"the results would lie in the site, {site}. Name another with --html."
            )


def _export_and_publish(results: Path, site: Path | None) -> Path | None:
    from torchleak.asv_plugin.export import export_results

    export_results(results)
    if not site:
        return None
    from torchleak.site import build

    return build.publish(results, site)


def _shard(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"([0-9]{1,4})/([0-9]{1,4})", text)
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise argparse.ArgumentTypeError(f"{text!r} is not a shard; of four, write 1/4 up to 4/4")
    return int(match[1]), int(match[2])
